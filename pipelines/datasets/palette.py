"""The class colors of palette PNG masks and of overlays.

Exported masks are decoded by color when they are read back, so these values must not change.
"""

import colorsys

import numpy as np

# One color for each CFPD class. Classes that are adjacent in images, or often confused, get distant colors.
_CFPD_COLORS_HEX = (
    "000000 e82c3c 9a5b13 ffe600 00c8c8 ff8a1e 2450e6 c81ed2 f5d2b4 5a2d82 b4f03c 3c96ff "
    "ff5ab4 14a03c 8cffc8 0a1e78 d2b400 ffb496 00786e a0dcff 8c1446 00ff50 aa8cff"
)
_GOLDEN_RATIO_CONJUGATE = 0.618034
_IGNORE_COLOR = (255, 255, 255)


def _build_palette() -> np.ndarray:
    """Return the CFPD colors, then hues spaced by the golden ratio, then white for IGNORE_INDEX."""
    cfpd_colors = np.frombuffer(bytes.fromhex(_CFPD_COLORS_HEX), np.uint8).reshape(-1, 3)
    generated_colors = []
    for index in range(255 - len(cfpd_colors)):
        hue = index * _GOLDEN_RATIO_CONJUGATE % 1
        brightness = 160 + index % 4 * 30
        generated_colors.append(colorsys.hsv_to_rgb(hue, 0.8, brightness))
    return np.vstack([cfpd_colors, generated_colors, _IGNORE_COLOR]).astype(np.uint8)


PALETTE = _build_palette()  # uint8 (256, 3): the RGB color of each class index


def pack_colors(colors: np.ndarray) -> np.ndarray:
    """Convert (..., 3) RGB values to integers of the form 0xRRGGBB."""
    return colors @ np.array([1 << 16, 1 << 8, 1], np.int32)
