"""Random affine crops of a batch. All points and sizes are (x, y)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from egmodel.training.recipes import Augmentation
from egmodel.training.transforms.random import RandomSource

MIN_STANDING_ASPECT = 2.1  # height over width of a person that has an upper and a lower half


def get_foreground_boxes(masks: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (n, 2) centers and extents of the nonzero pixels of `masks`, or of the image if none."""
    is_occupied = torch.stack([masks.amax(dim=1), masks.amax(dim=2)], dim=1).clamp(max=1)  # (n, 2, side)
    starts = is_occupied.argmax(dim=2)
    ends = (masks.shape[1] - is_occupied.flip(2).argmax(dim=2)).minimum(sizes)
    return (starts + ends) / 2, ends - starts


def draw_frames(
    masks: Tensor, sizes: Tensor, is_garment_only: Tensor, augmentation: Augmentation, random: RandomSource
) -> tuple[Tensor, Tensor]:
    """Choose the part of each image that stands for a whole catalog image.

    Args:
        masks: uint8 (n, side, side).
        sizes: (n, 2) image sizes.
        is_garment_only: bool (n,): the images that are always framed tightly.
        augmentation: The probabilities of the views.
        random: The source of random numbers.

    Returns:
        The (n, 2) centers and extents of the frames, which may reach past the image.
    """
    box_centers, box_extents = get_foreground_boxes(masks, sizes)
    is_tight = (random.draw_bool(augmentation.tight_view_probability) | is_garment_only)[:, None]
    tight_extents = (box_extents * random.draw_uniform(1.02, 1.3, shape=(1,))).maximum(0.3 * sizes)
    centers = box_centers.where(is_tight, sizes / 2)
    extents = tight_extents.where(is_tight, sizes)

    box_width, box_height = box_extents.unbind(dim=1)
    is_standing = (box_height > MIN_STANDING_ASPECT * box_width) & ~is_garment_only
    is_half = (random.draw_bool(augmentation.half_body_probability) & is_standing)[:, None]
    visible_fraction = random.draw_uniform(0.42, 0.75)
    # Some shops cut the head off.
    offset = (1 - visible_fraction) / 2 + random.draw_uniform(-0.12, 0.05)
    offset = offset.where(random.draw_bool(0.45), -offset)
    half_centers = box_centers + F.pad((offset * box_height)[:, None], (1, 0))
    half_height = visible_fraction * box_height
    half_extents = torch.stack([half_height * random.draw_uniform(0.6, 1), half_height], dim=1)
    return half_centers.where(is_half, centers), half_extents.where(is_half, extents)


def draw_affine_transforms(
    centers: Tensor,
    extents: Tensor,
    crop_size: tuple[int, int],
    long_side: int,
    augmentation: Augmentation,
    random: RandomSource,
) -> Tensor:
    """Choose one window of each frame, after the frame is resized to about `long_side`.

    Returns:
        (n, 2, 3) matrices from (x, y, 1), where the crop spans -1 to 1, to pixels of the canvas.
    """
    height, width = crop_size
    scale = long_side / extents.amax(dim=1) * random.draw_log_uniform(*augmentation.scale)
    half_extents = torch.stack([width / 2 / scale, height / 2 / scale], dim=1)
    # Windows at inference often rest against an edge, so the ends of the range are drawn more often.
    position = random.draw_uniform(-1.3, 1.3, shape=(2,)).clamp(-1, 1)
    translation = centers + position * (extents / 2 - half_extents).abs()

    # Catalog images are upright, so small angles are drawn more often.
    angle = random.draw_uniform(-1, 1) * random.draw_uniform(0, 1).sqrt() * math.radians(augmentation.degrees)
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)
    stretch, shear = (random.draw_uniform(-1, 1, shape=(2,)) * augmentation.distortion).unbind(dim=1)
    stretch = stretch.exp().where(random.draw_bool(0.5), -stretch.exp())  # a negative stretch is a flip
    distortion = torch.stack([stretch, shear / 2, torch.zeros_like(shear), torch.ones_like(shear)], dim=1)
    linear = rotation @ distortion.view(-1, 2, 2) * half_extents[:, None]
    return torch.cat([linear, translation[..., None]], dim=2)


def build_sampling_grid(
    transforms: Tensor, source_sizes: Tensor | int, output_size: tuple[int, int]
) -> Tensor:
    """Return the (n, height, width, 2) grid for `grid_sample` of sources that span `source_sizes` pixels."""
    height, width = output_size
    x = (torch.arange(width, device=transforms.device) + 0.5) * (2 / width) - 1
    y = (torch.arange(height, device=transforms.device) + 0.5) * (2 / height) - 1
    per_x, per_y, offset = (column * 2 / source_sizes for column in transforms.unbind(dim=2))
    columns = per_x[:, None, None] * x[:, None]  # (n, 1, width, 2)
    rows = per_y[:, None, None] * y[:, None, None] + (offset - 1)[:, None, None]  # (n, height, 1, 2)
    return columns + rows
