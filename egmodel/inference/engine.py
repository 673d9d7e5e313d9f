"""The sliding-window inference engine: batching, host-to-device transfer and out-of-memory retry."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import get_args

import numpy as np
import torch
from torch import Tensor, nn

from egmodel.checkpoint import Calibration, Checkpoint
from egmodel.config import Precision, Windows
from egmodel.devices import select_device, select_precision, supports_bf16, supports_int8
from egmodel.errors import EgparseError
from egmodel.inference.fused_head import FusedHead, fold_batch_norm
from egmodel.inference.quantization import Int8Conv, quantize_backbone
from egmodel.models.layers import normalize_images, resize_bilinear

logger = logging.getLogger(__name__)

GPU_BATCH_SIZE = 32
# Batching does not increase CPU throughput, and the activations of a single image stay in the CPU cache.
CPU_BATCH_SIZE = 1
_DTYPE_BY_PRECISION = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Takes the image indices, pixels and logits of a batch. Returns one result for each image.
type Postprocess[T] = Callable[[list[int], Tensor, Tensor], Iterable[T]]


class SlidingWindowEngine(nn.Module):
    """Computes logits for images that are already resized to the model's input size.

    Args:
        checkpoint: The model.
        windows: "exact" runs the whole model on each window and averages the logits. "shared" runs
            the backbone once per image, and only EPAM and GPM per window (see `FusedHead`).
        precision: The numeric format. "auto" selects the fastest one for the device.
        device: A name that `select_device` accepts.
        batch_size: The maximum number of images per forward pass. The default depends on the device.

    Raises:
        EgparseError: An argument is invalid, or is not supported by the machine or the checkpoint.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        windows: Windows = "shared",
        precision: Precision = "auto",
        device: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        _validate_choice("windows", windows, get_args(Windows))
        _validate_choice("precision", precision, get_args(Precision))
        self.sliding_window = checkpoint.config.sliding_window
        self.windows = windows
        self.device = select_device(device)
        self.batch_size = batch_size or (GPU_BATCH_SIZE if self.device.type == "cuda" else CPU_BATCH_SIZE)
        # `torch.cuda` or `torch.cpu`. The streams of `torch.cpu` are no-ops.
        self._device_module = torch.get_device_module(self.device)
        self._copy_stream = self._device_module.Stream(self.device)

        if precision == "auto":
            precision = select_precision(self.device, is_calibrated=bool(checkpoint.calibration))
        self.precision = precision
        if precision == "int8":  # The dtype of the layers that are not quantized.
            self.dtype = torch.bfloat16 if supports_bf16(self.device) else torch.float32
        else:
            self.dtype = _DTYPE_BY_PRECISION[precision]

        model = checkpoint.build_model()
        fold_batch_norm(model)
        self.backbone = model.backbone
        self.head = FusedHead(model, self.sliding_window)
        if precision == "int8":
            self._quantize(checkpoint.calibration)
        self.to(self.device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        logger.debug("Loaded model %s on %s: %s, %s windows", checkpoint.id, self.device, precision, windows)

    def predict[T](self, images: Sequence[np.ndarray], postprocess: Postprocess[T]) -> list[T]:
        """Run the model on batches of images of equal shape.

        If the GPU runs out of memory, `batch_size` is halved permanently and the call restarts.

        Args:
            images: uint8 RGB arrays, (H, W, 3). Their shapes may differ.
            postprocess: Called for each batch with its indices into `images`, its pixels
                (N, H, W, 3) and the result of `forward`, both on the device. It must copy its
                results to the host, so that the device has finished the batch when it returns.

        Returns:
            The results of `postprocess`, in the order of `images`.
        """
        while True:
            try:
                return self._predict_batches(images, postprocess)
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise
                self.batch_size //= 2
                logger.info("Out of GPU memory. Retrying with batch_size=%d", self.batch_size)

    def predict_logits(self, images: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Like `predict`, but return the float32 logits of each image, (rows, columns, classes)."""
        return self.predict(images, lambda _indices, _pixels, logits: logits.cpu().numpy())

    def forward(self, pixels: Tensor) -> Tensor:
        """Compute the logits of a batch.

        Args:
            pixels: uint8 RGB, (N, H, W, 3), on the device.

        Returns:
            float32 logits, (N, rows, columns, classes). The grid has the input size in "exact" mode
            and the size of the model's last feature map in "shared" mode.
        """
        images = normalize_images(pixels).to(self.dtype)
        logits = self._forward_exact(images) if self.windows == "exact" else self._forward_shared(images)
        return logits.permute(0, 2, 3, 1).float().contiguous()

    def _forward_shared(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def _forward_exact(self, images: Tensor) -> Tensor:
        batch_size, _, height, width = images.shape
        class_count = self.head.classifier.out_channels
        window_counts = images.new_zeros(height, width, dtype=torch.float32)
        # (N, classes, H, W) in channels-last memory format
        logit_sums = window_counts.new_zeros(batch_size, height, width, class_count).permute(0, 3, 1, 2)
        for rows, columns in self.sliding_window.get_windows(height, width):
            window = images[..., rows, columns]
            window_logits = self._forward_shared(window).float()
            logit_sums[..., rows, columns] += resize_bilinear(window_logits, window.shape[2:])
            window_counts[rows, columns] += 1
        return logit_sums / window_counts

    def _quantize(self, calibration: Calibration) -> None:
        if not supports_int8(self.device):
            raise EgparseError("Precision int8 requires device cpu on x86 with AVX2. Use precision auto.")
        if not calibration:
            raise EgparseError("Precision int8 requires a calibrated checkpoint. Use precision auto.")
        statistics_by_conv = {self.get_submodule(name): values for name, values in calibration.items()}
        quantize_backbone(
            self.backbone, statistics_by_conv, self.dtype, has_decoder=self.head.decoder is not None
        )
        self.head.merge = Int8Conv(self.head.merge, statistics_by_conv[self.head.merge], self.dtype)

    @torch.inference_mode()
    def _predict_batches[T](self, images: Sequence[np.ndarray], postprocess: Postprocess[T]) -> list[T]:
        batches = _group_into_batches(images, self.batch_size)
        device_batches = (self._copy_to_device([images[index] for index in batch]) for batch in batches)
        results: dict[int, T] = {}
        next_pixels = next(device_batches, None)
        for batch in batches:
            assert next_pixels is not None
            pixels = next_pixels
            self._device_module.current_stream(self.device).wait_stream(self._copy_stream)
            logits = self(pixels)
            next_pixels = next(device_batches, None)  # The copy overlaps with the forward pass.
            # `postprocess` synchronizes, so `pixels` is not freed while the device still reads it.
            results.update(zip(batch, postprocess(batch, pixels, logits), strict=True))
        return [results[index] for index in range(len(images))]

    def _copy_to_device(self, images: list[np.ndarray]) -> Tensor:
        """Stack images of equal shape and start an asynchronous copy to the device."""
        shape = (len(images), *images[0].shape)
        pixels = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self.device.type == "cuda")
        np.stack(images, out=pixels.numpy())
        with self._device_module.stream(self._copy_stream):
            return pixels.to(self.device, non_blocking=True)


def _group_into_batches(images: Sequence[np.ndarray], batch_size: int) -> list[list[int]]:
    """Return batches of indices into `images`. The images of a batch have the same shape."""
    indices_by_shape = defaultdict(list)
    for index, image in enumerate(images):
        indices_by_shape[image.shape].append(index)
    return [
        indices[start : start + batch_size]
        for indices in indices_by_shape.values()
        for start in range(0, len(indices), batch_size)
    ]


def _validate_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise EgparseError(f"Unknown {name} value {value!r}. Use one of {', '.join(choices)}.")
