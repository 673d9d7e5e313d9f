"""Cutouts: RGBA crops of items with an alpha matte, on a transparent or colored canvas."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageColor

from egmodel.errors import EgparseError
from pipelines.exports.matting.matte import ImageMatting
from pipelines.exports.visualization import Row, convert_to_rows, decode_mask, load_image

# `area_share` sums to 1 over the items of an image, so a sum of at least this means that none is missing.
MIN_COMPLETE_AREA_FRACTION = 0.999


@dataclass(frozen=True)
class Canvas:
    """The padding, aspect ratio and background color around a cutout.

    Args:
        padding: The margin on each side, as a fraction of the cutout's longer side, from 0 to 1.
        square: Whether to extend the shorter side, keeping the cutout centered.
        background: A CSS color, or None for a transparent canvas.
    """

    padding: float = 0
    square: bool = False
    background: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.padding <= 1:
            raise EgparseError(f"padding must be a fraction from 0 to 1, such as 0.05, got {self.padding}.")
        if self.background is not None:
            try:
                ImageColor.getrgb(self.background)
            except ValueError:
                raise EgparseError(
                    f'background must be a color such as white or "#f5f5f5", got {self.background!r}.'
                ) from None

    def composite_image(self, rgba: Image.Image) -> Image.Image:
        """Center an RGBA image on the canvas. The result is RGB if the background is opaque."""
        margin = round(self.padding * max(rgba.size))
        width, height = (max(rgba.size),) * 2 if self.square else rgba.size
        canvas = Image.new("RGBA", (width + 2 * margin, height + 2 * margin), self.background or 0)
        is_opaque = canvas.getchannel("A").getextrema() == (255, 255)
        canvas.alpha_composite(rgba, ((canvas.width - rgba.width) // 2, (canvas.height - rgba.height) // 2))
        return canvas.convert("RGB") if is_opaque else canvas


class CutoutExtractor:
    """Extracts cutouts from one image, which it decodes only once.

    Args:
        source: The image, in any form that `load_image` accepts.
        items: Some or all of its rows of the `items` table.
    """

    def __init__(self, source: Any, items: list[Row]) -> None:
        decoded_image = load_image(source, items)
        self._labels = [item.get("label") for item in items]
        self._matting = ImageMatting(
            decoded_image.image,
            decoded_image.alpha,
            [decode_mask(item["mask"]) for item in items],
            has_all_items=sum(item.get("area_share", 0) for item in items) >= MIN_COMPLETE_AREA_FRACTION,
        )

    def extract_uncropped(self, labels: Collection[str | None]) -> Image.Image:
        """Return the items whose label is in `labels` as an RGBA image of the source's size."""
        mask_indices = [index for index, label in enumerate(self._labels) if label in labels]
        if not mask_indices:
            raise EgparseError(f"The image has no item with the labels {list(labels)}, only {self._labels}.")
        return self._matting.extract_rgba(mask_indices)

    def extract_cropped(self, labels: Collection[str | None]) -> Image.Image:
        """Return the items whose label is in `labels` as an RGBA image, cropped to its visible pixels."""
        rgba = self.extract_uncropped(labels)
        return rgba.crop(rgba.getbbox())


def cutout(
    photo: Any,
    item: Any,
    *,
    image_items: Any = None,
    padding: float = 0,
    square: bool = False,
    background: str | None = None,
) -> Image.Image:
    """Extract one item, or the union of several, and refine the mask's edges by alpha matting.

    Args:
        photo: The image's row of the `images` table, a path or URL, encoded bytes or a PIL image.
        item: One row of the `items` table, or several as a DataFrame or a list.
        image_items: All `items` rows of the image. They improve the edges between `item` and other items.
        padding: The margin on each side, as a fraction of the cutout's longer side.
        square: Whether to center the cutout on a square canvas.
        background: A CSS color, such as "white" or "#f5f5f5". Defaults to transparent.

    Returns:
        An RGBA image with soft alpha, or an RGB image if `background` is opaque.

    Raises:
        EgparseError: The image cannot be read or is not the one that was parsed, the rows are not those
            of one image, or an option is invalid.
    """
    canvas = Canvas(padding, square, background)
    is_collection = isinstance(item, list | tuple) or hasattr(item, "columns")
    rows = convert_to_rows(item if is_collection else [dict(item) if hasattr(item, "keys") else item])
    all_rows = rows if image_items is None else convert_to_rows(image_items)
    image_count = len({row.get("image_id") for row in [*rows, *all_rows]})
    if not rows or image_count > 1:
        raise EgparseError(f"cutout needs the rows of one image, got {len(rows)} of {image_count} images.")
    return canvas.composite_image(
        CutoutExtractor(photo, all_rows).extract_cropped([row.get("label") for row in rows])
    )
