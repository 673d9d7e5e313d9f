"""COCO JSON with polygons or RLE, as `egparse export`, CVAT and Label Studio write it."""

import json
import logging
import posixpath
import re
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from egmodel.data.image_io import MAX_PIXELS
from egmodel.errors import EgparseError
from pipelines.class_names import build_classes, get_label_index
from pipelines.datasets.base import DatasetFiles, SampleRecord, SegmentationDataset, Split, read_text
from pipelines.datasets.splits import get_subset_split
from pipelines.storage import StoragePath, resolve_path

logger = logging.getLogger(__name__)

_REQUIRED_KEYS = ("images", "annotations", "categories")
# Label Studio writes `images/NAME`, or the path or URL of its own copy, and stores the file as images/NAME.
_LABEL_STUDIO_NAME_PATTERN = re.compile(r"images/[^/]+$|/|\.\./|\w+:/")


def list_annotation_files(filenames: list[str]) -> list[str]:
    """Return the JSON files that are closest to the root. Among them, `instances_*` take precedence."""
    candidates = [name for name in filenames if name.lower().endswith(".json") and name.count("/") <= 2]
    instance_files = [name for name in candidates if posixpath.basename(name).startswith("instances_")]
    candidates = instance_files or candidates
    min_depth = min((name.count("/") for name in candidates), default=0)
    return [name for name in candidates if name.count("/") == min_depth]


def read_dataset(files: DatasetFiles, annotation_filenames: list[str]) -> SegmentationDataset:
    """Index COCO files, each of which is one subset.

    Args:
        files: The dataset directory.
        annotation_filenames: The JSON files. Those that are not COCO are skipped, if any other is.

    Returns:
        The dataset, with the splits that the subset names imply.
    """
    documents = {name: _load_json(files.root / name) for name in annotation_filenames}
    documents = {
        name: document
        for name, document in documents.items()
        if isinstance(document, dict) and all(key in document for key in _REQUIRED_KEYS)
    }
    if not documents:
        raise EgparseError(
            f"{files.root / annotation_filenames[0]} is not COCO JSON, which has the keys "
            f"{', '.join(_REQUIRED_KEYS)}. Export the annotations in the COCO format."
        )

    records: dict[str, SampleRecord] = {}
    splits: dict[str, Split] = {}
    errors = []
    source = ", ".join((files.root / name).url for name in documents)
    try:
        categories = [category for document in documents.values() for category in document["categories"]]
        classes = build_classes((category["name"] for category in categories), source)
        for filename, document in documents.items():
            subset = _get_subset_name(filename)
            for image, shapes in _group_annotations(files.root / filename, document, classes):
                mask_name = f"{files.root / filename} (the mask of {image['file_name']})"
                name, image_path = _find_image(files, filename, subset, image)
                record_id = f"{subset}/{name}" if len(documents) > 1 else name
                if image_path is None:
                    errors.append(f"{mask_name} has no image file. Pass its directory with --images.")
                elif record_id in records:
                    errors.append(f"{mask_name} is listed twice. Keep one entry in `images`.")
                else:
                    read_mask = partial(_render_mask, image["height"], image["width"], shapes, mask_name)
                    records[record_id] = SampleRecord(
                        id=record_id, image_path=image_path, mask_name=mask_name, read_mask=read_mask
                    )
                    if split := get_subset_split(subset):
                        splits[record_id] = split
    except (AttributeError, KeyError, TypeError) as error:
        raise EgparseError(f"{source} has a missing or invalid COCO field ({error}).") from None
    return SegmentationDataset(
        format_name="COCO",
        classes=classes,
        records=list(records.values()),
        validation_errors=errors,
        splits=splits,
    )


def _load_json(path: StoragePath) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise EgparseError(f"{path} is not valid JSON ({error}). Export it again.") from None


def _get_subset_name(filename: str) -> str:
    """Return `train` for `annotations/instances_train.json`, `train.json` or `train/annotations.json`."""
    directory, basename = posixpath.split(filename)
    stem = posixpath.splitext(basename)[0]
    if stem.startswith("instances_") or get_subset_split(stem) or not directory:
        return stem.removeprefix("instances_")
    return posixpath.basename(directory)


