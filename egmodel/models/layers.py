"""Input normalization and the layers that several modules use."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Per RGB channel, on the 0 to 255 scale.
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


def normalize_images(pixels: Tensor) -> Tensor:
    """Convert uint8 RGB (N, H, W, 3) to normalized float32 (N, 3, H, W) in channels-last memory format."""
    mean, std = _get_imagenet_statistics(pixels.device)
    normalized = (pixels - mean) / std
    return normalized.permute(0, 3, 1, 2)


@cache
def _get_imagenet_statistics(device: torch.device) -> tuple[Tensor, Tensor]:
    """Cached because a host-to-device copy synchronizes with all queued GPU work."""
    return torch.tensor(IMAGENET_MEAN, device=device), torch.tensor(IMAGENET_STD, device=device)


def resize_bilinear(features: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize (N, C, H, W) features to `size`, which is (height, width)."""
    return F.interpolate(features, size=size, mode="bilinear", align_corners=False)


def build_conv_block(in_channels: int, out_channels: int, kernel_size: int, groups: int = 1) -> nn.Sequential:
    """Return a size-preserving convolution followed by BatchNorm and ReLU."""
    return nn.Sequential(
        nn.Conv2d(
            in_channels, out_channels, kernel_size, padding=kernel_size // 2, groups=groups, bias=False
        ),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )
