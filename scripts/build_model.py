"""Train the bundled model from the training splits in DATA. This is `make model`."""

import argparse
import csv
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.flat_lays import list_flat_lays
from egmodel.checkpoint import BUNDLED_CHECKPOINT_PATH, Checkpoint
from egmodel.training.initialization import get_backbone_repository
from egmodel.training.recipes import TEACHER_RECIPE
from flows.cli.progress import open_progress_reporter
from pipelines.datasets.tags import BOX_COLUMNS, NO_CLOTHING_TAG
from pipelines.registry.model_card import format_metric_tables
from pipelines.training.config import TrainConfig
from pipelines.training.pipeline import run_training

TEACHER_WEIGHTS = "facebook/dinov2-large"
DATA_DESCRIPTION = "CCP, Fashion Product Images, CFPD with boxes, flat lays and scenes with no clothing"
# Every other name in CFPD's box file is a class name.
TAGS_BY_BOX_NAME = {
    "shirt": "t-shirt|blouse|sweater",
    "jacket": "blazer|coat|sweater",
    "pants": "jeans|pants|legging",
}
# Leggings under a dress or a skirt have no box.
CLASSES_OUTSIDE_BOXES = "legging"


def build_config(data_directory: Path, build_directory: Path) -> TrainConfig:
    """Write the tag manifest and the box file to `build_directory`, and return the run that uses them."""
    data_directory = data_directory.resolve()
    build_directory.mkdir(parents=True, exist_ok=True)
    tags_path, boxes_path = build_directory / "tags.csv", build_directory / "boxes.csv"
    _write_csv(tags_path, ("uri", "tags", "others"), _iter_tag_rows(data_directory))
    _write_csv(boxes_path, ("uri", "tag", *BOX_COLUMNS, "others"), _iter_box_rows(data_directory))
    return TrainConfig(
        str(data_directory / "ccp"),
        str(build_directory / "registry"),
        tags=str(tags_path),
        boxes=str(boxes_path),
        negatives=str(data_directory / "negatives" / "train"),
        teacher_weights=TEACHER_WEIGHTS,
        teacher_steps=TEACHER_RECIPE.steps,
    )


def _iter_tag_rows(data_directory: Path) -> Iterator[Sequence[object]]:
    shop = data_directory / "shop"
    categories = {row["category"]: row for row in _read_csv(shop / "categories.csv")}
    for product in _read_csv(shop / "products.csv"):
        if product["split"] == "train":
            category = categories[product["category"]]
            tag = "|".join(category["product_labels"].split()) or NO_CLOTHING_TAG
            yield shop / product["image"], tag, ";".join(category["other_labels"].split())
    flat_lays = list_flat_lays(data_directory / "flat-lays", "train")
    flat_lays += list_flat_lays(data_directory / "flat-lays-extra", "all")
    for flat_lay in flat_lays:
        yield flat_lay.path, "|".join(flat_lay.allowed_labels), ""


def _iter_box_rows(data_directory: Path) -> Iterator[Sequence[object]]:
    directory = data_directory / "cfpd-boxes"
    for row in _read_csv(directory / "boxes.csv"):
        tag = TAGS_BY_BOX_NAME.get(row["name"], row["name"])
        yield directory / row["image"], tag, *(row[name] for name in BOX_COLUMNS), CLASSES_OUTSIDE_BOXES


def _read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def build_release_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with 8-bit weights, and with no local path in its card."""
    data = checkpoint.card["data"] | {"dataset": DATA_DESCRIPTION}
    start = get_backbone_repository(checkpoint.config.architecture.backbone)
    card = checkpoint.card | {"data": data, "start": start}
    return Checkpoint.create(
        checkpoint.build_model(), checkpoint.config, checkpoint.calibration, card, use_8bit_weights=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the datasets; see docs/training.md")
    parser.add_argument("--output", type=Path, default=BUNDLED_CHECKPOINT_PATH, help="the file to write")
    parser.add_argument("--build-directory", type=Path, default=Path("build"), help="for the run's files")
    parser.add_argument("--teacher-weights", default=TEACHER_WEIGHTS, help="a model name or a directory")
    parser.add_argument("--backbone-weights", help="a local copy of timm's ImageNet weights")
    parser.add_argument("--steps", type=int, help="replaces the step counts of both recipes, for a trial")
    arguments = parser.parse_args()

    config = build_config(arguments.data, arguments.build_directory)
    config = replace(
        config, teacher_weights=arguments.teacher_weights, backbone_weights=arguments.backbone_weights
    )
    if arguments.steps is not None:
        config = replace(config, teacher_steps=arguments.steps, max_steps=arguments.steps)
    with open_progress_reporter() as reporter:
        result = run_training(config, reporter)
    checkpoint = build_release_checkpoint(result.checkpoint)
    temporary_path = arguments.output.with_suffix(".tmp")
    temporary_path.write_bytes(checkpoint.data)
    os.replace(temporary_path, arguments.output)
    print(format_metric_tables(checkpoint.card["scores"]))
    print(f"\nWrote model {checkpoint.id} to {arguments.output}")


if __name__ == "__main__":
    main()
