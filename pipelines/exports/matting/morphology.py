"""Binary morphology and connected components, in time that does not depend on the radius."""

import numpy as np
from scipy import ndimage


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate a boolean (height, width) array with a square of side `2 * radius + 1`."""
    return ndimage.maximum_filter(mask, 2 * radius + 1)


def erode_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Erode with the square of `dilate_mask`. The image border does not erode."""
    return ndimage.minimum_filter(mask, 2 * radius + 1)


def open_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Remove the parts of `mask` that are thinner than `2 * radius + 1` pixels."""
    return dilate_mask(erode_mask(mask, radius), radius)


def get_border_mask(shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the outermost pixels of an image."""
    is_border = np.ones(shape, bool)
    is_border[1:-1, 1:-1] = False
    return is_border


class Components:
    """The 4-connected components of a mask. Statistics have one value per component, after one for index 0.

    Attributes:
        indices: The component of each pixel, or 0 outside the mask.
        areas: The pixel count of each component.
    """

    def __init__(self, mask: np.ndarray) -> None:
        self._mask = mask
        self.indices, self._count = ndimage.label(mask)
        self._pixel_indices = self.indices[mask]
        self.areas = np.bincount(self._pixel_indices, minlength=self._count + 1)

    def compute_means(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of the (height, width) array `values` over each component."""
        sums = np.bincount(self._pixel_indices, values[self._mask], self._count + 1)
        return sums / np.maximum(self.areas, 1)

    def to_mask(self, is_selected: np.ndarray) -> np.ndarray:
        """Return the pixels of the components for which `is_selected` is true."""
        return is_selected[self.indices] & self._mask


def select_connected(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the components of `mask` that overlap `seeds`."""
    components = Components(mask)
    return components.to_mask(components.compute_means(seeds) > 0)
