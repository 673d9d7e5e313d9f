"""The steps of a training run. `run_training` calls them in order, and the flow wraps each in a task."""

import logging
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from egmodel.checkpoint import Checkpoint
from egmodel.data.annotations import Annotation
from egmodel.data.samples import Sample
from egmodel.errors import EgparseError
from egmodel.metrics import evaluate_model
from egmodel.parser import Parser
from egmodel.training.recipes import RECIPES
from pipelines.cluster.job_client import validate_ray_address
from pipelines.datasets.base import SPLITS, SegmentationDataset, Split
from pipelines.datasets.factory import open_dataset
from pipelines.progress import ProgressReporter, track_progress
from pipelines.registry.model_card import build_card_files
from pipelines.registry.promotion import compare_models
from pipelines.registry.store import ModelRegistry
from pipelines.storage import WriteConflictError
from pipelines.training.config import StudentJobConfig, TrainConfig
from pipelines.training.initial_weights import InitialWeights, load_initial_weights
from pipelines.training.pseudo_labeling import generate_pseudo_labels
from pipelines.training.run_directory import (
    INITIAL_WEIGHTS_FILENAME,
    TRAIN_SAMPLES_FILENAME,
    VAL_SAMPLES_FILENAME,
    JobProgress,
    run_training_job,
    serialize_samples,
)
from pipelines.training.summary import TrainResult
from pipelines.training.weak_labels import load_weak_labels

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainContext:
    """The configuration and the open resources that the steps of one run use.

    Attributes:
        config: The parameters of the run.
        run_id: The owner of the run's leases.
        reporter: Receives progress and the log lines of jobs.
        registry: The registry, which also contains the run directories.
        exit_stack: Keeps the dataset open and the run directories leased until the run ends.
    """

    config: TrainConfig
    run_id: str
    reporter: ProgressReporter
    registry: ModelRegistry
    exit_stack: ExitStack


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The validated data of a run.

    Attributes:
        dataset: The open dataset, from which evaluation reads full-size images.
        train_samples: The training split, and after `add_pseudo_labels` also the annotated images.
        val_samples: The validation split.
        annotations: The weakly labelled images, if the run uses pseudo-labels.
        summary: The rows of the model card's data table.
    """

    dataset: SegmentationDataset
    train_samples: list[Sample]
    val_samples: list[Sample]
    annotations: list[Annotation]
    summary: dict[str, object]


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    """The output of the student job: a calibrated checkpoint without metrics, and the job's progress."""

    checkpoint: Checkpoint
    progress: JobProgress


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """An evaluated model, and the text of its model card files by filename."""

    checkpoint: Checkpoint
    card_files: dict[str, str]


def run_training(config: TrainConfig, reporter: ProgressReporter) -> TrainResult:
    """Train, evaluate and register a model, and promote it if it is better than the current one.

    Args:
        config: The parameters of the run.
        reporter: Receives progress and the log lines of jobs.

    Returns:
        The registered version and the promotion decision.
    """
    with open_training_run(config, reporter, uuid.uuid4().hex) as context:
        data = prepare_data(context)
        initial_weights = load_initial_weights(config, data.dataset.classes)
        if config.uses_pseudo_labels:
            data = add_pseudo_labels(context, data, initial_weights)
        model = train_model(context, data, initial_weights)
        candidate = evaluate_candidate(context, data, initial_weights, model)
        version = register_candidate(context, candidate)
        return promote_candidate(context, data, candidate, version)


@contextmanager
def open_training_run(config: TrainConfig, reporter: ProgressReporter, run_id: str) -> Iterator[TrainContext]:
    """Create the context in which the steps run.

    The run directories are deleted if the `with` block succeeds. Otherwise they remain, and a rerun
    with the same `config` resumes from them.

    Args:
        config: The parameters of the run.
        reporter: Receives progress and the log lines of jobs.
        run_id: The owner of the run's leases.

    Yields:
        The first argument of each step.
    """
    validate_ray_address(config.ray_address)
    registry = ModelRegistry(config.registry)
    with ExitStack() as exit_stack:
        yield TrainContext(
            config=config, run_id=run_id, reporter=reporter, registry=registry, exit_stack=exit_stack
        )


def prepare_data(context: TrainContext) -> TrainingData:
    """Open the dataset, and read and validate every split before any job starts.

    Args:
        context: The run.

    Returns:
        The samples, in memory.

    Raises:
        EgparseError: A file is invalid, or the training split is empty.
    """
    config = context.config
    dataset = context.exit_stack.enter_context(open_dataset(config.dataset, config.images))
    records = [record for record in dataset.records if record.id in dataset.splits]
    samples = dataset.iter_samples(records, for_training=True)
    splits: dict[Split, list[Sample]] = {split: [] for split in SPLITS}
    for sample in track_progress(samples, context.reporter, "Validating the dataset", len(records)):
        splits[dataset.splits[sample.id]].append(sample)
    if not splits["train"]:
        raise EgparseError(
            f"{config.dataset} has no training images. Add some, or list them in splits/train.txt."
        )

    summary: dict[str, object] = {"dataset": f"{config.dataset} ({dataset.format_name})"}
    summary |= {f"{split} images": len(splits[split]) for split in SPLITS}
    annotations = []
    if config.uses_pseudo_labels:
        weak_labels = load_weak_labels(dataset, config)
        summary |= weak_labels.counts
        # A tagged copy of a held-out image would leak it into training.
        held_out_images = {sample.image for sample in splits["val"] + splits["test"]}
        annotations = [entry for entry in weak_labels.annotations if entry.image not in held_out_images]
    logger.info("Prepared %s", summary)
    return TrainingData(
        dataset=dataset,
        train_samples=splits["train"],
        val_samples=splits["val"],
        annotations=annotations,
        summary=summary,
    )


