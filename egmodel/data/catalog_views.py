"""Derives catalog-style images from labelled street images: studio, half-body and garment-only views."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageFilter

from egmodel.classes import BACKGROUND_INDEX, get_garment_ids
from egmodel.data.samples import Sample

Box = tuple[float, float, float, float]  # (left, top, right, bottom) in pixels
ViewName = Literal["studio", "upper", "lower", "garment"]


@dataclass(frozen=True, kw_only=True)
class CatalogView:
    """The part of a labelled image that a view shows.

    Attributes:
        crop_box: The visible region. It may extend beyond the image.
        class_index: The only foreground class that is visible, or None for all classes.
    """

    crop_box: Box
    class_index: int | None = None


def get_bounding_box(selected: np.ndarray) -> Box:
    """Return the bounding box of the true pixels of `selected`, or the whole image if there are none."""
    height, width = selected.shape
    return Image.fromarray(selected).getbbox() or (0, 0, width, height)


def get_foreground_box(mask: np.ndarray) -> Box:
    """Return the bounding box of all non-background pixels of a mask of class ids."""
    return get_bounding_box(mask != BACKGROUND_INDEX)


def get_centered_box(center_x: float, center_y: float, height: float, aspect_ratio: float) -> Box:
    """Return the box with the given center and height. `aspect_ratio` is width divided by height."""
    half_width = height * aspect_ratio / 2
    half_height = height / 2
    return center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height


def get_garment_view(mask: np.ndarray, class_index: int, margin: float) -> CatalogView:
    """Return a 3:4 view that is centered on one garment and shows no other class.

    Args:
        mask: Class ids, (height, width).
        class_index: The class of the garment.
        margin: The size of the view relative to the smallest 3:4 box that contains the garment.
    """
    left, top, right, bottom = get_bounding_box(mask == class_index)
    height = max(bottom - top, (right - left) * 4 / 3) * margin
    crop_box = get_centered_box((left + right) / 2, (top + bottom) / 2, height, aspect_ratio=3 / 4)
    return CatalogView(crop_box=crop_box, class_index=class_index)


def find_largest_garment(class_areas: dict[int, int], classes: tuple[str, ...]) -> int | None:
    """Return the garment class id with the largest area in `class_areas`, or None if there is none."""
    candidate_ids = [class_id for class_id in get_garment_ids(classes) if class_id in class_areas]
    return max(candidate_ids, key=lambda class_id: class_areas[class_id], default=None)


def replace_background(
    image: Image.Image, mask: np.ndarray, class_index: int | None, background: Image.Image
) -> tuple[Image.Image, np.ndarray]:
    """Composite the foreground of an image over another background, with slightly blurred edges.

    Args:
        image: An RGB image.
        mask: Its class ids, (height, width).
        class_index: If not None, every other class is treated as background.
        background: An RGB image with the size of `image`.

    Returns:
        The composited image and its mask.
    """
    if class_index is not None:
        mask = np.where(mask == class_index, mask, BACKGROUND_INDEX).astype(np.uint8)
    alpha = Image.fromarray((mask != BACKGROUND_INDEX) * np.uint8(255))
    alpha = alpha.filter(ImageFilter.BoxBlur(0.5))
    return Image.composite(image, background, alpha), mask


def render_catalog_view(sample: Sample, name: ViewName, classes: tuple[str, ...]) -> Sample:
    """Render a deterministic view on a white background, for evaluation.

    Args:
        sample: The source image and mask.
        name: "studio" shows the whole foreground, "upper" and "lower" one half of it, and "garment"
            only the largest garment.
        classes: The class names of the mask.

    Returns:
        A sample with the id `{sample.id}/{name}`.
    """
    mask = np.asarray(sample.open_mask())
    height, width = mask.shape
    _, top, _, bottom = get_foreground_box(mask)
    center_y = (top + bottom) // 2
    garment_id = find_largest_garment(sample.class_areas, classes)
    if name == "upper":
        view = CatalogView(crop_box=(0, 0, width, center_y))
    elif name == "lower":
        view = CatalogView(crop_box=(0, center_y, width, height))
    elif name == "garment" and garment_id is not None:
        view = get_garment_view(mask, garment_id, margin=1.2)
    else:
        view = CatalogView(crop_box=(0, 0, width, height))

    image = sample.open_image().convert("RGB").crop(view.crop_box)
    mask = np.asarray(sample.open_mask().crop(view.crop_box))
    image, mask = replace_background(image, mask, view.class_index, Image.new("RGB", image.size, "white"))
    return Sample.from_arrays(f"{sample.id}/{name}", image, mask)
