"""Moves a coarse boundary to the nearby color edge, where the background is not a plain backdrop."""

import numpy as np
from PIL import Image
from scipy import ndimage

from pipelines.exports.matting.morphology import Components, dilate_mask, erode_mask, select_connected

PALETTE_SIZE = 32
ITERATION_COUNT = 2
# The weight of the distance from the coarse boundary, in log-odds for a full `radius`.
PRIOR_WEIGHT = 2.0


def snap_boundary(pixels: np.ndarray, is_inside: np.ndarray, is_valid: np.ndarray, radius: int) -> np.ndarray:
    """Reclassify the pixels near a boundary with local color histograms of its two sides.

    A histogram, unlike a mean color, also separates patterned fabric from its surroundings. Where both
    sides have the same colors, the boundary stays.

    Args:
        pixels: float32, (3, height, width).
        is_inside: The coarse mask, a subset of `is_valid`.
        is_valid: The pixels to classify. The others belong to neither side.
        radius: The expected error of the coarse boundary, in pixels.

    Returns:
        The refined mask, a subset of `is_valid`.
    """
    is_outside = is_valid & ~is_inside
    is_uncertain = dilate_mask(is_inside, 2 * radius) & dilate_mask(is_outside, 2 * radius) & is_valid
    if not is_uncertain.any():
        return is_inside
    image = Image.fromarray(pixels.transpose(1, 2, 0).astype(np.uint8))
    color_indices = np.asarray(image.quantize(PALETTE_SIZE, Image.Quantize.FASTOCTREE))
    rows, columns = np.ogrid[: is_inside.shape[0], : is_inside.shape[1]]
    grid_shape = (-(-is_inside.shape[0] // radius), -(-is_inside.shape[1] // radius), PALETTE_SIZE)
    bins = ((rows // radius) * grid_shape[1] + columns // radius) * PALETTE_SIZE + color_indices

    def compute_log_likelihood(is_sample: np.ndarray) -> np.ndarray:
        # Boundary pixels get a small nonzero weight, because they are the only samples of a thin item.
        weights = 0.1 * is_sample + erode_mask(is_sample, radius // 2)
        counts = np.bincount(bins.ravel(), weights.ravel(), np.prod(grid_shape)).reshape(grid_shape)
        counts = ndimage.gaussian_filter(counts.astype(np.float32), (2.5, 2.5, 0), truncate=3)
        return np.log(counts / (counts.sum(axis=2, keepdims=True) + 1e-6) + 0.005).ravel()

    def blur_valid_pixels(values: np.ndarray, sigma: float) -> np.ndarray:
        return ndimage.gaussian_filter(values.astype(np.float32) * is_valid, sigma, truncate=2.5)

    prior = blur_valid_pixels(2.0 * is_inside - 1, radius) / np.maximum(
        blur_valid_pixels(is_valid, radius), 1e-6
    )
    prior_log_odds = PRIOR_WEIGHT * np.arctanh(0.98 * prior.clip(-1, 1))
    is_refined = is_inside
    for _ in range(ITERATION_COUNT):
        log_odds = compute_log_likelihood(is_refined) - compute_log_likelihood(is_valid & ~is_refined)
        # tanh bounds the log-odds, so that the blur does not shift an edge towards its less certain side.
        smoothed_posterior = blur_valid_pixels(np.tanh(log_odds[bins] + prior_log_odds), 1.2)
        is_refined = np.where(is_uncertain, smoothed_posterior > 0, is_inside)

    # Discard the components and the holes that the reclassification created.
    components = Components(is_refined)
    is_refined = components.to_mask((components.compute_means(is_inside) > 0.3) & (components.areas > 8))
    is_refined = is_valid & ~select_connected(is_valid & ~is_refined, is_outside & ~is_refined)
    return is_refined if is_refined.sum() > 0.3 * is_inside.sum() else is_inside
