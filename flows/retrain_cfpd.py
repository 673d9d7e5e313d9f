"""The retrain-cfpd flow: one task for each step of `pipelines.training.pipeline`.

The steps are imported inside the functions, because they load torch, which the process that serves the
deployment does not need.
"""

# Prefect inspects task signatures, which would evaluate the names imported under TYPE_CHECKING.
from __future__ import annotations

from typing import TYPE_CHECKING, Any

from prefect import flow, get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run

from flows.parameters import build_flow_signature, get_config_description
from flows.reporting import PrefectProgressReporter, create_svg_artifact
from flows.task_options import NO_RETRIES, RETRY_ON_STORAGE_ERROR
from pipelines.registry.model_card import CARD_FILENAME, CURVES_SVG_FILENAME
from pipelines.training.config import TrainConfig

if TYPE_CHECKING:
    from pipelines.training.initial_weights import InitialWeights
    from pipelines.training.pipeline import Candidate, TrainContext, TrainedModel, TrainingData
    from pipelines.training.summary import TrainResult

DOWNLOAD_TIMEOUT_SECONDS = 60 * 60
DATASET_PASS_TIMEOUT_SECONDS = 12 * 60 * 60


@task(name="prepare-data", timeout_seconds=DATASET_PASS_TIMEOUT_SECONDS, **RETRY_ON_STORAGE_ERROR)
def prepare_data(context: TrainContext) -> TrainingData:
    """Read and validate the dataset."""
    from pipelines.training import pipeline

    return pipeline.prepare_data(context)


@task(name="load-initial-weights", timeout_seconds=DOWNLOAD_TIMEOUT_SECONDS, **RETRY_ON_STORAGE_ERROR)
def load_initial_weights(config: TrainConfig, classes: tuple[str, ...]) -> InitialWeights:
    """Load the checkpoint to fine-tune, or an ImageNet backbone."""
    from pipelines.training import initial_weights

    return initial_weights.load_initial_weights(config, classes)


# The two Ray jobs have no timeout, because the user chooses their step counts. A retry resumes them.
@task(name="add-pseudo-labels", **RETRY_ON_STORAGE_ERROR)
def add_pseudo_labels(context: TrainContext, data: TrainingData, weights: InitialWeights) -> TrainingData:
    """Fine-tune the teacher on Ray, and pseudo-label the weakly labelled images."""
    from pipelines.training import pipeline

    return pipeline.add_pseudo_labels(context, data, weights)


@task(name="train-model", **RETRY_ON_STORAGE_ERROR)
def train_model(context: TrainContext, data: TrainingData, weights: InitialWeights) -> TrainedModel:
    """Train EG-ResNet on Ray."""
    from pipelines.training import pipeline

    return pipeline.train_model(context, data, weights)


@task(name="evaluate-candidate", timeout_seconds=DATASET_PASS_TIMEOUT_SECONDS, **RETRY_ON_STORAGE_ERROR)
def evaluate_candidate(
    context: TrainContext, data: TrainingData, weights: InitialWeights, model: TrainedModel
) -> Candidate:
    """Compute the val and test metrics, and build the model card."""
    from pipelines.training import pipeline

    return pipeline.evaluate_candidate(context, data, weights, model)


# Not idempotent: a retry could register a second version.
@task(name="register-candidate", **NO_RETRIES)
def register_candidate(context: TrainContext, candidate: Candidate) -> str:
    """Store the model and its card as a new version."""
    from pipelines.training import pipeline

    return pipeline.register_candidate(context, candidate)


# Not idempotent: a retry after a successful promotion would compare the model with itself.
@task(name="promote-candidate", **NO_RETRIES)
def promote_candidate(
    context: TrainContext, data: TrainingData, candidate: Candidate, version: str
) -> TrainResult:
    """Make the new version current if it is better."""
    from pipelines.training import pipeline

    return pipeline.promote_candidate(context, data, candidate, version)


@flow(name="retrain-cfpd", description=get_config_description(TrainConfig))
@build_flow_signature(TrainConfig)
def retrain_cfpd(*args: Any, **kwargs: Any) -> str:
    from pipelines.training.pipeline import open_training_run

    config = TrainConfig(*args, **kwargs)
    with open_training_run(config, PrefectProgressReporter(), flow_run.id) as context:
        data = prepare_data(context)
        weights = load_initial_weights(config, data.dataset.classes)
        if config.uses_pseudo_labels:
            data = add_pseudo_labels(context, data, weights)
        model = train_model(context, data, weights)
        candidate = evaluate_candidate(context, data, weights, model)
        version = register_candidate(context, candidate)
        result = promote_candidate(context, data, candidate, version)

    summary = result.format_summary()
    create_svg_artifact("training-curves", candidate.card_files[CURVES_SVG_FILENAME])
    create_markdown_artifact(f"{summary}\n\n{candidate.card_files[CARD_FILENAME]}", key="training-summary")
    get_run_logger().info(summary)
    return version
