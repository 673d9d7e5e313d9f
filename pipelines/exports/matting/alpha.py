"""Soft alpha and foreground colors along the boundary of a mask, at the image's full resolution."""

import numpy as np
from PIL import Image
from scipy import ndimage

from pipelines.exports.matting.morphology import dilate_mask, erode_mask

# Half the width of the band in which alpha is estimated, in pixels of the working resolution.
BAND_RADIUS = 2
# At this distance between the foreground and background colors, they and the mask have equal weight.
HALF_WEIGHT_CONTRAST = 25
# Alpha within this margin of 0 or 1 is compression noise.
ALPHA_MARGIN = 0.1
MAX_RELATIVE_RESIDUAL = 0.25


def compute_rgba(image: Image.Image, pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Solve `color = alpha * foreground + (1 - alpha) * background` near the boundary of `mask`.

    The foreground and background colors are extrapolated from the two sides of the boundary. Alpha is
    the projection of a pixel onto the line between them, and the background term is then removed from
    the pixel, so that no halo remains on a new background.

    Args:
        image: The RGB image at full resolution.
        pixels: The same image at the working resolution: float32, (3, height, width).
        mask: The refined mask at the working resolution.

    Returns:
        uint8 RGBA with straight alpha, (image.height, image.width, 4).
    """
    background = _extrapolate_colors(pixels, _get_depth_weights(~mask))
    # Within a thin strap, the pixels that differ most from the background are the least mixed with it.
    contrast = np.square(pixels - background).sum(axis=0) + HALF_WEIGHT_CONTRAST**2
    foreground = _extrapolate_colors(pixels, _get_depth_weights(mask) * contrast)
    soft_mask = ndimage.gaussian_filter(mask.astype(np.float32), 0.8)
    is_interior = erode_mask(mask, BAND_RADIUS)
    trimap = Image.fromarray(dilate_mask(mask, 1).astype(np.uint8) + is_interior)
    trimap_pixels = np.asarray(trimap.resize(image.size, Image.Resampling.NEAREST))

    rgba = np.array(image.convert("RGBA"))
    rgba[trimap_pixels == 0] = 0
    rows, columns = np.nonzero(trimap_pixels == 1)
    scales = np.divide(mask.shape, trimap_pixels.shape)[:, None]
    coordinates = (np.stack([rows, columns]) + 0.5) * scales - 0.5

    def sample_band(channels: np.ndarray) -> np.ndarray:
        return np.stack([ndimage.map_coordinates(p, coordinates, order=1, mode="nearest") for p in channels])

    colors = rgba[rows, columns, :3].T.astype(np.float32)  # (3, band pixels)
    foreground, background = sample_band(foreground), sample_band(background)
    direction = foreground - background
    squared_contrast = np.square(direction).sum(axis=0)
    color_alpha = ((colors - background) * direction).sum(axis=0) / np.maximum(squared_contrast, 1)
    mask_alpha = sample_band(soft_mask[None])[0]
    color_weight = squared_contrast**2 / (squared_contrast**2 + HALF_WEIGHT_CONTRAST**4)
    alpha = color_weight * color_alpha.clip(0, 1) + (1 - color_weight) * mask_alpha
    alpha = ((alpha - ALPHA_MARGIN) / (1 - 2 * ALPHA_MARGIN)).clip(0, 1)

    residual = colors - background - color_alpha.clip(0, 1) * direction
    # Outside the mask, a color far from the line is a third object, not a mixture.
    is_unexplained = np.square(residual).sum(axis=0) > MAX_RELATIVE_RESIDUAL**2 * squared_contrast
    alpha[is_unexplained & (mask_alpha < 0.5)] = 0
    excess = (color_alpha - 1).clip(0) * direction
    unmixed = foreground + alpha * (residual - excess) + excess
    band = np.vstack([unmixed.clip(0, 255) * (alpha > 0), 255 * alpha])
    rgba[rows, columns] = band.round().T
    return rgba


def _get_depth_weights(mask: np.ndarray) -> np.ndarray:
    """Return weights that grow steeply over the first pixels inside `mask`, and are 0 outside it."""
    return mask * ndimage.gaussian_filter(mask.astype(np.float32), 1.5, truncate=2.5) ** 16


def _extrapolate_colors(pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted local mean of `pixels`, (3, height, width)."""
    weighted = np.concatenate([pixels * weights, weights[None]])
    blurred = ndimage.gaussian_filter(weighted, (0, 1.5, 1.5), truncate=3)
    return blurred[:3] / np.maximum(blurred[3], 1e-30)