def _group_annotations(
    path: StoragePath, document: dict[str, Any], classes: tuple[str, ...]
) -> list[tuple[dict[str, Any], list[tuple[int, Any]]]]:
    """Return each entry of `images`, with the class index and the segmentation of each annotation."""
    class_indices = {
        category["id"]: get_label_index(category["name"], classes) for category in document["categories"]
    }
    image_ids = {image["id"] for image in document["images"]}
    if len(image_ids) < len(document["images"]) or len(class_indices) < len(document["categories"]):
        raise EgparseError(f"{path} gives one id to several images or categories. Export it again.")
    shapes_by_image_id = defaultdict(list)
    for annotation in document["annotations"]:
        class_index = class_indices.get(annotation["category_id"])
        if class_index is None or annotation["image_id"] not in image_ids:
            raise EgparseError(
                f"{path} has an annotation with category_id={annotation['category_id']!r} and "
                f"image_id={annotation['image_id']!r}, but does not list both. Export it again."
            )
        shapes_by_image_id[annotation["image_id"]].append((class_index, annotation.get("segmentation")))

    # Label Studio lists a task that nobody has annotated with a null size.
    images = [image for image in document["images"] if image["width"] or image["id"] in shapes_by_image_id]
    if skipped_count := len(document["images"]) - len(images):
        logger.warning("Skipped %d images of %s that have no size and no annotation.", skipped_count, path)
    return [(image, shapes_by_image_id[image["id"]]) for image in images]


def _find_image(
    files: DatasetFiles, annotation_filename: str, subset: str, image: dict[str, Any]
) -> tuple[str, StoragePath | None]:
    """Return the name of an entry of `images`, and its file: in `files`, or else at its `uri`."""
    name = image["file_name"].replace("\\", "/").removeprefix("./")
    directory = posixpath.dirname(annotation_filename)
    base = posixpath.dirname(directory) if posixpath.basename(directory) == "annotations" else directory
    is_foreign_path = _LABEL_STUDIO_NAME_PATTERN.match(name) and "uri" not in image
    names = [name, posixpath.basename(name)] if is_foreign_path else [name]
    subdirectories = [f"images/{subset}", subset, "images", ""]
    path = files.find_image(names, [posixpath.join(base, subdirectory) for subdirectory in subdirectories])
    if path is None and image.get("uri"):
        path = resolve_path(image["uri"])
    return names[-1], path


def _render_mask(height: int, width: int, shapes: list[tuple[int, Any]], mask_name: str) -> np.ndarray:
    """Draw the shapes from the largest to the smallest, so that a belt stays on top of a dress."""
    if not all(segmentation for _, segmentation in shapes):
        raise EgparseError(
            f"{mask_name} has an annotation with no segmentation. Outline it, or train on boxes with --boxes."
        )
    try:
        height, width = int(height), int(width)
        if min(height, width) < 1 or height * width > MAX_PIXELS:
            raise ValueError(f"its size {width}x{height} is not within 1 to {MAX_PIXELS:,} pixels")
        regions = [(index, _decode_segmentation(shape, height, width)) for index, shape in shapes]
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None
    mask = np.zeros(height * width, np.uint8)
    for class_index, run_lengths in sorted(regions, key=lambda region: -region[1][1::2].sum()):
        mask[np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths)] = class_index
    return mask.reshape(width, height).T


def _decode_segmentation(segmentation: Any, height: int, width: int) -> np.ndarray:
    """Return the column-major run lengths of polygons or of either kind of RLE, background first."""
    if isinstance(segmentation, list):
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        polygons = [list(map(float, points)) for points in polygons if len(points) >= 6]  # a line has no area
        if not polygons:
            return np.array([height * width])
        # pycocotools allocates memory in proportion to the perimeter.
        if not all(np.abs(polygon).max() <= 2 * max(height, width) for polygon in polygons):
            raise ValueError(f"a polygon lies far outside the {width}x{height} image")
        segmentation = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    counts = segmentation["counts"]
    run_lengths = np.array(counts if isinstance(counts, list) else _decompress_counts(counts), np.int64)
    is_consistent = run_lengths.sum() == height * width and run_lengths.min() >= 0
    if list(segmentation["size"]) != [height, width] or not is_consistent:
        raise ValueError(f"an RLE does not cover the {width}x{height} image")
    return run_lengths


def _decompress_counts(text: str | bytes) -> list[int]:
    """Decode compressed RLE, for which pycocotools neither returns nor fully validates the run lengths.

    A number is a little-endian sequence of characters, each 48 plus five value bits and a continuation
    bit, in two's complement. From the fourth on, it is the difference to the run two positions earlier.
    """
    counts: list[int] = []
    value = shift = 0
    for character in text.encode() if isinstance(text, str) else text:
        bits = character - 48
        value |= (bits & 0x1F) << shift
        shift += 5
        if not bits & 0x20:
            if bits & 0x10:
                value -= 1 << shift
            counts.append(value + counts[-2] if len(counts) > 2 else value)
            value = shift = 0
    return counts
