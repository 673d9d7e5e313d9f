"""The enhanced positional attention module (EPAM) and the global prior module (GPM)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from egmodel.models.layers import build_conv_block, resize_bilinear


class PyramidLevel(NamedTuple):
    """One convolution of a `PyramidalConv`. It has `width // width_divisor` output channels."""

    kernel_size: int
    groups: int
    width_divisor: int


# The output sizes of the GPM's adaptive average pooling.
POOL_SIZES = (1, 3, 5, 7)
PYRAMID_LEVELS_BY_POOL_SIZE = {
    3: [PyramidLevel(3, 1, 1)],
    5: [PyramidLevel(3, 1, 2), PyramidLevel(5, 4, 2)],
    7: [PyramidLevel(3, 1, 4), PyramidLevel(5, 4, 4), PyramidLevel(7, 8, 2)],
}


class EPAM(nn.Module):
    """Enhanced positional attention: self-attention over rows, giving a weight per row and channel.

    Args:
        in_channels: The channel count of the stage 4 features, from which the weights are computed.
        out_channels: The channel count of the stage 5 features, to which they are applied.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.query = nn.Conv1d(in_channels, in_channels // 8, 3, padding=1)
        self.key = nn.Conv1d(in_channels, in_channels // 8, 3, padding=1)
        self.value = nn.Conv1d(in_channels, out_channels, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        """Map (N, in_channels, H, W) features to weights between 0 and 1, (N, out_channels, H, 1)."""
        row_features = features.mean(dim=3)  # (N, in_channels, H)
        row_features = row_features + _compute_positional_encoding(row_features)
        query = self.query(row_features)
        key = self.key(row_features)
        value = self.value(row_features)  # (N, out_channels, H)
        attention_logits = query.mT @ key * query.shape[1] ** -0.5  # (N, H, H)
        attended = value @ attention_logits.softmax(dim=-1).mT
        return attended.sigmoid().unsqueeze(3)


def _compute_positional_encoding(row_features: Tensor) -> Tensor:
    """Return the sinusoidal encoding (C, H) of the rows of (N, C, H) features."""
    _, channel_count, height = row_features.shape
    device = row_features.device
    # Positions span 0 to 32 for every height, so the encoding does not depend on the output stride.
    positions = (torch.arange(height, device=device) + 0.5) * (32 / height)
    frequencies = 100.0 ** (-torch.arange(0, channel_count, 2, device=device) / channel_count)
    angles = frequencies[:, None] * positions
    return torch.cat([angles.sin(), angles.cos()]).to(row_features.dtype)


class PyramidalConv(nn.Module):
    """Parallel convolutions with different kernel sizes, concatenated along the channel axis.

    Args:
        width: The input and output channel count.
        levels: The convolutions. Their output channel counts must sum to `width`.
    """

    def __init__(self, width: int, levels: list[PyramidLevel]) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            build_conv_block(width, width // level.width_divisor, level.kernel_size, level.groups)
            for level in levels
        )

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([level(features) for level in self.levels], dim=1)


class GPM(nn.Module):
    """Global prior module: pools the features at several sizes and merges that context back into them.

    Args:
        in_channels: The channel count of the input features.
        width: The output channel count of each branch and of the module.
        pool_sizes: One branch is built for each. If empty, the module is a 3x3 convolution block.
    """

    def __init__(self, in_channels: int, width: int, pool_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.pool_sizes = pool_sizes
        self.branches = nn.ModuleList(_build_prior_branch(in_channels, width, size) for size in pool_sizes)
        self.merge = build_conv_block(in_channels + width * len(pool_sizes), width, 3)

    def forward(self, features: Tensor) -> Tensor:
        """Map (N, in_channels, H, W) features to (N, width, H, W)."""
        priors = []
        for pool_size, branch in zip(self.pool_sizes, self.branches, strict=True):
            pooled = F.adaptive_avg_pool2d(features, pool_size)
            priors.append(resize_bilinear(branch(pooled), features.shape[2:]))
        return self.merge(torch.cat([features, *priors], dim=1))


def _build_prior_branch(in_channels: int, width: int, pool_size: int) -> nn.Sequential:
    if pool_size == 1:  # No BatchNorm: with a batch size of 1, it would have one value per channel.
        return nn.Sequential(nn.Conv2d(in_channels, width, 1), nn.ReLU(inplace=True))
    return nn.Sequential(
        build_conv_block(in_channels, width, 1),
        PyramidalConv(width, PYRAMID_LEVELS_BY_POOL_SIZE[pool_size]),
        build_conv_block(width, width, 1),
    )
