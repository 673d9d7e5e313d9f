"""A weak label: what is known about an image that has no mask."""

from dataclasses import dataclass

from egmodel.data.samples import ClassSet


@dataclass(frozen=True, kw_only=True)
class Annotation:
    """An image and its items. With no items, the image contains no clothing.

    Attributes:
        id: The name of the image in its dataset.
        image: Upright RGB, in a format that Pillow reads.
        items: For each item in the image, the classes that it may have.
        boxes: Empty, or each item's (x_min, y_min, x_max, y_max), as fractions of the image.
        other_classes: The classes that may appear beside the items, body classes included.
    """

    id: str
    image: bytes
    items: tuple[ClassSet, ...]
    boxes: tuple[tuple[float, float, float, float], ...] = ()
    other_classes: ClassSet = ()

    @property
    def is_product_only(self) -> bool:
        return len(self.items) == 1 and not self.other_classes and not self.boxes
