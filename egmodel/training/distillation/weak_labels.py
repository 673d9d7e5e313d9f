"""Turns tags, categories and boxes into one kind of label: allowed classes per pixel, and minimum areas."""

import io

import numpy as np
from PIL import Image
from scipy import ndimage

from egmodel.classes import BACKGROUND_INDEX, BODY_CLASSES, IGNORE_INDEX
from egmodel.data.annotations import Annotation
from egmodel.data.samples import AreaConstraint, ClassSet, Sample
from egmodel.errors import EgparseError
from egmodel.training.distillation.backdrop import find_plain_backdrop

# Garments that cover the same part of the body. A worn product is the main one among them.
BODY_REGIONS = (
    ("t-shirt", "blouse", "sweater", "blazer", "coat", "dress"),
    ("jeans", "pants", "legging", "shorts", "skirt", "stocking"),
)
BOX_MARGIN = 0.008  # of the image's long side
OUTLINE_MARGIN = 0.025
MIN_OUTLINE_AREA = 0.08  # a smaller outline has probably missed the garment


def build_weak_sample(
    annotation: Annotation, classes: tuple[str, ...], outline: np.ndarray | None = None
) -> Sample:
    """Express `annotation` as a sample with class sets and area constraints.

    Args:
        annotation: The image and its weak label.
        classes: The class names.
        outline: For a product-only image, another model's bool (height, width) estimate of the product.
            It is trusted away from its edge, and only if the backdrop is not plain.
    """
    pixels = np.asarray(Image.open(io.BytesIO(annotation.image)).convert("RGB"))
    height, width, _ = pixels.shape
    # A box does not exclude a second person or a prop, which a plain backdrop would make foreground.
    certain = None if annotation.boxes else find_plain_backdrop(pixels)
    if not annotation.items:
        return _build_negative_sample(annotation, len(classes), (height, width), certain)
    if certain is None and outline is not None and outline.mean() > MIN_OUTLINE_AREA:
        kernel_size = 2 * round(OUTLINE_MARGIN * max(height, width)) + 1
        certain = ~ndimage.maximum_filter(outline, kernel_size), ndimage.minimum_filter(outline, kernel_size)

    allowed = np.zeros((height, width, len(classes)), bool)
    allowed[..., [BACKGROUND_INDEX, *annotation.other_classes]] = True
    boxes = annotation.boxes or [(0, 0, 1, 1)] * len(annotation.items)
    margin = BOX_MARGIN * max(height, width) * np.array([-1, -1, 1, 1])
    for item, box in zip(annotation.items, boxes, strict=True):
        pixel_box = np.multiply(box, [width, height, width, height]) + margin
        left, top, right, bottom = pixel_box.round().clip(0).astype(int)
        allowed[top:bottom, left:right, item] = True
    if certain is not None:
        is_backdrop, is_foreground = certain
        allowed[is_foreground, BACKGROUND_INDEX] = False
        allowed[is_backdrop] = np.arange(len(classes)) == BACKGROUND_INDEX

    mask, class_sets = _encode_class_sets(allowed, annotation.id)
    return Sample.from_arrays(
        annotation.id,
        annotation.image,
        mask,
        class_sets=class_sets,
        area_constraints=_build_area_constraints(annotation, classes, has_outline=certain is not None),
        is_model_labelled=True,
    )


def _build_negative_sample(
    annotation: Annotation,
    class_count: int,
    size: tuple[int, int],
    certain: tuple[np.ndarray, np.ndarray] | None,
) -> Sample:
    """All pixels are background. The object, or an ellipse of a scene, is marked for backdrop replacement."""
    if certain is None:
        y, x = np.ogrid[-1 : 1 : size[0] * 1j, -1 : 1 : size[1] * 1j]  # type: ignore[misc]
        is_object = np.hypot(x, y) < 0.8
    else:
        is_object = ~certain[0]
    return Sample.from_arrays(
        annotation.id,
        annotation.image,
        is_object * np.uint8(class_count),
        class_sets={class_count: (BACKGROUND_INDEX,)},
        is_model_labelled=True,
    )


def _encode_class_sets(allowed: np.ndarray, sample_id: str) -> tuple[np.ndarray, dict[int, ClassSet]]:
    """Give each distinct row of bool (height, width, classes) a mask value: its class, or a new key."""
    height, width, class_count = allowed.shape
    rows = allowed.reshape(-1, class_count)
    # Only the first pixel of each run is compared, since sorting all pixels is slow.
    is_run_start = np.append(True, (rows[1:] != rows[:-1]).any(axis=1))
    distinct_rows, run_indices = np.unique(rows[is_run_start], axis=0, return_inverse=True)
    values, class_sets = [], dict[int, ClassSet]()
    for row in distinct_rows:
        class_set = tuple(np.flatnonzero(row).tolist())
        values.append(class_set[0] if len(class_set) == 1 else class_count + len(class_sets))
        if len(class_set) > 1:
            class_sets[values[-1]] = class_set
    if max(values) >= IGNORE_INDEX:
        raise EgparseError(
            f"{sample_id} has {len(class_sets)} distinct overlaps of boxes, and {class_count} classes leave "
            f"room for {IGNORE_INDEX - class_count}. Remove some of its boxes."
        )
    run_values = np.array(values, np.uint8)[run_indices.ravel()]
    return run_values[is_run_start.cumsum() - 1].reshape(height, width), class_sets


def _build_area_constraints(
    annotation: Annotation, classes: tuple[str, ...], *, has_outline: bool
) -> tuple[AreaConstraint, ...]:
    if annotation.boxes:
        # One box may span both shoes, or a bag and its strap, so its item can fill little of it.
        regions = [_find_body_region(item, classes) for item in annotation.items]
        return tuple(
            AreaConstraint(item, 0.2 if region else 0.08)
            for item, region in zip(annotation.items, regions, strict=True)
        )
    if annotation.is_product_only:
        return (AreaConstraint(annotation.items[0], 0.35 if has_outline else 0.12),)

    foreground = tuple(index for index in range(len(classes)) if index != BACKGROUND_INDEX)
    other_garments = [index for index in annotation.other_classes if classes[index] not in BODY_CLASSES]
    if len(annotation.items) > 1 or not other_garments:  # the tags of an outfit
        return tuple(
            AreaConstraint(item, 0.03 if _find_body_region(item, classes) else 0.003, foreground)
            for item in annotation.items
        )
    (product,) = annotation.items
    constraints = [AreaConstraint(product, 0.1, foreground)]
    if region := _find_body_region(product, classes):
        constraints.append(AreaConstraint(product, 0.65, region))
    return tuple(constraints)


def _find_body_region(item: ClassSet, classes: tuple[str, ...]) -> ClassSet:
    """Return the classes of the body region that `item` covers; empty for an accessory."""
    for names in BODY_REGIONS:
        if all(classes[index] in names for index in item):
            return tuple(index for index, name in enumerate(classes) if name in names)
    return ()
