"""The directory format: `images/`, `masks/` with PNGs of class ids, and `labels.txt`."""

import posixpath
from collections import defaultdict
from functools import partial

import numpy as np
from PIL import Image

from egmodel.classes import IGNORE_INDEX
from egmodel.data.image_io import encode_image
from egmodel.errors import EgparseError
from pipelines.class_names import is_background_name
from pipelines.datasets.base import DatasetFiles, SampleRecord, SegmentationDataset, read_lines
from pipelines.datasets.palette import PALETTE
from pipelines.datasets.png_masks import PngMaskReader
from pipelines.storage import StoragePath
from pipelines.storage.filenames import is_image_filename

LABELS_FILENAME = "labels.txt"
MARKER_FILENAMES = (LABELS_FILENAME,)


def read_dataset(files: DatasetFiles, marker_filename: str) -> SegmentationDataset:
    """Index a dataset directory. The mask of `images/a.jpg` is `masks/a.jpg.png` or `masks/a.png`.

    Args:
        files: The dataset directory.
        marker_filename: The file that lists the class names.

    Returns:
        The dataset. Images and masks that cannot be paired are in its `validation_errors`.
    """
    root, filenames = files.root, files.filenames
    classes = _read_classes(root / marker_filename)
    image_names = [
        name.removeprefix("images/")
        for name in filenames
        if name.startswith("images/") and is_image_filename(name)
    ]
    mask_filenames = [
        name for name in filenames if name.startswith("masks/") and name.lower().endswith(".png")
    ]
    image_names_by_stem = defaultdict(list)
    for image_name in image_names:
        image_names_by_stem[posixpath.splitext(image_name)[0]].append(image_name)

    mask_reader = PngMaskReader([root / name for name in mask_filenames], len(classes))
    records = []
    errors = []
    unpaired_names = set(image_names)
    for mask_filename in mask_filenames:
        mask_path = root / mask_filename
        record_id = mask_filename[len("masks/") : -len(".png")]
        matches = [record_id] if record_id in unpaired_names else image_names_by_stem[record_id]
        unpaired_names.difference_update(matches)
        if len(matches) != 1:
            errors.append(f"{mask_path} matches {len(matches)} files in images/.")
            continue
        record = SampleRecord(
            id=record_id,
            image_path=root / "images" / matches[0],
            mask_name=mask_path.url,
            read_mask=partial(mask_reader.read_mask, mask_path),
        )
        records.append(record)
    errors += [f"{root / 'images' / name} has no mask in masks/." for name in sorted(unpaired_names)]
    return SegmentationDataset(
        format_name="directory", classes=classes, records=records, validation_errors=errors
    )


def _read_classes(path: StoragePath) -> tuple[str, ...]:
    names = [line for line in read_lines(path) if line]
    item_classes = names[1:]
    has_duplicates = len({name.casefold() for name in item_classes}) < len(item_classes)
    if not item_classes or has_duplicates or not is_background_name(names[0]):
        raise EgparseError(f"{path} must list `background` first, and then each class once, one per line.")
    if len(names) > IGNORE_INDEX:
        raise EgparseError(f"{path} lists {len(names)} classes; the maximum is {IGNORE_INDEX}.")
    return ("background", *item_classes)


class DatasetWriter:
    """Writes a dataset in the directory format.

    Args:
        root: The destination directory.
        classes: The class names, background first.

    Raises:
        EgparseError: `root` already contains images or masks.
    """

    def __init__(self, root: StoragePath, classes: tuple[str, ...]) -> None:
        if (root / "masks").list_files() or (root / "images").list_files():
            raise EgparseError(
                f"{root} already contains images or masks, which may have been corrected. "
                "Pass a new directory."
            )
        self.root = root
        (root / LABELS_FILENAME).write("".join(f"{name}\n" for name in classes).encode())

    def add_sample(self, filename: str, image: bytes, mask: np.ndarray) -> None:
        """Write an image and its mask, as a palette PNG.

        Args:
            filename: The path of the image below `images/`.
            image: The encoded image.
            mask: Class indices, uint8 (height, width).
        """
        mask_image = Image.fromarray(mask)
        mask_image.putpalette(PALETTE.tobytes())
        (self.root / "images" / filename).write(image)
        (self.root / "masks" / f"{filename}.png").write(encode_image(mask_image, "PNG"))
