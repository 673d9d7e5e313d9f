"""Extracts items from one image: the masks are refined at a working resolution, and alpha at full size."""

from collections.abc import Collection, Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from pipelines.exports.matting.alpha import compute_rgba
from pipelines.exports.matting.backdrop import fit_backdrop, segment_foreground
from pipelines.exports.matting.local_colors import snap_boundary
from pipelines.exports.matting.morphology import Components, dilate_mask, open_mask

WORKING_LONG_SIDE = 720
# The expected error of a coarse boundary, as a fraction of the long side: about one feature-map position.
BOUNDARY_ERROR_FRACTION = 1 / 70


class ImageMatting:
    """Holds the analysis of one image, which all of its cutouts share.

    Args:
        image: The RGB image at full resolution, composited over white if it has `source_alpha`.
        source_alpha: The image's own alpha channel, or None if it is opaque.
        masks: The coarse boolean mask of each item, at full resolution.
        has_all_items: Whether `masks` has every item of the image. If so, foreground outside the masks
            joins the nearest item. If not, only its thin parts, such as straps, do.
    """

    def __init__(
        self,
        image: Image.Image,
        source_alpha: Image.Image | None,
        masks: Sequence[np.ndarray],
        *,
        has_all_items: bool,
    ) -> None:
        self._image = image
        self._source_alpha = source_alpha
        self._masks = masks
        scale = min(1, WORKING_LONG_SIDE / max(image.size))
        size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        self._radius = max(2, round(max(size) * BOUNDARY_ERROR_FRACTION))
        resized = image.resize(size, Image.Resampling.BOX)
        self._pixels = np.asarray(resized).transpose(2, 0, 1).astype(np.float32, order="C")

        # The index of each pixel's mask plus one, or 0.
        self._labels = np.zeros(size[::-1], np.uint8)
        rows = ((np.arange(size[1]) + 0.5) * image.height / size[1]).astype(int)
        columns = ((np.arange(size[0]) + 0.5) * image.width / size[0]).astype(int)
        for index, mask in enumerate(masks):
            self._labels[mask[np.ix_(rows, columns)]] = index + 1

        self._foreground = self._segment_foreground(size)
        self._refined_labels = self._labels
        if self._foreground is not None:
            self._refined_labels = self._assign_foreground(self._foreground, has_all_items)

    def extract_rgba(self, mask_indices: Collection[int]) -> Image.Image:
        """Return the union of some items as an RGBA image of the same size as the source image."""
        selected_labels = [index + 1 for index in mask_indices]
        is_inside = np.isin(self._refined_labels, selected_labels)
        if is_inside.any():
            cutout = self._extract_refined(is_inside)
            if cutout.getbbox():
                return cutout
        # The items are too small for the working resolution, or they lie on the backdrop.
        coarse_mask = np.logical_or.reduce([self._masks[index] for index in mask_indices])
        cutout = Image.new("RGBA", self._image.size)
        cutout.paste(self._image, mask=Image.fromarray(coarse_mask))
        return cutout

    def _segment_foreground(self, size: tuple[int, int]) -> np.ndarray | None:
        """Return the silhouette, or None if neither transparency nor a plain backdrop defines it."""
        is_item = self._labels > 0
        if not is_item.any():
            return None
        if self._source_alpha is not None:
            is_visible = np.asarray(self._source_alpha.resize(size, Image.Resampling.BOX)) > 0
            # A few transparent pixels, such as rounded corners, do not define a silhouette.
            if is_visible.mean() < 0.95:
                return is_visible
        backdrop = fit_backdrop(self._pixels, is_item)
        return backdrop and segment_foreground(self._pixels, self._labels, backdrop, self._radius)

    def _assign_foreground(self, is_foreground: np.ndarray, has_all_items: bool) -> np.ndarray:
        """Return a label map in which foreground pixels have the label of the nearest item."""
        labels = self._labels * is_foreground
        is_seed = labels > 0
        if not has_all_items:
            is_seed |= open_mask(is_foreground & ~is_seed, self._radius)
        nearest = ndimage.distance_transform_edt(~is_seed, return_distances=False, return_indices=True)
        return labels[tuple(nearest)] * is_foreground

    def _extract_refined(self, is_inside: np.ndarray) -> Image.Image:
        (box,) = ndimage.find_objects(dilate_mask(is_inside, 3 * self._radius).view(np.uint8))
        pixels = self._pixels[:, *box]
        is_valid = np.ones(pixels.shape[1:], bool) if self._foreground is None else self._foreground[box]
        mask = snap_boundary(pixels, is_inside[box], is_valid, self._radius)
        components = Components(dilate_mask(mask, 1))
        mask = mask & components.to_mask(components.areas >= 0.02 * components.areas.max())

        y_scale, x_scale = np.divide(self._image.size[::-1], is_inside.shape)
        left, right = (round(x * x_scale) for x in (box[1].start, box[1].stop))
        top, bottom = (round(y * y_scale) for y in (box[0].start, box[0].stop))
        full_box = (left, top, right, bottom)
        if self._source_alpha is None:
            rgba = compute_rgba(self._image.crop(full_box), pixels, mask)
        else:
            # The source's alpha is the outer edge, so the mask's own edge is moved into transparency.
            mask |= dilate_mask(mask, 4) & ~is_valid
            rgba = compute_rgba(self._image.crop(full_box), pixels, mask)
            _apply_source_alpha(rgba, np.asarray(self._source_alpha.crop(full_box)))
        cutout = Image.new("RGBA", self._image.size)
        cutout.paste(Image.fromarray(rgba), (left, top))
        return cutout


def _apply_source_alpha(rgba: np.ndarray, source_alpha: np.ndarray) -> None:
    """Limit the alpha of `rgba` to `source_alpha`, and undo the compositing over white, in place."""
    is_partial = (source_alpha > 0) & (source_alpha < 255) & (rgba[..., 3] > 0)
    opacity = source_alpha[is_partial][:, None] / 255
    rgba[is_partial, :3] = (255 - (255 - rgba[is_partial, :3]) / opacity).clip(0, 255).round()
    rgba[..., 3] = np.minimum(rgba[..., 3], source_alpha)
    rgba[source_alpha == 0] = 0
