"""Synthetic items for `fit_colors`. They cover the colors and the lighting that one shop lacks."""

import torch
from torch import Tensor

from egmodel.postprocessing.color_names import COLOR_NAMES

# Model-labelled sRGB values of each name.
SWATCHES_BY_NAME = {
    "beige": "f5f5dc d2b48c e8d8b8 c8b496 decbb0 c3b091 efe0c4 b8a688 f5deb3",
    "black": "000000 0c0c0c 181818 222222 1c1b20 26252a 201c1a 14161e 1e2029 282a32",
    "blue": "0000ff 000080 1c2850 1a2340 4169e1 1e90ff 4682b4 6080a8 87ceeb add8e6 b4ccec 00bfff 2c4870 "
    "20b4d2 2838b4 3c5478",
    "brown": "8b4513 a0522d 654321 4a2c1c 6f4e37 3e2a20 96643c 7b5c48 a87038 805020",
    "gray": "808080 696969 a9a9a9 505050 959595 b8b8b8 484a4e 787c84 8c8884 606060",
    "green": "00ff00 008000 006400 228b22 2e8b57 556b2f 6b8e23 90ee90 32cd32 9acd32 1e4632 00a878 a8d8b0 "
    "585c38 7c9870 808000",
    "orange": "ffa500 ff8c00 ff7f24 f06820 e87830 ff6600 f89848 d86818",
    "pink": "ffc0cb ffb6c1 ff69b4 ff1493 f4a0b8 e8407c db7093 f8d0dc e0288c e8a0a8 ff00c0",
    "purple": "800080 4b0082 8a2be2 9370db 663399 9932cc c8a8e0 502860 ba55d3 b0a0d8 703878 3c2050",
    "red": "ff0000 dc143c b22222 8b0000 800000 c81e28 e03830 701424 a01830 f02838",
    "white": "ffffff f8f8f8 f0f0f0 e8e8ec f0f4fa faf8f2 e6e6e6",
    "yellow": "ffff00 ffd700 f0e040 fff070 f8d030 e0c020 faf0a0 e8b820",
}
_SWATCHES = [
    (list(bytes.fromhex(hex_color)), COLOR_NAMES.index(name))
    for name, hex_colors in SWATCHES_BY_NAME.items()
    for hex_color in hex_colors.split()
]
SWATCH_COLORS = torch.tensor([color for color, _ in _SWATCHES]).float()
SWATCH_TARGETS = torch.tensor([target for _, target in _SWATCHES])


def generate_items(item_count: int, sample_count: int) -> tuple[Tensor, Tensor]:
    """Return sRGB samples (items, samples, 3) and name indices, with equal frequency for each name.

    An item is a swatch. At random, it gets shadows, highlights, noise and a minority of another color.
    """

    def draw_strengths(maximum: float, probability: float) -> Tensor:
        return maximum * torch.rand(item_count, 1, 1) * (torch.rand(item_count, 1, 1) < probability)

    def draw_per_sample() -> Tensor:
        return torch.rand(item_count, sample_count, 1)

    weights = 1 / SWATCH_TARGETS.bincount()[SWATCH_TARGETS]
    indices, other_indices = weights.multinomial(2 * item_count, replacement=True).chunk(2)
    is_other = draw_per_sample() < draw_strengths(0.42, 0.4)
    samples = torch.where(is_other, SWATCH_COLORS[other_indices, None], SWATCH_COLORS[indices, None])
    samples = samples * (1 + 0.03 * torch.randn(item_count, 1, 1)) + 2.5 * torch.randn(item_count, 1, 3)
    samples *= 1 - draw_strengths(0.6, 0.7) * draw_per_sample() ** 3
    samples += (255 - samples) * draw_strengths(0.3, 0.4) * draw_per_sample() ** 6
    samples += draw_strengths(3, 0.7) * torch.randn_like(samples)
    return samples.clamp(0, 255), SWATCH_TARGETS[indices]
