"""The configuration of a training run, which the CLI and the flow expose, and of its Ray jobs."""

import json
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from egmodel.config import Device, Preset
from egmodel.errors import EgparseError


@dataclass(frozen=True)
class TrainPaths:
    """The positional parameters of TrainConfig. As a separate base class, they precede all others.

    Args:
        dataset: CFPD, CCP, COCO JSON, a CVAT segmentation mask export, or a directory with images/, masks/
            and labels.txt. A directory, a zip archive or a JSON file.
        registry: The directory that stores the model versions. A path or an fsspec URL.
    """

    dataset: str
    registry: str


@dataclass(frozen=True, kw_only=True)
class TeacherConfig:
    """The parameters that `egparse label` and `egparse train` have in common.

    Args:
        images: The directory of the images of a COCO or CVAT export that does not contain them.
        tags: A table of images to pseudo-label, with the columns `uri`, `tags` and optionally `others`.
        feed: A product feed, whose categories label the main image of each product.
        base_url: The URL or directory that the feed's relative image paths start from.
        vocabulary: A table with the columns `category` and `labels`, which extends the built-in categories.
        boxes: A table of boxes in pixels, with the columns `uri`, `tag`, `x_min`, `y_min`, `x_max`, `y_max`.
        negatives: A directory of images with no clothing and no people.
        teacher_steps: The number of fine-tuning steps of the teacher. By default, 2,400 on a GPU and 400
            on a CPU.
        teacher_weights: The teacher's DINOv2 model: a name on the Hugging Face hub, or a directory.
        device: Where training runs. `auto` uses the GPUs if there are any.
        ray_address: The Jobs API of a Ray cluster, as http://host:8265. By default, Ray runs locally.
    """

    images: str | None = None
    tags: str | None = None
    feed: str | None = None
    base_url: str | None = None
    vocabulary: str | None = None
    boxes: str | None = None
    negatives: str | None = None
    teacher_steps: int | None = None
    teacher_weights: str = "facebook/dinov2-small"
    device: Device = "auto"
    ray_address: str | None = None

    def __post_init__(self) -> None:
        self._validate_counts("teacher_steps")
        for name in ("base_url", "vocabulary"):
            if getattr(self, name) and not self.feed:
                raise EgparseError(f"{name} applies to a product feed. Pass --feed, or omit {name}.")

    def _validate_counts(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and value < 1:
                raise EgparseError(f"{name} is {value}, but must be at least 1.")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(TeacherConfig, TrainPaths):
    """Trains a model on DATASET, registers it in REGISTRY, and promotes it if it is better.

    Args:
        preset: The architecture and recipe. By default, that of `init`, or else `compact`.
        init: A model to fine-tune: a checkpoint file, a registry or `bundled`.
        max_steps: The number of training steps. By default, that of the recipe.
        workers: The number of data-parallel workers, each with one GPU or a fraction of the CPUs.
        backbone_weights: A safetensors file of ImageNet weights. By default, timm's weights from the
            Hugging Face hub.
        learn_from_tags: Pseudo-label the dataset's tag-only images with a teacher, and train on those
            too. `tags`, `feed`, `boxes` and `negatives` each imply this.
    """

    preset: Preset | None = None
    init: str | None = None
    max_steps: int | None = None
    workers: int = 1
    backbone_weights: str | None = None
    learn_from_tags: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_counts("max_steps", "workers")

    @property
    def uses_pseudo_labels(self) -> bool:
        return self.learn_from_tags or any((self.tags, self.feed, self.boxes, self.negatives))


@dataclass(frozen=True, kw_only=True)
class StudentJobConfig:
    """A Ray job that trains EG-ResNet.

    Attributes:
        model_config: The result of `ModelConfig.to_dict`.
        preset: Selects the recipe.
        steps: Overrides the recipe's step count, unless None.
        fine_tune: Whether the initial weights are a checkpoint rather than an ImageNet backbone.
        workers: The number of data-parallel workers.
        device: The requested device.
    """

    kind: ClassVar[str] = "student"

    model_config: dict[str, Any]
    preset: Preset
    steps: int | None
    fine_tune: bool
    workers: int
    device: Device


@dataclass(frozen=True, kw_only=True)
class TeacherJobConfig:
    """A Ray job that fine-tunes the teacher and then pseudo-labels the weakly labelled images.

    Attributes:
        classes: The class names, background first.
        weights: A DINOv2 model name on the Hugging Face hub, or a directory.
        steps: The number of fine-tuning steps, or None for the default of the device.
        include_train_samples: Whether the result also contains the training samples, with faces labelled.
        extract_features: Whether to add teacher features to every sample of the result.
        device: The requested device.
    """

    kind: ClassVar[str] = "teacher"
    workers: ClassVar[int] = 1

    classes: list[str]
    weights: str
    steps: int | None
    include_train_samples: bool
    extract_features: bool
    device: Device


TrainJobConfig = StudentJobConfig | TeacherJobConfig


def serialize_job_config(job_config: TrainJobConfig) -> bytes:
    """Return `job_config` as JSON, tagged with its `kind`."""
    return json.dumps({"kind": job_config.kind, **asdict(job_config)}).encode()


def deserialize_job_config(data: bytes) -> TrainJobConfig:
    """The inverse of `serialize_job_config`."""
    fields = json.loads(data)
    if fields.pop("kind") == TeacherJobConfig.kind:
        return TeacherJobConfig(**fields)
    return StudentJobConfig(**fields)
