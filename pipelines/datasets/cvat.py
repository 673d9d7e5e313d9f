"""CVAT's "Segmentation mask" export: `labelmap.txt`, and color masks in `SegmentationClass/`."""

import posixpath
import re
from collections import defaultdict
from functools import partial

import numpy as np

from egmodel.classes import BACKGROUND_INDEX, IGNORE_INDEX
from egmodel.errors import EgparseError
from pipelines.class_names import build_classes, get_label_index
from pipelines.datasets.base import DatasetFiles, SampleRecord, SegmentationDataset, Split, read_lines
from pipelines.datasets.palette import pack_colors
from pipelines.datasets.png_masks import open_png
from pipelines.datasets.splits import get_subset_split
from pipelines.storage import StoragePath
from pipelines.storage.filenames import IMAGE_EXTENSIONS

MARKER_FILENAMES = ("labelmap.txt",)
MASK_PREFIX = "SegmentationClass/"
SUBSET_PREFIX = "ImageSets/Segmentation/"

# label:color_rgb:parts:actions
_LABEL_PATTERN = re.compile(r"([^:]+):\s*(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})\s*(?::.*)?")
_PASCAL_VOID_COLOR = int(pack_colors(np.array([224, 224, 192])))
_PASCAL_VOID_LABEL = "ignored"


def read_dataset(files: DatasetFiles, marker_filename: str) -> SegmentationDataset:
    """Index an export. The image of `SegmentationClass/a.png` is `JPEGImages/a.*` or `images/a.*`.

    Args:
        files: The dataset directory.
        marker_filename: The file that gives the color of each label.

    Returns:
        The dataset, with the splits that the subset names imply.
    """
    label_map_path = files.root / marker_filename
    labels = _read_labels(label_map_path)
    classes = build_classes((name for name, _ in labels if name != _PASCAL_VOID_LABEL), label_map_path.url)
    class_indices = [get_label_index(name, classes) for name, _ in labels]
    indices_by_color = defaultdict(set)
    for (_, color), class_index in zip(labels, class_indices, strict=True):
        indices_by_color[color].add(class_index)
    if BACKGROUND_INDEX not in class_indices:
        class_indices.insert(0, BACKGROUND_INDEX)
        indices_by_color[0].add(BACKGROUND_INDEX)
    indices_by_color.setdefault(_PASCAL_VOID_COLOR, {IGNORE_INDEX})

    extensions = [*IMAGE_EXTENSIONS, *(extension.upper() for extension in IMAGE_EXTENSIONS), ""]
    records = []
    errors = []
    for filename in files.filenames:
        if not (filename.startswith(MASK_PREFIX) and filename.lower().endswith(".png")):
            continue
        mask_path = files.root / filename
        stem = filename[len(MASK_PREFIX) : -len(".png")]
        candidates = [
            files.find_image([stem + extension], ["JPEGImages", "images"]) for extension in extensions
        ]
        matches = [path for path in candidates if path]
        if not matches:
            errors.append(f"{mask_path} has no image file. Export with images, or pass --images.")
        elif len(matches) > 1:
            errors.append(f"{mask_path} matches both {matches[0]} and {matches[1]}.")
        else:
            read_mask = partial(_read_mask, mask_path, dict(indices_by_color), class_indices)
            records.append(
                SampleRecord(id=stem, image_path=matches[0], mask_name=mask_path.url, read_mask=read_mask)
            )
    return SegmentationDataset(
        format_name="CVAT",
        classes=classes,
        records=records,
        validation_errors=errors,
        splits=_read_subset_splits(files),
    )


def _read_labels(path: StoragePath) -> list[tuple[str, int]]:
    """Return the name and the packed color of each label."""
    labels = []
    for line in read_lines(path):
        if not line or line.startswith("#"):
            continue
        match = _LABEL_PATTERN.fullmatch(line)
        if not match:
            raise EgparseError(f"{path} has the line {line!r}. Write each label as name:red,green,blue::")
        color = pack_colors(np.array([int(channel) for channel in match.groups()[1:]]))
        labels.append((match[1].strip(), int(color)))
    return labels


def _read_subset_splits(files: DatasetFiles) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    for filename in files.filenames:
        subset = posixpath.splitext(filename.removeprefix(SUBSET_PREFIX))[0]
        if filename.startswith(SUBSET_PREFIX) and (split := get_subset_split(subset)):
            # CVAT quotes a name that contains a space.
            splits |= {line.strip('"'): split for line in read_lines(files.root / filename)}
    return splits


def _read_mask(
    path: StoragePath, indices_by_color: dict[int, set[int]], class_indices: list[int]
) -> np.ndarray:
    """Decode label colors, or a single channel of positions in `labelmap.txt`, to class indices."""
    image = open_png(path)
    packed_pixels = pack_colors(np.asarray(image.convert("RGBA"))[..., :3])
    colors, color_indices = np.unique(packed_pixels, return_inverse=True)
    unknown_colors = [color for color in colors.tolist() if color not in indices_by_color]
    if unknown_colors and image.mode == "L":
        positions = np.asarray(image)
        if np.isin(positions, [*range(len(class_indices)), IGNORE_INDEX]).all():
            lookup_table = np.full(256, IGNORE_INDEX)
            lookup_table[: len(class_indices)] = class_indices
            return lookup_table[positions]
    for color in colors.tolist():
        if (label_count := len(indices_by_color.get(color, ()))) != 1:
            raise EgparseError(
                f"{path} has the color #{color:06x}, which {label_count} labels have in labelmap.txt. "
                "Give each label a distinct color, and export the masks again."
            )
    return np.array([min(indices_by_color[color]) for color in colors.tolist()])[color_indices]
