"""The results of parsing an image."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from egmodel.data.rle import RunLengthMap

# The names of the vertical thirds of an image, from the top.
ZONES = ("upper", "middle", "lower")

ShotType = Literal["full_body", "upper_body", "lower_body", "product_only", "empty"]


@dataclass(frozen=True, kw_only=True)
class Item:
    """All pixels of one class in one image. The fields are columns of the `items` table (docs/tables.md)."""

    label: str
    label_id: int
    is_garment: bool
    confidence: float
    mask: dict[str, Any] = field(repr=False)
    area_px: int
    area_frac: float
    area_share: float
    x_min: int
    y_min: int
    x_max: int
    y_max: int
    y_top: float
    y_center: float
    y_bottom: float
    y_in_figure: float
    zone: str
    parts: int
    color_hex: str
    color_name: str
    label_group: str
    x_center: float
    alternative_label: str | None
    alternative_confidence: float | None
    secondary_color_name: str | None
    secondary_color_hex: str | None
    secondary_color_frac: float | None


@dataclass(frozen=True, kw_only=True)
class ImageChecks:
    """The composition of one image. The fields are columns of the `images` table (docs/tables.md).

    The subject is the union of the items and, on a uniform background, of all pixels that differ from
    the background. Its box is in pixels, with exclusive maxima, and is None if there is no subject.
    """

    subject_frac: float
    subject_x_min: int | None
    subject_y_min: int | None
    subject_x_max: int | None
    subject_y_max: int | None
    cropped_edges: str
    background_hex: str
    is_background_uniform: bool
    shot_type: ShotType
    person_count: int


@dataclass(frozen=True, kw_only=True)
class ParseResult:
    """The segmentation of one image.

    Attributes:
        height: The height of the image in pixels, after applying its EXIF orientation.
        width: The width of the image in pixels, after applying its EXIF orientation.
        items: One item for each predicted class except the background, ordered by `label_id`.
        checks: The subject, background and framing of the image.
        run_length_map: `label_map` in run-length encoded form.
    """

    height: int
    width: int
    items: list[Item]
    checks: ImageChecks
    run_length_map: RunLengthMap = field(repr=False, compare=False)

    @cached_property
    def label_map(self) -> np.ndarray:
        """The class id of each pixel: uint8, (height, width)."""
        return self.run_length_map.to_array()
