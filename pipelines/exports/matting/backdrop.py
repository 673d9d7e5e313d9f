"""Separates the foreground from a plain backdrop: one color or a smooth gradient, with soft shadows.

Color differences are in 8-bit levels, and lengths in pixels of the working resolution.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import ndimage

from pipelines.exports.matting.morphology import (
    Components,
    dilate_mask,
    erode_mask,
    get_border_mask,
    open_mask,
    select_connected,
)

FIT_GRID_SIZE = 80
FIT_DEGREE = 4
# The inlier threshold of each iteration of the fit.
FIT_TOLERANCES = (24, 12, 8, 6)
MAX_FIT_SAMPLE_RANGE = 14
MIN_BORDER_INLIER_FRACTION = 0.8
MIN_TOLERANCE = 4
MAX_NOISE_DIFFERENCE = 80
MAX_REFLECTION_DIFFERENCE = 50
MIN_OUTLINE_DIFFERENCE = 12
MAX_FADING_DIFFERENCE = 14
MAX_SHADOW_TINT = 14
MIN_PENUMBRA_CONTRAST = 20
MIN_SHADOW_BRIGHTNESS = 0.2
MIN_EDGE_SHARPNESS = 1.5
# In levels per pixel: how fast a shadow under an object brightens downwards.
MIN_SHADOW_SLOPE = 1.0


class Backdrop(NamedTuple):
    """The color of a plain backdrop at each pixel, (3, height, width), and the amplitude of its noise."""

    colors: np.ndarray
    tolerance: float


def fit_backdrop(pixels: np.ndarray, is_item: np.ndarray) -> Backdrop | None:
    """Fit a polynomial surface to the smooth pixels that are connected to the image border.

    Args:
        pixels: float32, (3, height, width).
        is_item: The union of the coarse masks, (height, width).

    Returns:
        The backdrop, or None if the surface does not explain the image border.
    """
    stride = max(1, max(is_item.shape) // FIT_GRID_SIZE)
    samples = pixels[:, ::stride, ::stride]
    is_free = ~dilate_mask(is_item[::stride, ::stride], 1)
    is_border = get_border_mask(is_free.shape) & is_free
    local_range = ndimage.morphological_gradient(samples, (1, 3, 3)).max(axis=0)
    is_candidate = select_connected(is_free & (local_range < MAX_FIT_SAMPLE_RANGE), is_border)
    if is_candidate.mean() < 0.03:
        return None

    y_basis, x_basis = (legvander(np.linspace(-1, 1, length), FIT_DEGREE) for length in is_item.shape)
    basis = np.einsum("yi,xj->yxij", y_basis[::stride], x_basis[::stride]).reshape(*is_free.shape, -1)
    median_color = np.median(samples[:, is_candidate], axis=1)[:, None, None]
    offsets = samples - median_color
    residuals = np.abs(offsets).max(axis=0)
    is_inlier = is_candidate & (residuals < MIN_TOLERANCE)
    colors = np.broadcast_to(median_color, pixels.shape)
    if is_inlier.sum() < 0.9 * is_candidate.sum():
        is_inlier = is_candidate
        for tolerance in FIT_TOLERANCES:
            design = basis[is_inlier]
            # The ridge term keeps the surface near the median color behind the subject.
            gram = design.T @ design + 0.05 * np.eye(design.shape[1])
            coefficients = np.linalg.solve(gram, design.T @ offsets[:, is_inlier].T)  # (terms, 3)
            residuals = np.abs(offsets - (basis @ coefficients).transpose(2, 0, 1)).max(axis=0)
            is_inlier = is_candidate & (residuals < tolerance)
        surface = y_basis @ coefficients.T.reshape(3, FIT_DEGREE + 1, -1) @ x_basis.T
        colors = (median_color + surface).clip(0, 255).astype(np.float32)

    if (residuals[is_border] < FIT_TOLERANCES[-2]).mean() < MIN_BORDER_INLIER_FRACTION:
        return None
    return Backdrop(colors, MIN_TOLERANCE + 3 * float(residuals[is_inlier].mean()))


def segment_foreground(
    pixels: np.ndarray, labels: np.ndarray, backdrop: Backdrop, radius: int
) -> np.ndarray | None:
    """Return the pixels that are neither backdrop nor shadow, and that are connected to an item.

    Args:
        pixels: float32, (3, height, width).
        labels: The coarse label map, with 0 outside all items.
        backdrop: The result of `fit_backdrop`.
        radius: The expected error of a coarse boundary.

    Returns:
        A boolean (height, width) array, or None if the backdrop is only a frame around a photograph.
    """
    is_item = labels > 0
    difference = np.abs(pixels - backdrop.colors).max(axis=0)
    # JPEG ringing surrounds a strong edge, so a faint difference there counts only over a wide area.
    tolerance = backdrop.tolerance + MIN_TOLERANCE * ~dilate_mask(is_item, radius // 2)
    ringing = np.maximum(
        0.15 * ndimage.maximum_filter(difference, 7), 0.08 * ndimage.maximum_filter(difference, 17)
    )
    differs = (difference > np.maximum(tolerance, ringing)) | open_mask(difference > tolerance, 3)
    differs |= open_mask(difference > 2 * tolerance, 1) & erode_mask(is_item, radius)
    is_shadow = _find_shadows(pixels, backdrop, differs, is_item, radius)
    is_foreground = differs & ~is_shadow
    is_shadow_remnant = dilate_mask(is_shadow, 2 * radius) & (difference < MAX_NOISE_DIFFERENCE)
    is_foreground &= open_mask(is_foreground, 3) | is_item | ~is_shadow_remnant
    is_foreground &= ~_find_floor_reflections(difference, is_item, radius)
    is_foreground |= _find_pale_fabric(is_foreground, difference, labels, radius)

    fragments = Components(is_foreground)
    is_noise = (fragments.areas < radius**2) & (fragments.compute_means(difference) < MAX_NOISE_DIFFERENCE)
    is_foreground &= ~fragments.to_mask(is_noise)
    components = Components(dilate_mask(is_foreground, 1))
    has_item = components.compute_means(is_item) > 0.02
    is_foreground &= components.to_mask(has_item & (components.areas > radius**2))
    if not is_foreground.any():
        return None
    is_foreground |= _find_holes(is_foreground, is_shadow, difference, labels, backdrop.tolerance, radius)

    (box,) = ndimage.find_objects(is_foreground.view(np.uint8))
    is_frame = is_foreground[box].mean() > 0.97 and is_item[box].mean() < 0.6 and is_foreground.mean() > 0.4
    return None if is_frame else is_foreground


def _find_shadows(
    pixels: np.ndarray, backdrop: Backdrop, differs: np.ndarray, is_item: np.ndarray, radius: int
) -> np.ndarray:
    """Return the darkened backdrop: it has the backdrop's hue, and no sharp edge separates the two."""
    luminance = pixels.mean(axis=0)
    brightness = luminance / np.maximum(backdrop.colors.mean(axis=0), 1)
    tint = np.abs(pixels - brightness * backdrop.colors).max(axis=0)
    # On a ramp, the gradient is the same at both scales. At a step, the fine one is larger.
    fine_gradient = ndimage.gaussian_gradient_magnitude(luminance, 0.7)
    coarse_gradient = ndimage.gaussian_gradient_magnitude(luminance, 2)
    is_edge = fine_gradient - 1.2 * coarse_gradient > MIN_EDGE_SHARPNESS

    has_backdrop_hue = tint < MAX_SHADOW_TINT + 12 * (1 - brightness)
    # Near an item, a pale uniform area is part of it, such as a sole. Only a gradient is a shadow.
    slope = ndimage.gaussian_filter(luminance, 1, order=(1, 0))
    is_side_ramp = (slope > -MIN_SHADOW_SLOPE) & (fine_gradient > MIN_SHADOW_SLOPE) & ~is_item
    is_candidate = (slope > MIN_SHADOW_SLOPE) | is_side_ramp | ~dilate_mask(is_item, 2 * radius)
    is_candidate &= differs & has_backdrop_hue & (brightness > MIN_SHADOW_BRIGHTNESS)
    components = Components(open_mask(is_candidate & ~is_edge, 1))
    touches_backdrop = components.compute_means(dilate_mask(~differs & ~is_item, 1)) > 0.01
    is_outside_items = components.compute_means(erode_mask(is_item, radius // 2)) < 0.6
    is_shadow = components.to_mask(touches_backdrop & is_outside_items) & ~erode_mask(is_item, 2 * radius)

    # A contact shadow is too steep for the edge test. It darkens monotonically up to the object, which is
    # the local minimum, whereas a white sole is brighter than the shadow beneath it.
    is_penumbra = differs & has_backdrop_hue
    is_penumbra &= luminance > ndimage.minimum_filter(luminance, 7) + MIN_PENUMBRA_CONTRAST
    for _ in range(radius):
        neighbor_luminance = ndimage.maximum_filter(luminance * is_shadow, 3)
        is_shadow |= is_penumbra & (luminance < neighbor_luminance - MIN_SHADOW_SLOPE)
    return is_shadow


def _find_floor_reflections(difference: np.ndarray, is_item: np.ndarray, radius: int) -> np.ndarray:
    """Return the faint pixels under and beside the base of a dark subject: reflections and shadow tips."""
    if np.percentile(difference[is_item], 60) < MAX_NOISE_DIFFERENCE:
        return np.zeros_like(is_item)
    has_item_below = np.logical_or.accumulate(is_item[::-1], axis=0)[::-1]
    is_floor = ~dilate_mask(has_item_below, radius // 2) & (difference < MAX_REFLECTION_DIFFERENCE)
    is_floor[: int(np.median(is_item.nonzero()[0]))] = False
    return is_floor


def _find_pale_fabric(
    is_foreground: np.ndarray, difference: np.ndarray, labels: np.ndarray, radius: int
) -> np.ndarray:
    """Return the parts of items that have the backdrop's color, where only the coarse mask can decide.

    These are the highlights into which pale fabric fades without an edge, and whole items that are
    invisible against the backdrop.
    """
    is_item = labels > 0
    is_fading = is_foreground & is_item & (ndimage.maximum_filter(difference, 5) < MAX_FADING_DIFFERENCE)
    is_near_fading = ndimage.uniform_filter(is_fading.astype(np.float32), 4 * radius + 1) > 0.06
    is_closed = erode_mask(dilate_mask(is_foreground, radius), radius) | erode_mask(is_item, 2 * radius)
    blanks = Components(erode_mask(is_item, radius) & ~is_foreground)
    contact = blanks.compute_means(dilate_mask(is_foreground, 1))
    is_highlight = blanks.to_mask(blanks.compute_means(dilate_mask(is_fading, 1)) > 0.6 * contact)
    is_fabric = is_highlight | (is_near_fading & is_item & is_closed)
    is_smooth = ndimage.gaussian_filter(is_fabric.astype(np.float32), 2) > 0.5

    visible_areas = np.bincount(labels.ravel(), is_foreground.ravel())
    is_invisible = (visible_areas < 0.2 * np.bincount(labels.ravel()))[labels] & is_item
    # A small invisible item is more probably a false positive on the backdrop.
    return is_smooth | (is_invisible & (is_invisible.sum() > 0.15 * is_item.sum()))


def _find_holes(
    is_foreground: np.ndarray,
    is_shadow: np.ndarray,
    difference: np.ndarray,
    labels: np.ndarray,
    tolerance: float,
    radius: int,
) -> np.ndarray:
    """Return the enclosed regions that are prints or highlights, as opposed to gaps that show the backdrop.

    A gap has exactly the backdrop's color. It is also outside the coarse masks, between two items, or
    sharply outlined close to the silhouette.
    """
    is_exterior = select_connected(~is_foreground, get_border_mask(labels.shape) & (labels == 0))
    is_enclosed = ~is_foreground & ~is_exterior
    components = Components(is_enclosed)
    flat_fractions = components.compute_means((difference < tolerance) | is_shadow)
    is_flat = flat_fractions > np.where(components.areas > 4 * radius**2, 0.5, 0.65)
    is_unlabeled = components.compute_means(labels == 0) > 0.3
    is_rim = is_enclosed & ~erode_mask(is_enclosed, 1)

    def compute_rim_fractions(mask: np.ndarray) -> np.ndarray:
        return components.compute_means(is_rim & mask) / np.maximum(components.compute_means(is_rim), 1e-9)

    is_between_items = compute_rim_fractions(ndimage.morphological_gradient(labels, radius + 1) > 0) > 0.3
    is_near_exterior = compute_rim_fractions(dilate_mask(is_exterior, 5 * radius)) > 0.15
    is_outlined = compute_rim_fractions(ndimage.maximum_filter(difference, 7) > MIN_OUTLINE_DIFFERENCE) > 0.7

    is_large = components.areas > radius**2  # The white squares of a check pattern are smaller.
    is_gap = is_flat & (is_unlabeled | (is_outlined & (is_between_items | (is_near_exterior & is_large))))
    return components.to_mask(~is_gap | (components.areas < 8))
