"""Post-training int8 quantization for x86 CPUs, using torch's oneDNN operators.

A real value is `scale * integer`, with a zero point of 0. Activations are non-negative after ReLU
and are quantized to uint8 with one calibrated scale per convolution. Weights are quantized to int8
with one scale per output channel.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from egmodel.checkpoint import Calibration, Checkpoint
from egmodel.devices import select_device
from egmodel.inference.fused_head import FusedHead, fold_batch_norm
from egmodel.models.backbone import DilatedResNet
from egmodel.models.layers import normalize_images

# The earlier layers are 6 % of the arithmetic, and quantizing them doubles the error on plain backgrounds.
QUANTIZED_MODULE_PREFIXES = ("backbone.layer2", "backbone.layer3", "backbone.layer4", "head.merge")
# Weights use 7 bits. With 8, the 16-bit intermediate sums saturate on x86 CPUs without VNNI.
MAX_QUANTIZED_WEIGHT = 63
MAX_QUANTIZED_ACTIVATION = 255
# Activations are clipped at this fraction of the calibrated maximum, in exchange for a finer scale.
ACTIVATION_RANGE_FRACTION = 0.7
# With more input channels than this, rounding errors average out without sum-preserving rounding.
MAX_CHANNELS_FOR_SUM_ROUNDING = 128
# oneDNN packs the weights for this input size. Without a size hint, it repacks them on every call.
TYPICAL_FEATURE_MAP_SIZE = (48, 32)
_ZERO_POINT = 0

# One entry of a `Calibration`: the maximum ("peak") and the channel means ("means") of an input.
InputStatistics = dict[str, Any]


def compute_calibration(
    checkpoint: Checkpoint, images: Sequence[np.ndarray], device: str = "auto"
) -> Calibration:
    """Run the float32 model and record the input statistics of each convolution that is quantized.

    Args:
        checkpoint: The model.
        images: Representative uint8 RGB arrays, (H, W, 3), at the model's input size.
        device: A name that `select_device` accepts.

    Returns:
        The statistics of each convolution, by its module name in `SlidingWindowEngine`.
    """
    torch_device = select_device(device)
    model = checkpoint.build_model()
    fold_batch_norm(model)
    head = FusedHead(model, checkpoint.config.sliding_window)
    modules = nn.ModuleDict({"backbone": model.backbone, "head": head})
    modules.to(torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    maxima = defaultdict(list)
    channel_means = defaultdict(list)

    def record_input(name: str, _module: nn.Module, inputs: tuple[Tensor]) -> None:
        (features,) = inputs
        maxima[name].append(features.max().item())
        channel_means[name].append(features.mean(dim=(0, 2, 3)).tolist())

    for name, module in modules.named_modules():
        if isinstance(module, nn.Conv2d) and name.startswith(QUANTIZED_MODULE_PREFIXES):
            module.register_forward_pre_hook(partial(record_input, name))
    with torch.inference_mode():
        for image in images:
            pixels = torch.from_numpy(np.stack([image])).to(torch_device)
            head(model.backbone(normalize_images(pixels)))
    return {
        name: {
            "peak": max(*maxima[name], 1e-3),  # The lower bound keeps the scale positive.
            "means": np.mean(channel_means[name], axis=0).round(4).tolist(),
        }
        for name in maxima
    }


class Int8Conv(nn.Module):
    """An int8 convolution. Its input is floating-point, or uint8 with the scale `input_scale`.

    Args:
        conv: An ungrouped `nn.Conv2d` with a bias.
        statistics: The calibration entry of `conv`.
        dtype: The dtype of floating-point outputs.
    """

    def __init__(self, conv: Any, statistics: InputStatistics, dtype: torch.dtype) -> None:
        super().__init__()
        self.input_scale = statistics["peak"] * ACTIVATION_RANGE_FRACTION / MAX_QUANTIZED_ACTIVATION
        self.dtype = dtype

        weight = conv.weight.detach().contiguous()  # (out channels, in channels, height, width)
        max_magnitudes = weight.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-8)
        weight_scales = max_magnitudes / MAX_QUANTIZED_WEIGHT
        if conv.in_channels <= MAX_CHANNELS_FOR_SUM_ROUNDING:
            quantized_weight = round_preserving_sums(weight / weight_scales)
        else:
            quantized_weight = torch.round(weight / weight_scales)

        # Bias correction: add the expected output error, which is the weight error times the mean input.
        weight_error = (weight - quantized_weight * weight_scales).sum(dim=(2, 3))
        self._bias = conv.bias.detach() + weight_error @ torch.tensor(statistics["means"])

        self._conv_arguments = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self._weight_scales = weight_scales.flatten()
        self._weight_zero_points = torch.zeros(conv.out_channels, dtype=torch.long)
        self._packed_weight = torch.ops.onednn.qconv_prepack(
            quantized_weight.to(torch.int8),
            self._weight_scales,
            self.input_scale,
            _ZERO_POINT,
            *self._conv_arguments,
            [1, conv.in_channels, *TYPICAL_FEATURE_MAP_SIZE],
        )

    def quantize_input(self, features: Tensor) -> Tensor:
        """Convert non-negative features to uint8 with `input_scale`. uint8 features are returned as is."""
        if features.dtype == torch.uint8:
            return features
        scaled = features * (1 / self.input_scale)
        return scaled.round_().clamp_(max=MAX_QUANTIZED_ACTIVATION).byte()

    def forward(self, features: Tensor, output_scale: float | None = None, relu: bool = False) -> Tensor:
        """Compute the convolution.

        Args:
            features: (N, C, H, W).
            output_scale: The scale of a uint8 output, or None for an output in `dtype`.
            relu: Whether to apply a fused ReLU.
        """
        return torch.ops.onednn.qconv2d_pointwise(
            *self._get_input_arguments(features),
            *self._get_output_arguments(output_scale),
            "relu" if relu else "none",
            [],  # activation parameters
            "",  # activation algorithm
        )

    def forward_with_residual(
        self,
        features: Tensor,
        residual: Tensor,
        residual_scale: float | None = None,
        output_scale: float | None = None,
    ) -> Tensor:
        """Compute `relu(conv(features) + residual)` in one operator, overwriting `residual`.

        Args:
            features: (N, C, H, W).
            residual: uint8 if both scales are given, floating-point if neither is.
            residual_scale: The scale of a uint8 `residual`.
            output_scale: The scale of a uint8 output.
        """
        return torch.ops.onednn.qconv2d_pointwise.binary(
            *self._get_input_arguments(features),
            residual,
            *self._get_output_arguments(output_scale),
            residual_scale or 1.0,
            _ZERO_POINT,
            "sum",
            None,  # multiplier of the residual
            "relu",
            [],  # activation parameters
            "",  # activation algorithm
        )

    def _get_input_arguments(self, features: Tensor) -> tuple[Any, ...]:
        activation_arguments = (self.quantize_input(features), self.input_scale, _ZERO_POINT)
        return *activation_arguments, self._packed_weight, self._weight_scales, self._weight_zero_points

    def _get_output_arguments(self, output_scale: float | None) -> tuple[Any, ...]:
        output_dtype = None if output_scale else self.dtype  # None selects uint8.
        return self._bias, *self._conv_arguments, output_scale or 1.0, _ZERO_POINT, output_dtype


class Int8Block(nn.Module):
    """A ResNet basic or bottleneck block that passes uint8 activations between its convolutions.

    Args:
        block: A torchvision block to which `fold_batch_norm` has been applied.
        statistics_by_conv: The calibration entry of each convolution.
        dtype: The dtype of floating-point outputs.

    Attributes:
        output_scale: If set, a block with an identity shortcut returns uint8 with this scale.
            Otherwise the block returns `dtype`.
    """

    def __init__(
        self, block: Any, statistics_by_conv: dict[nn.Module, InputStatistics], dtype: torch.dtype
    ) -> None:
        super().__init__()
        convs = [module for module in block.children() if isinstance(module, nn.Conv2d)]
        self.convs: Any = nn.ModuleList(Int8Conv(conv, statistics_by_conv[conv], dtype) for conv in convs)
        self.shortcut: Int8Conv | None = None
        if block.downsample:
            shortcut_conv = block.downsample[0]
            self.shortcut = Int8Conv(shortcut_conv, statistics_by_conv[shortcut_conv], dtype)
        self.output_scale: float | None = None

    def forward(self, features: Tensor) -> Tensor:
        first_conv = self.convs[0]
        last_conv = self.convs[-1]
        quantized_input = first_conv.quantize_input(features)
        hidden = quantized_input
        for conv, next_conv in pairwise(self.convs):
            hidden = conv(hidden, next_conv.input_scale, relu=True)

        if self.shortcut is not None:  # It has the same input, and therefore the scale, of `first_conv`.
            return last_conv.forward_with_residual(hidden, self.shortcut(quantized_input))
        if self.output_scale:
            return last_conv.forward_with_residual(
                hidden, quantized_input, first_conv.input_scale, self.output_scale
            )
        dequantized_input = quantized_input.to(first_conv.dtype).mul_(first_conv.input_scale)
        return last_conv.forward_with_residual(hidden, dequantized_input)


def quantize_backbone(
    backbone: DilatedResNet,
    statistics_by_conv: dict[nn.Module, InputStatistics],
    dtype: torch.dtype,
    *,
    has_decoder: bool,
) -> None:
    """Replace the calibrated blocks of a backbone with `Int8Block`s, in place.

    Args:
        backbone: A backbone to which `fold_batch_norm` has been applied.
        statistics_by_conv: The calibration entry of each convolution. Blocks without one are unchanged.
        dtype: The dtype of floating-point outputs.
        has_decoder: Whether a decoder reads the early stages.
    """
    quantized_blocks = []
    for stage in (backbone.layer1, backbone.layer2, backbone.layer3, backbone.layer4):
        for index, block in enumerate(stage):
            if block.conv1 in statistics_by_conv:
                stage[index] = Int8Block(block, statistics_by_conv, dtype)
                quantized_blocks.append(stage[index])
    # EPAM reads the output of layer3 as floating-point, and the decoder reads that of layer2.
    floating_point_blocks = [backbone.layer3[-1], *[backbone.layer2[-1]] * has_decoder]
    for block, next_block in pairwise(quantized_blocks):
        if block not in floating_point_blocks:
            block.output_scale = next_block.convs[0].input_scale


def round_preserving_sums(weight: Tensor) -> Tensor:
    """Round to integers so that the sum of each 2D kernel changes by at most 0.5.

    Adjacent activations are similar, so the output error is approximately the activation times the
    sum of the kernel's rounding errors. This is the largest remainder method: round to nearest, and
    if the kernel's sum is then off by k, round the k weights with the largest errors the other way.

    Args:
        weight: Weights divided by their scale, (out channels, in channels, height, width).

    Returns:
        Integer values with the shape and dtype of `weight`.
    """
    kernels = weight.flatten(2)
    rounded = kernels.round()
    errors = kernels - rounded
    rounding_residual = errors.sum(dim=2, keepdim=True).round()
    direction = rounding_residual.sign()
    error_ranks = (errors * direction).argsort(dim=2, descending=True).argsort(dim=2)
    is_adjusted = error_ranks < rounding_residual.abs()
    return (rounded + direction * is_adjusted).view_as(weight)
