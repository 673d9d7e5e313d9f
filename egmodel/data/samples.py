"""A labelled image, stored compressed so that a whole dataset fits in memory."""

import io
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from egmodel.classes import IGNORE_INDEX
from egmodel.data.image_io import encode_image

ClassSet = tuple[int, ...]


class AreaConstraint(NamedTuple):
    """A lower bound on the area of an item whose class is one of `classes`.

    Over the pixels where all of `classes` are allowed, their area is at least `min_fraction` of the area of
    `reference_classes`. An empty `reference_classes` stands for every class.
    """

    classes: ClassSet
    min_fraction: float
    reference_classes: ClassSet = ()


@dataclass(frozen=True, kw_only=True)
class Sample:
    """An encoded image and its full or partial label.

    Attributes:
        id: The name of the sample in its dataset.
        image: Upright RGB, in a format that Pillow reads.
        mask: A PNG of the image's size. A value is a key of `class_sets`, a class index or `IGNORE_INDEX`.
        class_areas: The pixel count of each class index in `mask`.
        class_sets: For the other values of `mask`, the classes that such a pixel may have. The set of the
            background alone marks an object that is no clothing, so that its backdrop can be replaced.
        area_constraints: The items that are known to be present, where `mask` does not outline them.
        teacher_features: The result of `FeatureEncoder.encode`, or empty.
        is_model_labelled: Whether a model made `mask`.
    """

    id: str
    image: bytes
    mask: bytes
    class_areas: dict[int, int]
    class_sets: dict[int, ClassSet] = field(default_factory=dict)
    area_constraints: tuple[AreaConstraint, ...] = ()
    teacher_features: bytes = b""
    is_model_labelled: bool = False

    @classmethod
    def from_arrays(cls, id: str, image: bytes | Image.Image, mask: np.ndarray, **fields: Any) -> "Sample":
        """Encode a uint8 (height, width) `mask`, and `image` unless it is encoded already."""
        pixel_counts = np.bincount(mask.ravel())[:IGNORE_INDEX]
        set_keys: Collection[int] = fields.get("class_sets", ())
        class_indices = [index for index in np.flatnonzero(pixel_counts).tolist() if index not in set_keys]
        return cls(
            id=id,
            image=image if isinstance(image, bytes) else encode_image(image, "JPEG", quality=95),
            mask=encode_image(Image.fromarray(mask), "PNG"),
            class_areas={index: int(pixel_counts[index]) for index in class_indices},
            **fields,
        )

    def open_image(self) -> Image.Image:
        return Image.open(io.BytesIO(self.image))

    def open_mask(self) -> Image.Image:
        return Image.open(io.BytesIO(self.mask))

    def build_allowed_table(self, class_count: int) -> np.ndarray:
        """Return bool (256, class_count): the classes that each value of `mask` allows."""
        table = np.eye(256, class_count, dtype=bool)
        table[IGNORE_INDEX] = True
        for value, class_set in self.class_sets.items():
            table[value] = np.isin(np.arange(class_count), class_set)
        return table

    def build_constraint_arrays(self, class_count: int, row_count: int) -> list[np.ndarray]:
        """Return the fields of `area_constraints` as float32 arrays, padded with zeros to `row_count` rows.

        Returns:
            The indicators of `classes` and of `reference_classes`, each (row_count, class_count), and the
            (row_count,) minimum fractions.
        """
        members, references = np.zeros((2, row_count, class_count), np.float32)
        min_fractions = np.zeros(row_count, np.float32)
        for row, constraint in enumerate(self.area_constraints):
            members[row, list(constraint.classes)] = 1
            references[row, list(constraint.reference_classes or range(class_count))] = 1
            min_fractions[row] = constraint.min_fraction
        return [members, references, min_fractions]
