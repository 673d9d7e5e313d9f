"""A slow, accurate model that makes masks for the images that have only weak labels.

Its backbone is DINOv2 (Oquab et al., "DINOv2: Learning Robust Visual Features without Supervision").
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from egmodel.devices import supports_bf16
from egmodel.errors import EgparseError
from egmodel.models.decoder import EdgeDecoder
from egmodel.models.layers import build_conv_block, normalize_images
from egmodel.training.recipes import TEACHER_LONG_SIDE

HEAD_WIDTH = 256
STEM_WIDTHS = (32, 64)
DECODER_WIDTHS = (128, 64)


class TeacherOutput(NamedTuple):
    logits: Tensor  # (classes, height / 2, width / 2)
    features: Tensor  # (channels, rows, columns), of the backbone's last layer


class Teacher(nn.Module):
    """DINOv2 decides the classes, and a small convolutional stem supplies the edges.

    Args:
        weights: The name of a DINOv2 model on the Hugging Face hub, or its directory.
        class_count: The number of output classes.
    """

    def __init__(self, weights: str, class_count: int) -> None:
        super().__init__()
        try:
            from transformers import Dinov2Model
        except ImportError:
            raise EgparseError("Pseudo-labeling needs transformers: install egparse[teacher].") from None
        try:
            # On a CPU, eager attention takes less than half the time of the fused kernel.
            attention = "sdpa" if torch.cuda.is_available() else "eager"
            self.backbone: Any = Dinov2Model.from_pretrained(
                weights, use_safetensors=True, attn_implementation=attention
            )
        except OSError as error:
            raise EgparseError(f"Cannot load teacher_weights={weights!r}: {error}") from None
        self.backbone.embeddings.requires_grad_(False)
        layers = self.backbone.encoder.layer
        layers[: len(layers) // 3].requires_grad_(False)

        self.projection = build_conv_block(3 * self.backbone.config.hidden_size, 4 * HEAD_WIDTH, 1)
        self.fusion = build_conv_block(HEAD_WIDTH, HEAD_WIDTH, 3)
        self.stem = nn.ModuleList(
            nn.Sequential(nn.PixelUnshuffle(2), build_conv_block(4 * channels, width, 3))
            for channels, width in zip((3, *STEM_WIDTHS), STEM_WIDTHS, strict=False)
        )
        self.decoder = EdgeDecoder(HEAD_WIDTH, STEM_WIDTHS[::-1], DECODER_WIDTHS)
        self.classifier = nn.Conv2d(DECODER_WIDTHS[-1], class_count, 1)

    def compute_logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batched fields of `TeacherOutput` for normalized (n, 3, height, width) `images`."""
        grid_size = [side // self.backbone.config.patch_size for side in images.shape[2:]]
        hidden_states = self.backbone(images, output_hidden_states=True).hidden_states
        depth = len(hidden_states) - 1
        tokens = [
            self.backbone.layernorm(hidden_states[depth * quarter // 4][:, 1:]) for quarter in (2, 3, 4)
        ]
        patch_features = torch.cat(tokens, dim=2).unflatten(1, grid_size).permute(0, 3, 1, 2)

        # A patch's features tell what lies in each of its quadrants.
        features = F.pixel_shuffle(self.projection(patch_features), 2)
        features = self.fusion(features.contiguous(memory_format=torch.channels_last))
        stride2_features = self.stem[0](images)
        stride4_features = self.stem[1](stride2_features)
        logits = self.classifier(self.decoder(features, [stride4_features, stride2_features]))
        return logits, patch_features.chunk(3, dim=1)[-1]

    def get_input_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the (width, height) at which an image is predicted, in multiples of two patches."""
        multiple = 2 * self.backbone.config.patch_size
        scale = TEACHER_LONG_SIDE / max(width, height) / multiple
        return max(2, round(width * scale)) * multiple, max(2, round(height * scale)) * multiple

    def resize_image(self, image: Image.Image) -> np.ndarray:
        """Return the uint8 (height, width, 3) input of `predict`."""
        input_size = self.get_input_size(*image.size)
        return np.asarray(image.convert("RGB").resize(input_size, Image.Resampling.BICUBIC))

    @torch.inference_mode()
    def predict(self, images: Sequence[np.ndarray]) -> list[TeacherOutput]:
        """Average the outputs for each image and its mirror image. All `images` have one shape."""
        device = self.backbone.device
        batch = normalize_images(torch.from_numpy(np.stack(images)).to(device))
        with torch.autocast(device.type, torch.bfloat16, enabled=supports_bf16(device)):
            outputs = self.eval().compute_logits_and_features(torch.cat([batch, batch.flip(3)]))
        halves = [output.float().chunk(2) for output in outputs]
        logits, features = ((original + mirrored.flip(3)) / 2 for original, mirrored in halves)
        return [TeacherOutput(*fields) for fields in zip(logits, features, strict=True)]
