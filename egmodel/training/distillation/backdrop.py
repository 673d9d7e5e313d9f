"""What a plain studio backdrop tells about the pixels of a training image."""

import numpy as np
from scipy import ndimage

# Differences from the backdrop's color, as the largest over the three 8-bit channels.
MAX_BACKDROP_DIFFERENCE = 3
MIN_EDGE_DIFFERENCE = 40
MIN_FOREGROUND_DIFFERENCE = 80  # soft shadows stay under it

MIN_PLAIN_BORDER_FRACTION = 0.6


def find_plain_backdrop(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Find the pixels that are certainly backdrop, and those that are certainly not.

    An area of the backdrop's color counts if it touches the border, or if a sharp edge encloses it, as in
    the handle of a bag. The highlights of a white garment have no such edge.

    Args:
        pixels: uint8 (height, width, 3).

    Returns:
        The two bool (height, width) masks, or None if the border of the image has no single color.
    """
    is_border = np.ones(pixels.shape[:2], bool)
    is_border[1:-1, 1:-1] = False
    backdrop_color = np.median(pixels[is_border], axis=0).astype(np.int16)
    difference = np.abs(pixels - backdrop_color).max(axis=2)
    has_backdrop_color = difference <= MAX_BACKDROP_DIFFERENCE
    if has_backdrop_color[is_border].mean() < MIN_PLAIN_BORDER_FRACTION:
        return None

    # The erosion cuts the thin connections between the backdrop and the highlights.
    kernel_size = 2 * max(1, max(difference.shape) // 200) + 1
    components, component_count = ndimage.label(ndimage.minimum_filter(has_backdrop_color, kernel_size))
    components = ndimage.maximum_filter(components, kernel_size)
    surroundings = ndimage.maximum_filter(components, 2 * kernel_size + 1)
    is_ring = (surroundings > 0) & (ndimage.maximum_filter(components, kernel_size) == 0)
    ring_areas = np.bincount(surroundings[is_ring], minlength=component_count + 1)
    is_edge = difference[is_ring] > MIN_EDGE_DIFFERENCE
    edge_areas = np.bincount(surroundings[is_ring], is_edge, component_count + 1)
    is_backdrop_component = edge_areas > 0.7 * ring_areas
    is_backdrop_component[components[is_border]] = True
    is_backdrop_component[0] = False
    return is_backdrop_component[components], difference >= MIN_FOREGROUND_DIFFERENCE
