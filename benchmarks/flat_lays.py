"""The splits and the labels of Alexey Grigorev's clothing dataset."""

from pathlib import Path
from typing import Literal, NamedTuple

from pipelines.storage.filenames import is_image_filename

# The test split is the last images of each category, in filename order.
TEST_IMAGES_PER_CATEGORY = 10
# Every other category has the name of its label.
LABELS_BY_CATEGORY = {
    "hoodie": ("sweater",),
    "longsleeve": ("sweater", "blouse", "t-shirt"),
    "outwear": ("coat", "blazer", "sweater"),
    "pants": ("pants", "jeans", "legging"),
    "polo": ("t-shirt",),
    "shirt": ("blouse",),
    "shoes": ("shoe",),
    "top": ("t-shirt", "blouse"),
    "undershirt": ("t-shirt",),
}


class FlatLay(NamedTuple):
    """An image of one garment, and the labels that its category allows."""

    path: Path
    allowed_labels: tuple[str, ...]


def list_flat_lays(directory: Path, split: Literal["train", "test", "all"]) -> list[FlatLay]:
    """Return the images of `split`. `directory` has one subdirectory for each category."""
    flat_lays: list[FlatLay] = []
    for category_directory in sorted(path for path in directory.iterdir() if path.is_dir()):
        category = category_directory.name
        allowed_labels = LABELS_BY_CATEGORY.get(category, (category,))
        paths = sorted(path for path in category_directory.iterdir() if is_image_filename(path.name))
        first_test_index = -TEST_IMAGES_PER_CATEGORY
        split_paths = {"train": paths[:first_test_index], "test": paths[first_test_index:], "all": paths}[
            split
        ]
        flat_lays.extend(FlatLay(path.resolve(), allowed_labels) for path in split_paths)
    return flat_lays
