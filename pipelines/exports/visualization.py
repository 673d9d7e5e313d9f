"""Converts rows of the `items` table to arrays and images."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageChops, ImageFilter
from pycocotools import mask as coco_mask

from egmodel.errors import EgparseError
from pipelines.datasets.palette import PALETTE
from pipelines.storage import resolve_path

if TYPE_CHECKING:
    from egmodel.data.image_io import DecodedImage

Row = Mapping[str, Any]

# Opacity of the class color in an overlay, from 0 to 255.
FILL_ALPHA = 110
OUTLINE_ALPHA = 255


def decode_mask(mask: Row) -> np.ndarray:
    """Decode a COCO run-length encoding.

    Args:
        mask: A value of the `mask` column, with the keys `size` and `counts`.

    Returns:
        A boolean array of shape (height, width).
    """
    encoding = {"size": [int(length) for length in mask["size"]], "counts": mask["counts"]}
    # pycocotools triggers a DeprecationWarning in NumPy 2.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return coco_mask.decode(encoding).view(bool)


def label_map(items: Any, shape: tuple[int, int] | None = None) -> np.ndarray:
    """Combine the masks of one image into an array of class ids.

    Args:
        items: The image's rows of the `items` table: a DataFrame, or a sequence of mappings or `Item`s.
        shape: The image's (height, width). Required if `items` is empty.

    Returns:
        A uint8 array of shape (height, width), with 0 for the background.

    Raises:
        EgparseError: `items` has rows of several images, or is empty while `shape` is None.
    """
    rows = convert_to_rows(items)
    if len({row.get("image_id") for row in rows}) > 1:
        raise EgparseError("`items` has rows of several images. Select one image_id first.")
    if shape is None and not rows:
        raise EgparseError("`items` is empty, so the image size is unknown. Pass shape=(height, width).")

    # Decoded masks are column-major, and indexing is faster when the memory layouts match.
    labels = np.zeros(shape or tuple(rows[0]["mask"]["size"]), np.uint8, order="F")
    for row in rows:
        labels[decode_mask(row["mask"])] = row["label_id"]
    return np.ascontiguousarray(labels)


def overlay(photo: Any, items: Any, long_side: int = 800) -> Image.Image:
    """Draw the masks of one image over it, filled and outlined in their class colors.

    Args:
        photo: The image's row of the `images` table, a path or URL, encoded bytes or a PIL image.
        items: The image's items, as for `label_map`.
        long_side: The maximum width and height of the result, in pixels.

    Returns:
        An RGB image.

    Raises:
        EgparseError: The image cannot be read, or is not the one that was parsed.
    """
    rows = convert_to_rows(items)
    decoded_image = load_image(photo, rows, long_side)
    thumbnail = decoded_image.image.copy()
    thumbnail.thumbnail((long_side, long_side))

    width, height = decoded_image.size
    label_image = Image.fromarray(label_map(rows, (height, width)))
    label_image = label_image.resize(thumbnail.size, Image.Resampling.NEAREST)
    labels = np.asarray(label_image)

    # The morphological gradient (dilation minus erosion) is non-zero at class boundaries.
    dilated = label_image.filter(ImageFilter.MaxFilter(3))
    eroded = label_image.filter(ImageFilter.MinFilter(3))
    is_boundary = np.asarray(ImageChops.difference(dilated, eroded)) > 0

    alpha = np.where(is_boundary, OUTLINE_ALPHA, FILL_ALPHA).astype(np.uint8)
    alpha[labels == 0] = 0
    class_colors = Image.fromarray(PALETTE[labels])
    return Image.composite(class_colors, thumbnail, Image.fromarray(alpha))


def read_source_image(image_row: Row) -> bytes:
    """Read the version of an image file that was parsed.

    Args:
        image_row: A row of the `images` table.

    Returns:
        The encoded image.

    Raises:
        StorageError: The file cannot be read.
        EgparseError: The file's version differs from `source_version`.
    """
    uri = image_row["uri"]
    data, version = resolve_path(uri).read_with_version()
    if version is not None and version != image_row["source_version"]:
        raise EgparseError(f"{uri} has changed since it was parsed. Run `egparse parse` again.")
    return data


def load_image(source: Any, items: list[Row], long_side: int | None = None) -> "DecodedImage":
    """Decode an image, and verify that its size matches the masks of its items.

    Args:
        source: A row of the `images` table, a path or URL, encoded bytes or a PIL image.
        items: The image's rows of the `items` table.
        long_side: Allows decoding at a reduced size whose long side is at least this.

    Returns:
        The image, with its EXIF orientation applied.

    Raises:
        EgparseError: The image cannot be read, has changed or differs in size from a mask.
    """
    # Imported lazily: callers of `decode_mask` and `label_map` do not need the image codecs.
    from egmodel.data.image_io import decode_image

    if hasattr(source, "keys"):
        source = read_source_image(source)
    elif not isinstance(source, bytes | Image.Image):
        source = resolve_path(source).read()
    decoded_image = decode_image(source, long_side)

    width, height = decoded_image.size
    for item in items:
        mask_height, mask_width = item["mask"]["size"]
        if (mask_height, mask_width) != (height, width):
            raise EgparseError(
                f"The image is {width}x{height} pixels, but its mask is {mask_width}x{mask_height}. "
                "Pass the image that was parsed."
            )
    return decoded_image


def convert_to_rows(items: Any) -> list[Row]:
    """Convert a DataFrame, or a sequence of mappings or `Item`s, to a list of mappings."""
    if hasattr(items, "to_dict"):
        return items.to_dict("records")
    return [item if isinstance(item, Mapping) else vars(item) for item in items]
