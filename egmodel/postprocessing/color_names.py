"""A small classifier that names the color of a set of pixels with a shop's color names.

It embeds each pixel, averages the embeddings and classifies the average. It therefore sees the
distribution of an item's pixels, in which shadows and highlights are evidence and not other colors.
`benchmarks/fit_colors.py` fits its parameters.
"""

from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

COLOR_NAMES = (
    "beige", "black", "blue", "brown", "gray", "green", "orange", "pink", "purple", "red", "white",
    "yellow",
)  # fmt: skip
COLOR_CLASSIFIER_PATH = Path(__file__).parents[1] / "weights" / "color_names.safetensors"

# From linear sRGB to CIE XYZ, with each row divided by the D65 white point.
_XYZ_FROM_RGB = ((0.43395, 0.37621, 0.18984), (0.21267, 0.71516, 0.07217), (0.01776, 0.10948, 0.87276))
_LAB_FROM_COMPRESSED_XYZ = ((0, 116, 0), (500, -500, 0), (0, 200, -200))


def convert_to_lab(rgb: Tensor) -> Tensor:
    """Convert floating-point sRGB from 0 to 255, (..., 3), to CIELAB."""
    rgb = rgb / 255
    linear_rgb = torch.where(rgb > 0.04045, (((rgb + 0.055) / 1.055).log() * 2.4).exp(), rgb / 12.92)
    xyz = linear_rgb @ rgb.new_tensor(_XYZ_FROM_RGB).T
    compressed_xyz = torch.where(xyz > 0.008856, (xyz.log() / 3).exp(), 7.787 * xyz + 16 / 116)
    return compressed_xyz @ rgb.new_tensor(_LAB_FROM_COMPRESSED_XYZ).T - rgb.new_tensor((16, 0, 0))


class ColorClassifier(nn.Module):
    """Maps a set of CIELAB pixels to logits over `COLOR_NAMES`."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, len(COLOR_NAMES))
        )

    def embed_pixels(self, lab: Tensor) -> Tensor:
        """Return the embedding of each pixel, (..., width). `head` classifies a mean of embeddings."""
        lightness = lab[..., :1]
        opponents = lab[..., 1:]
        chroma = opponents.norm(dim=-1, keepdim=True)
        # The hue direction saturates at a low chroma, because a faint tint decides between navy and black.
        hue_direction = opponents / (chroma + 6)
        features = [(lightness - 50) / 20, opponents / 25, (chroma + 2).log() - 2.3, 2.5 * hue_direction]
        return self.encoder(torch.cat(features, dim=-1))

    def forward(self, lab: Tensor) -> Tensor:
        """Return the logits, (sets, colors), of (sets, pixels, 3) CIELAB values."""
        return self.head(self.embed_pixels(lab).mean(dim=1))


@cache
def load_color_classifier(device: torch.device) -> ColorClassifier:
    """Return the fitted classifier. It uses float64, so rounding that varies with the batch is negligible."""
    with torch.device("meta"):  # Skips the random initialization, which would advance the global generator.
        classifier = ColorClassifier()
    with torch.device("cpu"):
        classifier.load_state_dict(load_file(COLOR_CLASSIFIER_PATH), assign=True)
    return classifier.to(device, torch.float64).requires_grad_(False)
