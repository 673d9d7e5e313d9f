"""Loads the weakly labelled images of a run: from its dataset, tags, feed, boxes and negatives."""

import logging
from dataclasses import dataclass, replace

from egmodel.data.annotations import Annotation
from egmodel.data.image_io import decode_image
from egmodel.errors import EgparseError, ImageError
from pipelines.datasets.base import (
    SegmentationDataset,
    TaggedImage,
    prepare_training_image,
    raise_dataset_errors,
)
from pipelines.datasets.feed_labels import read_feed_labels
from pipelines.datasets.tags import read_boxes, read_tag_manifest
from pipelines.storage import resolve_path
from pipelines.storage.base import StorageError
from pipelines.storage.concurrency import map_in_threads
from pipelines.storage.filenames import is_image_filename
from pipelines.training.config import TeacherConfig

logger = logging.getLogger(__name__)

# A box may exceed its image by this fraction. More means that it refers to another size or orientation.
MAX_BOX_OVERFLOW = 0.05
# Feeds have a few dead links. More than this fraction means an outage or a wrong base URL.
MAX_UNREADABLE_FEED_FRACTION = 0.5


@dataclass(frozen=True)
class WeakLabels:
    """The annotations of a run, and the non-zero counts for its model card."""

    annotations: list[Annotation]
    counts: dict[str, int]


def load_weak_labels(dataset: SegmentationDataset, config: TeacherConfig) -> WeakLabels:
    """Read and validate every weakly labelled image.

    Args:
        dataset: Provides the class names, and possibly tag-only images of its own.
        config: Names the other sources.

    Returns:
        At least one annotation.

    Raises:
        EgparseError: There is no such image, a tag is not a class name, or a box or an image is invalid.
    """
    classes = dataset.classes
    sources = {
        "tagged images": dataset.list_tagged_images()
        + (read_tag_manifest(config.tags, classes) if config.tags else []),
        "images with boxes": read_boxes(config.boxes, classes) if config.boxes else [],
        "images with no clothing": _list_negatives(config.negatives) if config.negatives else [],
    }
    counts = {name: len(images) for name, images in sources.items()}
    annotations, errors = _load_annotations([image for images in sources.values() for image in images])
    raise_dataset_errors(errors)

    if config.feed:
        images, unknown_count = read_feed_labels(
            config.feed, classes, base_url=config.base_url, vocabulary_url=config.vocabulary
        )
        feed_annotations, errors = _load_annotations(images)
        if errors:
            message = f"{len(errors)} of the {len(images)} images of {config.feed} cannot be read"
            if len(errors) > MAX_UNREADABLE_FEED_FRACTION * len(images):
                raise EgparseError(f"{message}. Check --base-url. The first error: {errors[0]}")
            logger.warning("%s, and were skipped. The first error: %s", message, errors[0])
        annotations += feed_annotations
        counts["feed images"] = len(feed_annotations)
        counts["feed products skipped for an unknown category"] = unknown_count
        counts["feed images skipped as unreadable"] = len(errors)

    if not annotations:
        raise EgparseError("There are no images to label. Pass --tags, --feed, --boxes or --negatives.")
    return WeakLabels(annotations, {name: count for name, count in counts.items() if count})


def _list_negatives(url: str) -> list[TaggedImage]:
    root = resolve_path(url)
    names = sorted(entry.name for entry in root.walk() if is_image_filename(entry.name))
    if not names:
        raise EgparseError(f"negatives={url!r} contains no images.")
    return [TaggedImage(id=f"negatives/{name}", image_path=root / name, items=()) for name in names]


def _load_annotations(tagged_images: list[TaggedImage]) -> tuple[list[Annotation], list[str]]:
    """Return the annotations of the valid images, and an error message for each other one."""
    results = map_in_threads(_load_annotation_or_error, tagged_images)
    annotations = [result for result in results if isinstance(result, Annotation)]
    return annotations, [result for result in results if isinstance(result, str)]


def _load_annotation_or_error(tagged_image: TaggedImage) -> Annotation | str:
    try:
        data = tagged_image.image_path.read()
        image, _ = prepare_training_image(data)
    except ImageError as error:
        return f"{tagged_image.image_path}: {error}"
    except StorageError as error:
        return str(error)
    annotation = Annotation(
        id=tagged_image.id, image=image, items=tagged_image.items, other_classes=tagged_image.other_classes
    )
    if not tagged_image.pixel_boxes:
        return annotation

    width, height = decode_image(data, long_side=8).size
    boxes = []
    for x_min, y_min, x_max, y_max in tagged_image.pixel_boxes:
        box = (x_min / width, y_min / height, x_max / width, y_max / height)
        if min(box) < -MAX_BOX_OVERFLOW or max(box) > 1 + MAX_BOX_OVERFLOW:
            return (
                f"{tagged_image.image_path} is {width}x{height}, but has the box "
                f"({x_min:g}, {y_min:g}, {x_max:g}, {y_max:g})."
            )
        boxes.append(box)
    return replace(annotation, boxes=tuple(boxes))
