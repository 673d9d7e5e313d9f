"""Clothing Co-Parsing (Yang, Luo and Lin, 2014), with its 59 labels mapped to the CFPD classes."""

import csv
import io
import posixpath
from functools import partial

import numpy as np
import scipy.io

from egmodel.classes import BACKGROUND_INDEX, BODY_CLASSES, CFPD_CLASSES, IGNORE_INDEX
from egmodel.errors import EgparseError
from pipelines.datasets.base import DatasetFiles, SampleRecord, SegmentationDataset, TaggedImage, read_lines
from pipelines.storage import StoragePath

MARKER_FILENAMES = ("label_list.mat",)
LABEL_MAP_FILENAME = "label_map.csv"

# The CCP labels that map to each CFPD class. A label with a CFPD class name maps to that class, and
# every other label to IGNORE_INDEX.
LABEL_ALIASES = {
    "background": ("null",),
    "bag": ("purse", "wallet"),
    "blazer": ("suit",),
    "blouse": ("shirt",),
    "coat": ("cape", "jacket"),
    "legging": ("leggings",),
    "shoe": (
        "boots",
        "clogs",
        "flats",
        "heels",
        "loafers",
        "pumps",
        "sandals",
        "shoes",
        "sneakers",
        "wedges",
    ),
    "stocking": ("stockings", "tights"),
    "sunglass": ("glasses", "sunglasses"),
    "sweater": ("cardigan", "hoodie", "jumper", "sweatshirt"),
    "t-shirt": ("top",),
}


def read_dataset(files: DatasetFiles, marker_filename: str) -> SegmentationDataset:
    """Index a CCP directory. A `label_map.csv` in it replaces LABEL_ALIASES.

    Args:
        files: The dataset directory.
        marker_filename: The MATLAB file that lists the CCP labels.

    Returns:
        The dataset: pixel-level annotations are its records, and image-level ones its tagged images.
    """
    root, filenames = files.root, files.filenames
    lookup_table = _build_lookup_table(root, marker_filename, filenames)
    records = [
        SampleRecord(
            id=image_id,
            image_path=_get_image_path(root, image_id),
            mask_name=path.url,
            read_mask=partial(_read_class_indices, path, "groundtruth", lookup_table),
        )
        for image_id, path in _list_annotations(root, filenames, "pixel-level")
    ]
    return SegmentationDataset(
        format_name="CCP",
        classes=CFPD_CLASSES,
        records=records,
        list_tagged_images=partial(_list_tagged_images, root, filenames, lookup_table),
    )


def _build_lookup_table(root: StoragePath, marker_filename: str, filenames: list[str]) -> np.ndarray:
    """Return the CFPD class index of each CCP label index."""
    if LABEL_MAP_FILENAME in filenames:
        rows = csv.DictReader(read_lines(root / LABEL_MAP_FILENAME))
        class_names = {row["source_label"]: row["label"] for row in rows}
    else:
        class_names = {alias: name for name, aliases in LABEL_ALIASES.items() for alias in aliases}
    class_indices = []
    for cell in _read_variable(root / marker_filename, "label_list").ravel():
        label = cell.item()
        name = class_names.get(label, label)
        class_indices.append(CFPD_CLASSES.index(name) if name in CFPD_CLASSES else IGNORE_INDEX)
    return np.array(class_indices, np.uint8)


def _list_annotations(root: StoragePath, filenames: list[str], level: str) -> list[tuple[str, StoragePath]]:
    """Return the image id and the path of each annotation file of `level`."""
    return [
        (posixpath.basename(name).removesuffix(".mat"), root / name)
        for name in filenames
        if name.startswith(f"annotations/{level}/") and name.endswith(".mat")
    ]


def _list_tagged_images(
    root: StoragePath, filenames: list[str], lookup_table: np.ndarray
) -> list[TaggedImage]:
    body_indices = tuple(map(CFPD_CLASSES.index, BODY_CLASSES))
    tagged_images = []
    for image_id, path in _list_annotations(root, filenames, "image-level"):
        class_indices = set(_read_class_indices(path, "tags", lookup_table).ravel().tolist())
        class_indices -= {BACKGROUND_INDEX, IGNORE_INDEX, *body_indices}
        if class_indices:
            tagged_image = TaggedImage(
                id=image_id,
                image_path=_get_image_path(root, image_id),
                items=tuple((index,) for index in sorted(class_indices)),
                other_classes=body_indices,
            )
            tagged_images.append(tagged_image)
    return tagged_images


def _get_image_path(root: StoragePath, image_id: str) -> StoragePath:
    return root / "photos" / f"{image_id}.jpg"


def _read_class_indices(path: StoragePath, variable_name: str, lookup_table: np.ndarray) -> np.ndarray:
    label_indices = _read_variable(path, variable_name)
    if label_indices.max() >= len(lookup_table):
        raise EgparseError(
            f"{path} has the class id {label_indices.max()}; the maximum is {len(lookup_table) - 1}."
        )
    return lookup_table[label_indices]


def _read_variable(path: StoragePath, variable_name: str) -> np.ndarray:
    try:
        return scipy.io.loadmat(io.BytesIO(path.read()))[variable_name]
    except (OSError, ValueError, KeyError, scipy.io.matlab.MatReadError):
        raise EgparseError(f"{path} is not a MATLAB file with the variable `{variable_name}`.") from None