def add_pseudo_labels(
    context: TrainContext, data: TrainingData, initial_weights: InitialWeights
) -> TrainingData:
    """Run the teacher job on the weakly labelled images.

    Args:
        context: The run.
        data: The result of `prepare_data`.
        initial_weights: Its preset determines whether the student uses feature distillation.

    Returns:
        `data` with the pseudo-labelled samples appended to `train_samples`. Where the dataset counts
        faces as skin, they are now `face`. For feature distillation, every sample has `teacher_features`.
    """
    extract_features = RECIPES[initial_weights.preset].distillation_weight > 0
    job = generate_pseudo_labels(
        data.train_samples,
        data.annotations,
        classes=initial_weights.model_config.classes,
        config=context.config,
        base_directory=context.registry.root,
        run_id=context.run_id,
        reporter=context.reporter,
        include_train_samples=True,
        extract_features=extract_features,
    )
    train_samples = context.exit_stack.enter_context(job)
    teacher_name = posixpath.basename(context.config.teacher_weights.rstrip("/"))
    summary = data.summary | {"model-labelled images": len(data.annotations), "teacher": teacher_name}
    return replace(data, train_samples=train_samples, summary=summary)


def train_model(context: TrainContext, data: TrainingData, initial_weights: InitialWeights) -> TrainedModel:
    """Run the student job, resuming an interrupted one with the same inputs.

    Args:
        context: The run.
        data: The training and validation samples.
        initial_weights: The model to train, and its initial weights.

    Returns:
        The trained model.
    """
    config = context.config
    job_config = StudentJobConfig(
        model_config=initial_weights.model_config.to_dict(),
        preset=initial_weights.preset,
        steps=config.max_steps,
        fine_tune=config.init is not None,
        workers=config.workers,
        device=config.device,
    )
    input_files = {
        TRAIN_SAMPLES_FILENAME: serialize_samples(data.train_samples),
        VAL_SAMPLES_FILENAME: serialize_samples(data.val_samples),
        INITIAL_WEIGHTS_FILENAME: initial_weights.data,
    }
    job = run_training_job(
        job_config,
        input_files,
        base_directory=context.registry.root,
        ray_address=config.ray_address,
        run_id=context.run_id,
        reporter=context.reporter,
    )
    output = context.exit_stack.enter_context(job)
    return TrainedModel(checkpoint=Checkpoint(output.result), progress=output.progress)


def evaluate_candidate(
    context: TrainContext, data: TrainingData, initial_weights: InitialWeights, model: TrainedModel
) -> Candidate:
    """Evaluate a trained model on the full-size val and test images, and build its model card.

    Args:
        context: The run.
        data: The data that `model` was trained on.
        initial_weights: The weights that `model` started from.
        model: The result of `train_model`.

    Returns:
        A checkpoint with the same weights and a complete card, and the card's files.
    """
    dataset = data.dataset
    trained = model.checkpoint
    classes = trained.config.classes
    parser = Parser.load(trained)
    metrics_by_split = {}
    for split in ("val", "test"):
        if records := dataset.get_records(split):
            metrics = evaluate_model(parser, dataset.iter_samples(records), classes).compute()
            logger.info("%s mIoU: %.3f on %d images", split, metrics["miou"], len(records))
            metrics_by_split[split] = metrics

    trained_indices = sorted({index for sample in data.train_samples for index in sample.class_areas})
    card = {
        "date": str(datetime.now(UTC).date()),
        "start": initial_weights.source,
        "data": data.summary | {"synthetic images": trained.card["synthetic_sample_count"]},
        "trained_classes": [classes[index] for index in trained_indices],
        "recipe": model.progress.recipe | {"workers": context.config.workers},
        "scores": metrics_by_split,
    }
    checkpoint = Checkpoint.create(trained.build_model(), trained.config, trained.calibration, card)
    return Candidate(checkpoint=checkpoint, card_files=build_card_files(checkpoint, model.progress.curve))


def register_candidate(context: TrainContext, candidate: Candidate) -> str:
    """Store `candidate` in the registry and return its version. Each call creates a new version."""
    return context.registry.register(candidate.checkpoint, candidate.card_files)


def promote_candidate(
    context: TrainContext, data: TrainingData, candidate: Candidate, version: str
) -> TrainResult:
    """Compare a registered model with the current version, and promote it if it is better.

    Args:
        context: The run.
        data: Provides the validation samples.
        candidate: The registered model.
        version: The result of `register_candidate`.

    Returns:
        The result of the run. If another version was promoted during the comparison, `candidate` is not.
    """
    registry = context.registry
    current_version = registry.get_current_version()
    decision = compare_models(candidate.checkpoint, registry.load_version(current_version), data.val_samples)
    if decision.rejection_reason is None:
        try:
            registry.promote(version, expected_version=current_version)
        except WriteConflictError as error:
            decision = replace(decision, rejection_reason=str(error))
    return TrainResult(
        registry=registry,
        version=version,
        checkpoint=candidate.checkpoint,
        baseline_version=current_version,
        decision=decision,
    )
