"""Baseline models in plain PyTorch. Each `parse` method converts JPEG bytes to label maps."""

import io
from itertools import batched

import numpy as np
import torch
from PIL import Image

from egmodel.classes import CFPD_CLASSES
from egmodel.config import SlidingWindowConfig
from egmodel.models.layers import normalize_images, resize_bilinear

SEGFORMER_INPUT_SIZE = (512, 512)
SEGFORMER_GPU_BATCH_SIZE = 16


def decode_rgb(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data)).convert("RGB")


def _compute_label_map(logits: torch.Tensor, image: Image.Image) -> np.ndarray:
    """Upsample logits (classes, height, width) to the size of `image`, and return their argmax."""
    upsampled_logits = resize_bilinear(logits[None].float(), (image.height, image.width))[0]
    return upsampled_logits.max(dim=0).indices.byte().cpu().numpy()


class NaiveSlidingWindow:
    """The paper's inference method: run the whole network on each window, and average the logits.

    All windows of an image form one batch.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        sliding_window: SlidingWindowConfig,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
    ) -> None:
        self.model = model.to(device, dtype, memory_format=torch.channels_last)
        self.sliding_window = sliding_window
        self.dtype = dtype
        self.device = device

    def parse(self, images: list[bytes]) -> list[np.ndarray]:
        return [self.predict_label_map(decode_rgb(data)) for data in images]

    @torch.inference_mode()
    def predict_label_map(self, image: Image.Image) -> np.ndarray:
        """Return the class index of each pixel of `image`, as uint8 (height, width)."""
        height, width = self.sliding_window.get_input_size(image.height, image.width)
        pixels = torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.BILINEAR)))
        model_input = normalize_images(pixels[None].to(self.device)).to(self.dtype)

        windows = self.sliding_window.get_windows(height, width)
        crops = torch.cat([model_input[..., rows, columns] for rows, columns in windows])
        window_logits = self.model(crops).float()  # (windows, classes, window height, window width)

        logit_sum = window_logits.new_zeros(window_logits.shape[1], height, width)
        window_counts = window_logits.new_zeros(height, width)
        for logits, (rows, columns) in zip(window_logits, windows, strict=True):
            logit_sum[:, rows, columns] += logits
            window_counts[rows, columns] += 1
        return _compute_label_map(logit_sum / window_counts, image)


class SegFormer:
    """SegFormer-B2 at 512x512. Its weights are random, so it is a throughput baseline only."""

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        from transformers import SegformerConfig, SegformerForSemanticSegmentation

        config = SegformerConfig(
            depths=[3, 4, 6, 3],
            hidden_sizes=[64, 128, 320, 512],
            decoder_hidden_size=768,
            num_labels=len(CFPD_CLASSES),
        )
        self.model = SegformerForSemanticSegmentation(config).eval().to(device, dtype)
        self.dtype = dtype
        self.device = device
        self.batch_size = 1 if device == "cpu" else SEGFORMER_GPU_BATCH_SIZE

    @torch.inference_mode()
    def parse(self, images: list[bytes]) -> list[np.ndarray]:
        label_maps = []
        for batch in batched(map(decode_rgb, images), self.batch_size):
            pixels = np.stack(
                [image.resize(SEGFORMER_INPUT_SIZE, Image.Resampling.BILINEAR) for image in batch]
            )
            model_input = normalize_images(torch.from_numpy(pixels).to(self.device)).to(self.dtype)
            logits = self.model(model_input).logits
            label_maps.extend(map(_compute_label_map, logits, batch))
        return label_maps
