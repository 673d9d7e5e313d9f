"""The hyperparameters of each preset and of the teacher."""

from dataclasses import dataclass, replace

from egmodel.config import Preset

CPU_BATCH_SIZE = 8
FINE_TUNING_STEPS = 1000


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The random changes to a training crop. Each `*_probability` is per crop.

    Attributes:
        scale: The range of the zoom factor, relative to the size at inference.
        degrees: The largest rotation.
        distortion: The largest relative stretch of the width; the shear is up to half as much.
        color_jitter: The strength of the changes to lighting, color, sharpness and noise.
        tight_view_probability: Frames the foreground, and not the whole image.
        half_body_probability: Frames the upper or lower part of a standing person.
        garment_only_probability: Removes all but the largest garment.
        background_probability: Replaces or tints the background.
        recolor_probability: Gives each garment a new color, and some a pattern.
        cutmix_probability: Pastes in a rectangle of another crop.
    """

    scale: tuple[float, float]
    degrees: float = 10
    distortion: float = 0
    color_jitter: float = 0
    tight_view_probability: float = 0
    half_body_probability: float = 0
    garment_only_probability: float = 0
    background_probability: float = 0
    recolor_probability: float = 0
    cutmix_probability: float = 0


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """One training run.

    Attributes:
        steps: The number of optimizer steps.
        batch_size: The crops in a step of each worker.
        crop_size: (height, width).
        augmentation: The random changes to each crop.
        backbone_lr: The peak learning rate of the backbone, and of all that Muon trains.
        head_lr: The peak learning rate of the other parameters.
        weight_decay: Decoupled weight decay.
        warmup_fraction: The fraction of `steps` over which the learning rates rise.
        balance_sampling: Whether images with many or rare classes are drawn more often.
        min_labelled_fraction: At least this fraction of the crops comes from masks that no model made.
        synthetic_fraction: The fraction of the crops that comes from synthetic images.
        dice_weight: The weight of the soft Dice loss.
        area_weight: The weight of the loss for missed minimum areas.
        distillation_weight: The weight of the distance from the teacher's features, where samples have them.
        loss_stride: The loss is computed on a grid with this spacing, in pixels.
        frozen_prefixes: The parameters that keep their initial values.
        muon_prefixes: The convolutions that Muon trains; AdamW trains the rest.
    """

    steps: int
    batch_size: int
    crop_size: tuple[int, int]
    augmentation: Augmentation
    backbone_lr: float
    head_lr: float
    weight_decay: float = 0
    warmup_fraction: float = 0
    balance_sampling: bool = False
    min_labelled_fraction: float = 0
    synthetic_fraction: float = 0
    dice_weight: float = 0
    area_weight: float = 0
    distillation_weight: float = 0
    loss_stride: int = 1
    frozen_prefixes: tuple[str, ...] = ()
    muon_prefixes: tuple[str, ...] = ()

    def get_lr_multiplier(self, step: int) -> float:
        """Linear warm-up, then polynomial decay with power 0.9."""
        warmup = min(1, (step + 1) / (self.warmup_fraction * self.steps + 1))
        return warmup * max(0, 1 - step / self.steps) ** 0.9

    def scale_crop_size(self, factor: float) -> "Recipe":
        """Adapt the recipe to a model whose windows are `factor` times those of the preset."""
        height, width = (max(2, round(side * factor / 16)) * 16 for side in self.crop_size)
        return replace(self, crop_size=(height, width))

    def for_device(self, device_type: str) -> "Recipe":
        """Limit the batch size on a CPU, where a large batch only makes each step slower."""
        return (
            replace(self, batch_size=min(self.batch_size, CPU_BATCH_SIZE)) if device_type == "cpu" else self
        )

    def for_fine_tuning(self) -> "Recipe":
        """Return a short schedule at low learning rates, so that a trained model keeps its accuracy."""
        return replace(
            self,
            steps=FINE_TUNING_STEPS,
            batch_size=min(self.batch_size, 2 * CPU_BATCH_SIZE),
            backbone_lr=self.backbone_lr * 0.3,
            head_lr=self.head_lr * 0.5,
        )


RECIPES: dict[Preset, Recipe] = {
    # The paper gives no length; this is about 60 epochs of CFPD.
    "paper": Recipe(
        steps=30_000,
        batch_size=4,
        crop_size=(400, 400),
        augmentation=Augmentation(scale=(0.5, 2)),
        backbone_lr=2e-5,
        head_lr=2e-5,
    ),
    "compact": Recipe(
        steps=16_000,
        batch_size=96,
        crop_size=(384, 320),
        augmentation=Augmentation(
            scale=(0.68, 1.25),
            distortion=0.15,
            color_jitter=1,
            tight_view_probability=0.3,
            half_body_probability=0.2,
            garment_only_probability=0.02,
            background_probability=0.4,
            recolor_probability=0.3,
            cutmix_probability=0.2,
        ),
        backbone_lr=1.2e-3,
        head_lr=2e-3,
        weight_decay=0.05,
        warmup_fraction=0.02,
        balance_sampling=True,
        min_labelled_fraction=0.14,
        synthetic_fraction=0.015,
        dice_weight=0.5,
        distillation_weight=1.5,
        loss_stride=2,
        frozen_prefixes=("backbone.conv1", "backbone.bn1", "backbone.layer1"),
        muon_prefixes=("backbone", "gpm.merge", "decoder.fusions"),
    ),
}

TEACHER_LONG_SIDE = 448
TEACHER_RECIPE = Recipe(
    steps=2_400,
    batch_size=24,
    crop_size=(448, 336),
    augmentation=Augmentation(scale=(0.8, 1.1), degrees=6, distortion=0.08, color_jitter=0.6),
    backbone_lr=3e-5,
    head_lr=1.5e-3,
    weight_decay=0.02,
    warmup_fraction=0.06,
    min_labelled_fraction=0.3,
    dice_weight=0.4,
    area_weight=0.2,
    loss_stride=2,
)
