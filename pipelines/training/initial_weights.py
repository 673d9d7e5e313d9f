"""The choice of the model configuration and the initial weights of a training run."""

from dataclasses import dataclass, replace

from egmodel.config import PRESETS, ModelConfig, Preset
from egmodel.errors import EgparseError
from egmodel.training.initialization import (
    download_backbone,
    get_backbone_repository,
    initialize_from_backbone,
)
from pipelines.class_names import align_class_names
from pipelines.registry.store import load_model
from pipelines.storage import resolve_path
from pipelines.training.config import TrainConfig


@dataclass(frozen=True, kw_only=True)
class InitialWeights:
    """The model configuration and the weights that initialize training.

    Attributes:
        preset: Selects the recipe.
        model_config: The configuration of the model to train, with the dataset's classes. Those that
            the initial checkpoint has keep its spelling.
        data: A safetensors file: a checkpoint to fine-tune, or an ImageNet backbone.
        source: The origin of `data`, for the model card.
    """

    preset: Preset
    model_config: ModelConfig
    data: bytes
    source: str


def load_initial_weights(config: TrainConfig, classes: tuple[str, ...]) -> InitialWeights:
    """Load and validate the checkpoint `config.init`, or else an ImageNet backbone.

    Args:
        config: The run's `init`, `preset` and `backbone_weights`.
        classes: The class names of the dataset.

    Returns:
        The weights, and the model configuration that matches them.

    Raises:
        EgparseError: The weights are unavailable, or do not match `config.preset`.
    """
    if config.init:
        return _load_checkpoint_weights(config.init, config.preset, classes)
    return _load_backbone_weights(config.backbone_weights, config.preset or "compact", classes)


def _load_checkpoint_weights(
    model: str, requested_preset: Preset | None, classes: tuple[str, ...]
) -> InitialWeights:
    checkpoint = load_model(model)
    is_paper_model = checkpoint.config.architecture.backbone == PRESETS["paper"].architecture.backbone
    preset: Preset = "paper" if is_paper_model else "compact"
    if requested_preset not in (None, preset):
        raise EgparseError(f"preset is {requested_preset}, but {model} is a {preset} model. Omit --preset.")
    return InitialWeights(
        preset=preset,
        model_config=replace(
            checkpoint.config, classes=align_class_names(classes, checkpoint.config.classes)
        ),
        data=checkpoint.data,
        source=f"model {checkpoint.id}",
    )


def _load_backbone_weights(url: str | None, preset: Preset, classes: tuple[str, ...]) -> InitialWeights:
    model_config = replace(PRESETS[preset], classes=classes)
    backbone = model_config.architecture.backbone
    data = resolve_path(url).read() if url else download_backbone(backbone)
    initialize_from_backbone(data, model_config)  # rejects an invalid file before any job has run
    source = url or get_backbone_repository(backbone)
    return InitialWeights(preset=preset, model_config=model_config, data=data, source=source)
