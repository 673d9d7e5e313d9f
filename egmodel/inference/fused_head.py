"""Inference-time rewrites of EG-ResNet. On a single window, they change only floating-point rounding.

Shape notation:
    N: images. C: channels. H, W: the size of the feature map.
    Ky, Kx: the number of windows along y and x. h: the height of a window on the feature map.
    P: the sum of the pool sizes. Along an axis, the bins of all pool sizes are concatenated.
"""

from functools import lru_cache
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from egmodel.config import SlidingWindowConfig
from egmodel.models.backbone import BackboneFeatures
from egmodel.models.egresnet import EGResNet


def fold_batch_norm(module: nn.Module) -> None:
    """Fold each BatchNorm in `module` into the convolution that is registered before it, in place."""
    for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
            setattr(module, norm_name, nn.Identity())
    for child in module.children():
        fold_batch_norm(child)


class AxisOperators:
    """The matrices that pool and average the windows along one axis of the feature map.

    Cropping, average pooling, bilinear upsampling and averaging over overlapping windows are linear
    and separable, so each is one matrix product per axis for all windows at once. Below, K is the
    window count and S is the window length.

    Args:
        sliding_window: The window size and stride.
        length: The length of the axis, L.
        pool_sizes: The pool sizes of the GPM.
        dtype: The dtype of the matrices.
        device: The device of the matrices.

    Attributes:
        window_count: K.
        window_indices: (K, S). The axis positions of each window.
        mean_matrix: (K, L). Averages the positions of each window.
        window_pooling_matrix: (P, S). Pools one cropped window.
        pooling_matrix: (K * P, L). Crops and pools every window.
        blending_matrix: (L, K * S). Averages per-window values where windows overlap.
        window_weights: (L, K). Like `blending_matrix`, for values that are constant within a window.
        upsampling_matrices: (L, 3 * K * pool size) for each pool size. See `_build_upsampling_matrix`.
    """

    def __init__(
        self,
        sliding_window: SlidingWindowConfig,
        length: int,
        pool_sizes: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        window_slices = sliding_window.get_window_slices(length, sliding_window.feature_stride)
        window_indices = torch.stack([torch.arange(length)[window] for window in window_slices])
        self.window_count, window_length = window_indices.shape
        cropping = F.one_hot(window_indices, length).float()  # (K, S, L)
        overlap_counts = cropping.sum(dim=(0, 1))  # (L,)
        blending = cropping.mT / overlap_counts[:, None]  # (K, L, S)
        # Applying a linear operation to the identity matrix gives the matrix of that operation.
        poolings = [F.adaptive_avg_pool1d(torch.eye(window_length), size).T for size in pool_sizes]
        window_pooling = torch.cat([torch.empty(0, window_length), *poolings])

        self.window_indices = window_indices.to(device)
        self.mean_matrix = cropping.mean(dim=1).to(device, dtype)
        self.window_pooling_matrix = window_pooling.to(device, dtype)
        self.pooling_matrix = (window_pooling @ cropping).flatten(0, 1).to(device, dtype)
        self.blending_matrix = blending.transpose(0, 1).flatten(1).to(device, dtype)
        self.window_weights = blending.sum(dim=2).T.to(device, dtype)
        self.upsampling_matrices = [
            _build_upsampling_matrix(blending, size).to(device, dtype) for size in pool_sizes
        ]


def _build_upsampling_matrix(blending: Tensor, pool_size: int) -> Tensor:
    """Return the matrix that upsamples each window's bins, blends the windows and sums three kernel taps.

    Args:
        blending: (K, L, S). Each window's weights in the average over overlapping windows.
        pool_size: The number of bins per window.

    Returns:
        (L, 3 * K * pool_size): one block for each tap of a zero-padded kernel of size 3, shifted by
        the offset of that tap.
    """
    _, length, window_length = blending.shape
    upsampling = F.interpolate(torch.eye(pool_size)[None], size=window_length, mode="linear")[0].T
    blended = (blending @ upsampling).transpose(0, 1).flatten(1)  # (L, K * pool_size)
    padded = F.pad(blended, (0, 0, 1, 1))
    return torch.cat([padded[tap : tap + length] for tap in range(3)], dim=1)


@lru_cache(maxsize=1024)
def _get_axis_operators(
    sliding_window: SlidingWindowConfig,
    length: int,
    pool_sizes: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> AxisOperators:
    return AxisOperators(sliding_window, length, pool_sizes, dtype, device)


class FusedHead(nn.Module):
    """EPAM, GPM, the decoder and the classifier for all windows of a feature map in one pass.

    Each window gets its own attention weights and priors, as in training. Two rewrites avoid
    running the expensive 3x3 merge convolution on the concatenated features of every window:

    1. Its inputs are averaged where windows overlap, so it runs once per image.
    2. It is linear, so it splits into a convolution of the backbone features (`merge`) plus one
       term per prior. A prior is upsampled from at most 7x7 bins, and channel mixing commutes with
       upsampling, so the weights of each of the 9 kernel taps are applied to the bins. The results
       are then upsampled, shifted by the tap's offset and summed.

    Args:
        model: A model to which `fold_batch_norm` has been applied. Its modules are shared, not copied.
        sliding_window: The window size and stride.
    """

    def __init__(self, model: EGResNet, sliding_window: SlidingWindowConfig) -> None:
        super().__init__()
        self.sliding_window = sliding_window
        self.epam = model.epam
        self.decoder = model.decoder
        self.classifier = model.classifier
        self.pool_sizes = model.gpm.pool_sizes
        self.branches = model.gpm.branches

        merge_conv = model.gpm.merge[0]
        assert isinstance(merge_conv, nn.Conv2d)
        feature_channels = model.backbone.stage5_channels
        width = merge_conv.out_channels
        channel_counts = [feature_channels] + [width] * len(self.pool_sizes)
        feature_weight, *prior_weights = merge_conv.weight.detach().split(channel_counts, dim=1)
        self.merge: nn.Module = nn.Conv2d(feature_channels, width, 3, padding=1, device="meta")
        self.merge.weight = nn.Parameter(feature_weight.clone())
        self.merge.bias = merge_conv.bias
        # For each pool size: (input channels, 3 * 3 * output channels)
        self.tap_weights = nn.ParameterList(
            weight.permute(1, 2, 3, 0).flatten(1).clone() for weight in prior_weights
        )

    def forward(self, stages: BackboneFeatures) -> Tensor:
        """Return (N, classes, rows, columns) logits: at stride 4 with a decoder, or else of size (H, W)."""
        stage5_features = stages.stage5
        y_axis, x_axis = [
            _get_axis_operators(
                self.sliding_window, length, self.pool_sizes, stage5_features.dtype, stage5_features.device
            )
            for length in stage5_features.shape[2:]
        ]
        features = stage5_features.permute(0, 2, 3, 1)  # (N, H, W, C)
        attention = None
        attended_features = features
        if self.epam is not None:
            attention = self._compute_attention(stages.stage4, y_axis, x_axis)
            attended_features = features * _blend_attention(attention, y_axis, x_axis)

        merged = self.merge(attended_features.permute(0, 3, 1, 2))
        if self.pool_sizes:
            pooled = _pool_windows(features, attention, y_axis, x_axis)
            merged = merged + self._compute_prior_terms(pooled, y_axis, x_axis)
        merged = merged.relu_()
        if self.decoder is not None:
            merged = self.decoder(merged, [stages.stage3, stages.stage2])
        return self.classifier(merged)

    def _compute_attention(
        self, stage4_features: Tensor, y_axis: AxisOperators, x_axis: AxisOperators
    ) -> Tensor:
        """Return the EPAM weights of every window, (N, Ky, h, Kx, C)."""
        assert self.epam is not None
        row_means = x_axis.mean_matrix @ stage4_features.permute(0, 2, 3, 1)  # (N, H, Kx, C)
        row_means = row_means[:, y_axis.window_indices].permute(0, 1, 3, 4, 2)  # (N, Ky, Kx, C, h)
        # EPAM starts by averaging each row, so a window of width 1 with the row means is equivalent.
        windows = row_means.flatten(0, 2)[..., None]  # (N * Ky * Kx, C, h, 1)
        attention = self.epam(windows)[..., 0].unflatten(0, row_means.shape[:3])  # (N, Ky, Kx, C, h)
        return attention.permute(0, 1, 4, 2, 3).contiguous()

    def _compute_prior_terms(self, pooled: Tensor, y_axis: AxisOperators, x_axis: AxisOperators) -> Tensor:
        """Map (N, Ky, P, Kx, P, C) bins to the priors' term of the merge convolution, (N, C, H, W)."""
        window_grid_shape = (len(pooled), y_axis.window_count, x_axis.window_count)
        upsampled_rows = []
        first_bin = 0
        for index, (size, branch) in enumerate(zip(self.pool_sizes, self.branches, strict=True)):
            bins = slice(first_bin, first_bin + size)
            first_bin += size
            windows = pooled[:, :, bins, :, bins].permute(0, 1, 3, 5, 2, 4)  # (N, Ky, Kx, C, size, size)
            windows = windows.flatten(0, 2).contiguous(memory_format=torch.channels_last)
            priors = branch(windows).permute(0, 2, 3, 1)  # (N * Ky * Kx, size, size, C)

            tap_outputs = priors @ self.tap_weights[index]
            tap_outputs = tap_outputs.view(*window_grid_shape, size, size, 3, 3, -1)
            tap_outputs = tap_outputs.permute(0, 5, 1, 3, 6, 2, 4, 7)  # (N, 3, Ky, size, 3, Kx, size, C)
            tap_outputs = tap_outputs.flatten(1, 3).flatten(2, 4)  # (N, 3 * Ky * size, 3 * Kx * size, C)
            upsampled_rows.append(x_axis.upsampling_matrices[index] @ tap_outputs)

        # One product upsamples along y and sums over the pool sizes.
        rows = torch.cat(upsampled_rows, dim=1)  # (N, 3 * Ky * P, W, C)
        terms = torch.cat(y_axis.upsampling_matrices, dim=1) @ rows.flatten(2)  # (N, H, W * C)
        return terms.unflatten(2, rows.shape[2:]).permute(0, 3, 1, 2)


def _blend_attention(attention: Tensor, y_axis: AxisOperators, x_axis: AxisOperators) -> Tensor:
    """Average (N, Ky, h, Kx, C) weights over overlapping windows. The result broadcasts to (N, H, W, C)."""
    blended = y_axis.blending_matrix @ attention.flatten(1, 2).flatten(2)  # (N, H, Kx * C)
    blended = blended.unflatten(2, (x_axis.window_count, -1))  # (N, H, Kx, C)
    if x_axis.window_count == 1:
        return blended
    return x_axis.window_weights @ blended


def _pool_windows(
    features: Tensor, attention: Tensor | None, y_axis: AxisOperators, x_axis: AxisOperators
) -> Tensor:
    """Apply each window's attention to (N, H, W, C) features and pool them to (N, Ky, P, Kx, P, C)."""
    # The attention is constant along a row of a window, so it can be applied after pooling along x.
    rows = x_axis.pooling_matrix @ features  # (N, H, Kx * P, C)
    rows = rows.unflatten(2, (x_axis.window_count, -1))[:, y_axis.window_indices]  # (N, Ky, h, Kx, P, C)
    if attention is not None:
        rows = rows * attention.unsqueeze(4)
    pooled = y_axis.window_pooling_matrix @ rows.flatten(3)  # (N, Ky, P, Kx * P * C)
    return pooled.unflatten(3, rows.shape[3:])
