"""The commands for models: `train`, `label`, `evaluate` and `models`."""

import json
from typing import Annotated, Literal

from cyclopts import Parameter

from egmodel.config import Device, Precision, Windows
from egmodel.errors import EgparseError
from pipelines.training.config import TeacherConfig, TrainConfig


def run_train(config: Annotated[TrainConfig, Parameter(name="*")]) -> None:
    """Train a model on DATASET, register it in REGISTRY, and promote it if it beats the current one."""
    from flows.cli.progress import open_progress_reporter
    from pipelines.registry.model_card import format_metric_tables
    from pipelines.training.pipeline import run_training

    with open_progress_reporter() as reporter:
        result = run_training(config, reporter)
    print(format_metric_tables(result.checkpoint.card["scores"]), result.format_summary(), sep="\n\n")


def run_label(
    dataset: str, dest: str, /, *, config: Annotated[TeacherConfig | None, Parameter(name="*")] = None
) -> None:
    """Predict masks for weakly labelled images, with a teacher that is fine-tuned on them and on DATASET.

    Args:
        dataset: The dataset, as for `train`.
        dest: A new directory for the images and their model-labelled masks.
    """
    from flows.cli.progress import open_progress_reporter
    from pipelines.training.pseudo_labeling import write_pseudo_labeled_dataset

    with open_progress_reporter() as reporter:
        image_count = write_pseudo_labeled_dataset(dataset, dest, config or TeacherConfig(), reporter)
    print(f"Wrote {image_count:,} model-labelled images to {dest}")


def run_evaluate(
    dataset: str,
    /,
    *,
    images: str | None = None,
    model: str = "bundled",
    split: Literal["train", "val", "test", "all"] = "test",
    windows: Windows = "shared",
    precision: Precision = "auto",
    device: Device = "auto",
    as_json: Annotated[bool, Parameter(name="--json")] = False,
) -> None:
    """Compute the metrics of a model on a labelled dataset.

    Args:
        dataset: The dataset, as for `train`.
        images: The directory of the images of a COCO or CVAT export that does not contain them.
        model: A checkpoint file, a registry or `bundled`.
        split: The split to evaluate on.
        windows: As for `parse`.
        precision: As for `parse`.
        device: As for `parse`.
        as_json: Print the metrics as JSON.
    """
    from egmodel import Parser
    from egmodel.metrics import evaluate_model
    from flows.cli.progress import open_progress_reporter
    from pipelines.datasets.factory import open_dataset
    from pipelines.progress import track_progress
    from pipelines.registry.model_card import format_metric_tables
    from pipelines.registry.store import load_model

    with open_dataset(dataset, images) as opened_dataset, open_progress_reporter() as reporter:
        records = opened_dataset.get_records(split)
        if not records:
            raise EgparseError(f"{dataset} has no images in the split {split!r}. Try --split all.")
        parser = Parser.load(load_model(model), windows=windows, precision=precision, device=device)
        samples = track_progress(opened_dataset.iter_samples(records), reporter, "Evaluating", len(records))
        classes = opened_dataset.match_classes(parser.classes).classes
        metrics = evaluate_model(parser, samples, classes).compute()
    print(json.dumps(metrics) if as_json else format_metric_tables({split: metrics}))


def list_versions(registry: str, /) -> None:
    """List the versions in REGISTRY.

    Args:
        registry: The registry directory. A path or an fsspec URL.
    """
    from pipelines.registry.model_card import format_markdown_table
    from pipelines.registry.store import ModelRegistry

    descriptions = ModelRegistry(registry).describe_versions()
    header = list(descriptions[0])
    rows = [list(description.values()) for description in descriptions]
    print(format_markdown_table(header, rows))


def promote_version(registry: str, version: str | None = None, /) -> None:
    """Make VERSION the current model of REGISTRY.

    Args:
        registry: The registry directory. A path or an fsspec URL.
        version: Defaults to the newest version. An earlier version or `bundled` rolls back.
    """
    from pipelines.registry.store import ModelRegistry

    model_registry = ModelRegistry(registry)
    if not version:
        versions = model_registry.list_versions()
        version = versions[-1] if versions else "bundled"
    model_registry.promote(version)
    print(f"{version} is now current in {model_registry.root}")
