"""Model configuration: architecture, sliding-window sizes, postprocessing thresholds and presets."""

from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any, Literal, Self

from egmodel.classes import CFPD_CLASSES, IGNORE_INDEX
from egmodel.errors import EgparseError

Preset = Literal["compact", "paper"]
Windows = Literal["shared", "exact"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
Device = Literal["auto", "cpu", "cuda"]

# The fields whose key in a checkpoint file differs from their name.
_STORED_KEY_BY_FIELD = {
    "backbone": "trunk",
    "sliding_window": "geometry",
    "window_size": "window",
    "postprocessing": "cleanup",
    "min_neighbor_probability": "min_rival",
}
_FIELD_BY_STORED_KEY = {key: name for name, key in _STORED_KEY_BY_FIELD.items()}


@dataclass(frozen=True, kw_only=True)
class ArchitectureConfig:
    """The layers of an `EGResNet`.

    Attributes:
        backbone: The ResNet variant.
        width: The output channel count of each GPM branch and of the merge convolution.
        epam: Whether the model has the enhanced positional attention module.
        gpm: Whether the model has the pooling branches of the global prior module.
        output_stride: The input pixels per position of the backbone's last feature map, along each axis.
        decoder: Whether an `EdgeDecoder` refines the features to stride 4 before the classifier.
    """

    backbone: Literal["resnet18", "resnet34", "resnet50"]
    width: int
    epam: bool = True
    gpm: bool = True
    output_stride: Literal[8, 16] = 8
    decoder: bool = False


@dataclass(frozen=True, kw_only=True)
class SlidingWindowConfig:
    """The input resolution and the window layout, in pixels.

    Attributes:
        long_side: The length to which the longer side of an image is resized.
        window_size: The side length of a square window.
        stride: The offset between consecutive windows.
        feature_stride: The `output_stride` of the architecture. Every size is a multiple of it.
    """

    long_side: int
    window_size: int
    stride: int
    feature_stride: int = 8

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            if size <= 0 or size % self.feature_stride:
                raise EgparseError(
                    f"{name} must be a positive multiple of {self.feature_stride}; got {size}."
                )
        if self.stride > self.window_size:
            raise EgparseError(f"stride ({self.stride}) must not exceed window_size ({self.window_size}).")

    def get_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) to which an image is resized, in multiples of `feature_stride`."""
        positions_per_pixel = self.long_side / self.feature_stride / max(height, width)
        feature_height = max(1, round(height * positions_per_pixel))
        feature_width = max(1, round(width * positions_per_pixel))
        return feature_height * self.feature_stride, feature_width * self.feature_stride

    def get_window_slices(self, length: int, pixels_per_position: int = 1) -> list[slice]:
        """Return the windows along one axis. The last window is aligned with the end of the axis.

        Args:
            length: The number of positions on the axis.
            pixels_per_position: 1 for an image axis, `feature_stride` for a feature-map axis.
        """
        window_length = min(self.window_size // pixels_per_position, length)
        last_start = length - window_length
        starts = [*range(0, last_start, self.stride // pixels_per_position), last_start]
        return [slice(start, start + window_length) for start in starts]

    def get_windows(self, height: int, width: int) -> list[tuple[slice, slice]]:
        """Return the (row slice, column slice) of each window of an input image, in row-major order."""
        return list(product(self.get_window_slices(height), self.get_window_slices(width)))


@dataclass(frozen=True, kw_only=True)
class PostprocessingConfig:
    """The thresholds at which a connected component or a garment is merged into a larger one.

    Attributes:
        min_area: A component below this fraction of the image area is always merged.
        min_confidence: A component is low-confidence if the mean probability of its class is below this.
        min_neighbor_probability: A low-confidence component is merged only if the class of the
            adjacent component has at least this mean probability on it.
        min_confusion: A garment joins a larger one in its image, adjacent or not, if the class of that one
            has at least this mean probability on it. None merges no garments.
    """

    min_area: float = 0.0004
    min_confidence: float = 0.6
    min_neighbor_probability: float = 0.15
    min_confusion: float | None = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that defines a model except its weights. `classes` is indexed by class id."""

    architecture: ArchitectureConfig
    sliding_window: SlidingWindowConfig
    classes: tuple[str, ...] = CFPD_CLASSES
    postprocessing: PostprocessingConfig = field(default_factory=PostprocessingConfig)

    def __post_init__(self) -> None:
        has_duplicates = len(set(self.classes)) != len(self.classes)
        if has_duplicates or not 2 <= len(self.classes) <= IGNORE_INDEX:
            raise EgparseError(f"A model needs 2 to {IGNORE_INDEX} distinct classes; got {self.classes}.")
        if self.sliding_window.feature_stride != self.architecture.output_stride:
            raise EgparseError(
                f"feature_stride ({self.sliding_window.feature_stride}) must equal output_stride "
                f"({self.architecture.output_stride})."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable dictionary with the keys of the checkpoint format."""
        return _rename_keys(asdict(self), _STORED_KEY_BY_FIELD)

    @classmethod
    def from_dict(cls, stored_fields: dict[str, Any]) -> Self:
        """Build a configuration from the result of `to_dict`."""
        fields = _rename_keys(stored_fields, _FIELD_BY_STORED_KEY)
        return cls(
            architecture=ArchitectureConfig(**fields["architecture"]),
            sliding_window=SlidingWindowConfig(**fields["sliding_window"]),
            classes=tuple(fields["classes"]),
            postprocessing=PostprocessingConfig(**fields["postprocessing"]),
        )


def _rename_keys(value: Any, new_names: dict[str, str]) -> Any:
    """Rename the keys of nested dictionaries, preserving their order."""
    if not isinstance(value, dict):
        return value
    return {new_names.get(key, key): _rename_keys(child, new_names) for key, child in value.items()}


PRESETS: dict[Preset, ModelConfig] = {
    "compact": ModelConfig(
        architecture=ArchitectureConfig(backbone="resnet34", width=128, output_stride=16, decoder=True),
        sliding_window=SlidingWindowConfig(long_side=448, window_size=384, stride=64, feature_stride=16),
        postprocessing=PostprocessingConfig(
            min_confidence=0.7, min_neighbor_probability=0.25, min_confusion=0.2
        ),
    ),
    "paper": ModelConfig(
        architecture=ArchitectureConfig(backbone="resnet50", width=512),
        sliding_window=SlidingWindowConfig(long_side=600, window_size=400, stride=64),
    ),
}
