"""The augmented batch for each training step, computed on the training device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from egmodel.classes import BACKGROUND_INDEX, get_garment_ids
from egmodel.data.samples import Sample
from egmodel.training.recipes import Recipe
from egmodel.training.sample_store import SampleStore, SampleTensors
from egmodel.training.transforms.background import replace_backgrounds
from egmodel.training.transforms.color import RECOLOR_EXCLUDED_CLASSES, apply_color_jitter, recolor_garments
from egmodel.training.transforms.geometric import build_sampling_grid, draw_affine_transforms, draw_frames
from egmodel.training.transforms.random import RandomSource

CANVAS_SCALE = 8 / 7  # of the long side at inference; the warp does not filter, so more would alias
RARE_CLASS_FREQUENCY = 0.08  # the images of a class that is in fewer images are drawn more often
DISTILLATION_STRIDE = 16
SCENES_PER_CROP = 1 / 4


class Batch(NamedTuple):
    images: Tensor  # float (n, 3, height, width), from 0 to 255
    allowed: Tensor  # bool (n, height / loss_stride, width / loss_stride, classes)
    teacher_features: Tensor | None  # (n, height / 16, width / 16, channels); zero on the background
    area_constraints: tuple[Tensor, Tensor, Tensor]  # the last three arguments of compute_area_deficits


def compute_sampling_weights(
    samples: Sequence[Sample], synthetic_count: int, class_count: int, recipe: Recipe
) -> np.ndarray:
    """Return the relative probability of each of `samples`, followed by those of the synthetic samples."""
    weights = np.ones(len(samples))
    if recipe.balance_sampling:
        has_class = np.zeros((len(samples), class_count), bool)
        for row, sample in zip(has_class, samples, strict=True):
            row[[BACKGROUND_INDEX, *sample.class_areas]] = True
        rarity = np.sqrt(RARE_CLASS_FREQUENCY / has_class.mean(axis=0).clip(0.01))
        weights = np.sqrt(has_class.sum(axis=1)) * (has_class * rarity).max(axis=1).clip(1)

    is_labelled = np.array([not sample.is_model_labelled for sample in samples])
    if is_labelled.any():
        min_total = (
            weights[~is_labelled].sum() * recipe.min_labelled_fraction / (1 - recipe.min_labelled_fraction)
        )
        weights[is_labelled] *= max(1, min_total / weights[is_labelled].sum())
    synthetic_total = weights.sum() * recipe.synthetic_fraction / (1 - recipe.synthetic_fraction)
    return np.append(weights, np.full(synthetic_count, synthetic_total / max(synthetic_count, 1)))


class BatchDataset:
    """The batch of a step depends only on the seed and the step, so a resumed run sees the same data.

    Args:
        samples: The training samples.
        synthetic_samples: Generated samples, which make up `recipe.synthetic_fraction` of the crops.
        classes: The class names.
        long_side: The long side of an image at inference.
        recipe: The batch size, crop size and augmentation.
        device: Where the batches are computed.
        seed: Differs between data-parallel workers.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        synthetic_samples: Sequence[Sample] = (),
        *,
        classes: tuple[str, ...],
        long_side: int,
        recipe: Recipe,
        device: torch.device,
        seed: int = 0,
    ) -> None:
        self.long_side, self.recipe, self.device, self.seed = long_side, recipe, device, seed
        self.store = SampleStore(
            [*samples, *synthetic_samples], classes, round(long_side * CANVAS_SCALE), device
        )
        self.has_teacher_features = recipe.distillation_weight > 0 and self.store.has_features
        weights = compute_sampling_weights(samples, len(synthetic_samples), len(classes), recipe)
        self.sampling_weights = torch.tensor(weights, dtype=torch.float32, device=device)
        scene_indices = [
            index for index, sample in enumerate(samples) if set(sample.class_areas) <= {BACKGROUND_INDEX}
        ]
        self.scene_indices = torch.tensor(scene_indices, dtype=torch.long, device=device)
        recolored = [
            index for index in get_garment_ids(classes) if classes[index] not in RECOLOR_EXCLUDED_CLASSES
        ]
        self.is_recolorable = torch.from_numpy(np.isin(np.arange(256), recolored)).to(device)

    def __getitem__(self, step: int) -> Batch:
        recipe, augmentation = self.recipe, self.recipe.augmentation
        seed = int(np.random.SeedSequence([self.seed, step]).generate_state(1)[0])
        random = RandomSource(seed, recipe.batch_size, self.device)
        cumulative_weights = self.sampling_weights.cumsum(0)
        indices = torch.searchsorted(
            cumulative_weights[:-1], random.draw_uniform(0, 1) * cumulative_weights[-1]
        )
        samples = self.store.load(indices)

        is_garment_only = random.draw_bool(augmentation.garment_only_probability) & (
            samples.garment_indices > 0
        )
        is_removed = is_garment_only[:, None, None] & (
            samples.masks != samples.garment_indices[:, None, None]
        )
        source_masks = samples.masks.masked_fill(is_removed, BACKGROUND_INDEX)
        frames = draw_frames(source_masks, samples.sizes, is_garment_only, augmentation, random)
        transforms = draw_affine_transforms(*frames, recipe.crop_size, self.long_side, augmentation, random)

        source_masks = source_masks[:, None].float()
        masks = self._warp_masks(source_masks, transforms, stride=1)
        images = self._warp_images(samples, transforms)
        images = self._augment_appearance(images, masks, is_garment_only, random)
        loss_masks = self._warp_masks(source_masks, transforms, recipe.loss_stride)
        allowed = samples.allowed_tables[
            torch.arange(len(indices), device=self.device)[:, None, None], loss_masks
        ]
        features = self._warp_features(samples, masks, transforms) if self.has_teacher_features else None
        constraints = (
            samples.constraint_members,
            samples.constraint_references,
            samples.constraint_fractions,
        )
        batch = Batch(images, allowed, features, constraints)
        return apply_cutmix(batch, augmentation.cutmix_probability, random)

    def _warp_masks(self, masks: Tensor, transforms: Tensor, stride: int) -> Tensor:
        height, width = self.recipe.crop_size
        grid = build_sampling_grid(transforms, self.store.canvas_size, (height // stride, width // stride))
        return F.grid_sample(masks, grid, mode="nearest", align_corners=False)[:, 0].long()

    def _warp_images(self, samples: SampleTensors, transforms: Tensor) -> Tensor:
        """Outside the canvas, the crop gets the color of the canvas's last pixel, which is its padding."""
        grid = build_sampling_grid(transforms, self.store.canvas_size, self.recipe.crop_size)
        padding_color = samples.canvases[..., -1:, -1:].float()
        return F.grid_sample(samples.canvases - padding_color, grid, align_corners=False) + padding_color

    def _warp_features(self, samples: SampleTensors, masks: Tensor, transforms: Tensor) -> Tensor:
        centers = slice(DISTILLATION_STRIDE // 2, None, DISTILLATION_STRIDE)
        is_foreground = masks[:, centers, centers] != BACKGROUND_INDEX
        grid = build_sampling_grid(
            transforms, samples.sizes, (is_foreground.shape[1], is_foreground.shape[2])
        )
        features = F.grid_sample(
            samples.teacher_features.float(), grid, padding_mode="border", align_corners=False
        )
        return features.permute(0, 2, 3, 1) * is_foreground[..., None]

    def _augment_appearance(
        self, images: Tensor, masks: Tensor, is_garment_only: Tensor, random: RandomSource
    ) -> Tensor:
        augmentation = self.recipe.augmentation
        if augmentation.recolor_probability:
            is_recolored = self.is_recolorable & random.draw_bool(
                augmentation.recolor_probability, shape=(1,)
            )
            images = recolor_garments(images, masks, is_recolored, random)
        if augmentation.background_probability or augmentation.garment_only_probability:
            is_selected = random.draw_bool(augmentation.background_probability) | is_garment_only
            is_foreground = masks[:, None] != BACKGROUND_INDEX
            images = replace_backgrounds(
                images, is_foreground, is_selected, self._draw_scenes(random), random
            )
        if augmentation.color_jitter:
            images = apply_color_jitter(images, augmentation.color_jitter, random)
        return images

    def _draw_scenes(self, random: RandomSource) -> Tensor | None:
        """Return a part of an image with no clothing for each crop; several crops share one."""
        if not len(self.scene_indices):
            return None
        positions = random.draw_uniform(0, len(self.scene_indices) - 0.01).long()
        scene_count = max(1, int(random.batch_size * SCENES_PER_CROP))
        canvases = self.store.load(self.scene_indices[positions[:scene_count]]).canvases
        half_side = self.store.canvas_size // 2
        return canvases[positions % scene_count, :, :half_side, :half_side].float()


def apply_cutmix(batch: Batch, probability: float, random: RandomSource) -> Batch:
    """Replace a rectangle of some crops, and of their targets, by that of the previous crop."""
    if not probability:
        return batch
    row_count, column_count = (side // DISTILLATION_STRIDE for side in batch.images.shape[2:])
    centers, half_extents = (
        random.draw_uniform(0, 1, shape=(2, 1)),
        random.draw_uniform(0.15, 0.45, shape=(2, 1)),
    )
    is_in_rows, is_in_columns = (
        (torch.linspace(0, 1, count, device=random.device) - centers[:, axis]).abs() < half_extents[:, axis]
        for axis, count in enumerate((row_count, column_count))
    )
    is_pasted = is_in_rows[:, :, None] & is_in_columns[:, None] & random.draw_bool(probability, shape=(1, 1))

    def paste(tensor: Tensor) -> Tensor:
        """`tensor` is (n, height, width, channels) at any stride."""
        repeats = tensor.shape[1] // row_count
        selected = is_pasted.repeat_interleave(repeats, dim=1).repeat_interleave(repeats, dim=2)
        return tensor.roll(1, dims=0).where(selected[..., None], tensor)

    return batch._replace(
        images=paste(batch.images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
        allowed=paste(batch.allowed),
        teacher_features=None if batch.teacher_features is None else paste(batch.teacher_features),
    )
