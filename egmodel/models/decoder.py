"""A light decoder that restores the edges which a coarse feature map loses. It is not part of the paper."""

from collections.abc import Sequence

from torch import Tensor, nn

from egmodel.models.layers import build_conv_block, resize_bilinear


class EdgeDecoder(nn.Module):
    """Upsamples features level by level, and adds the finer features of an earlier layer at each.

    Args:
        in_channels: The channels of the coarse features.
        skip_channels: The channels of the finer features of each level, from coarse to fine.
        widths: The output channels of each level.
    """

    def __init__(self, in_channels: int, skip_channels: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        coarse_channels = (in_channels, *widths[:-1])
        self.coarse_projections = nn.ModuleList(
            build_conv_block(channels, width, 1)
            for channels, width in zip(coarse_channels, widths, strict=True)
        )
        self.skip_projections = nn.ModuleList(
            build_conv_block(channels, width, 1)
            for channels, width in zip(skip_channels, widths, strict=True)
        )
        self.fusions = nn.ModuleList(build_conv_block(width, width, 3) for width in widths)

    def forward(self, features: Tensor, skip_features: Sequence[Tensor]) -> Tensor:
        """Return (n, widths[-1], h, w) features at the size of the last of `skip_features`."""
        for level, skip in enumerate(skip_features):
            coarse = self.coarse_projections[level](features)
            fine = self.skip_projections[level](skip)
            upsampled = resize_bilinear(coarse, fine.shape[2:]).to(fine.dtype)
            features = self.fusions[level](upsampled + fine)
        return features
