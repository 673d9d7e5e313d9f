"""Estimates from the masks alone how likely each garment of an image is the one that is for sale."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egmodel.classes import LABELS_BY_GROUP

TORSO_LABELS = (*LABELS_BY_GROUP["top"], *LABELS_BY_GROUP["outerwear"], "dress")
LEG_LABELS = (*LABELS_BY_GROUP["bottom"], "stocking")
# A worn accessory is small even when it is the subject.
AREA_WEIGHTS = {"bag": 2.0, "belt": 2.0, "hat": 3.0, "scarf": 2.0, "sunglass": 4.0, "socks": 2.0}
# An item within this fraction of the image height from the end of the foreground is cut off there.
CROP_TOLERANCE = 0.03
# A photographer does not crop the product, so a cropped garment counts with this fraction of its area.
CROPPED_WEIGHT = 0.3
# The area weight of a lower garment in an image that shows the head but ends above the feet.
HALF_BODY_WEIGHT = 0.6


def compute_prominence(items: pa.Table, image_indices: np.ndarray, image_count: int) -> np.ndarray:
    """Weight each item's `area_share` by its class and by how the image frames it.

    Where a person wears both an upper and a lower garment, the upper one is cropped if nothing is above
    it, and the lower one if nothing is below it. Comparing with the foreground instead of the image edge
    gives the same result for an image that was padded after cropping.

    Args:
        items: Rows of the `items` table, including body parts.
        image_indices: The index of each item's image, below `image_count`.
        image_count: The number of images.

    Returns:
        A non-negative weight for each item, comparable within an image.
    """
    y_top = items["y_top"].to_numpy()
    y_bottom = items["y_bottom"].to_numpy()

    def has_label(labels: tuple[str, ...]) -> np.ndarray:
        return pc.is_in(items["label"], pa.array(labels)).to_numpy()

    def get_image_maximum(values: np.ndarray) -> np.ndarray:
        maxima = np.full(image_count, -np.inf)
        np.maximum.at(maxima, image_indices, values.astype(float))
        return maxima[image_indices]

    is_torso = has_label(TORSO_LABELS)
    is_leg = has_label(LEG_LABELS)
    has_both_garments = (get_image_maximum(is_torso) > 0) & (get_image_maximum(is_leg) > 0)
    has_head = get_image_maximum(has_label(("face", "hair"))) > 0
    has_feet = get_image_maximum(has_label(("shoe",))) > 0
    foreground_top = -get_image_maximum(-y_top)
    foreground_bottom = get_image_maximum(y_bottom)

    is_cropped_above = is_torso & (y_top < foreground_top + CROP_TOLERANCE) & ~has_head
    is_cropped_below = is_leg & (y_bottom > foreground_bottom - CROP_TOLERANCE) & ~has_feet
    is_half_body = is_leg & has_head & ~has_feet & (foreground_bottom > 1 - CROP_TOLERANCE)
    weights = np.select(
        [~has_both_garments, is_cropped_above | is_cropped_below, is_half_body],
        [1.0, CROPPED_WEIGHT, HALF_BODY_WEIGHT],
        1.0,
    )
    for label, area_weight in AREA_WEIGHTS.items():
        weights[has_label((label,))] *= area_weight
    return items["area_share"].to_numpy() * weights
