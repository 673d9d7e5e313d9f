"""Face labels for datasets, such as CCP, whose masks count a face as skin."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from egmodel.classes import BACKGROUND_INDEX
from egmodel.data.samples import Sample

HEAD_FRACTION = 0.25  # of the foreground's height, from its top: where a face can be
HEAD_CROP_HEIGHT = 160
MIN_SKIN_FRACTION = 0.35  # of a detected face


@cache
def _load_detector() -> Any:
    from skimage import data, feature

    return feature.Cascade(data.lbp_frontal_face_cascade_filename())


def split_face_from_skin(sample: Sample, classes: tuple[str, ...]) -> Sample:
    """Relabel the skin inside a detected face as `face`.

    Skin at the edge of the detection, or anywhere on the head if no face is detected, allows both classes.

    Args:
        sample: A sample with a full mask.
        classes: The class names, which include `face` and `skin`.
    """
    face_index, skin_index = classes.index("face"), classes.index("skin")
    mask = np.array(sample.open_mask())
    is_skin = mask == skin_index
    foreground_box = Image.fromarray(mask != BACKGROUND_INDEX).getbbox()
    if foreground_box is None or not is_skin.any():
        return sample
    left, top, right, bottom = foreground_box
    head_bottom = top + max(1, round(HEAD_FRACTION * (bottom - top)))
    y, x = np.ogrid[: mask.shape[0], : mask.shape[1]]

    scale = HEAD_CROP_HEIGHT / (head_bottom - top)
    head = sample.open_image().convert("L").crop((left, top, right, head_bottom))
    head = head.resize((max(1, round(head.width * scale)), HEAD_CROP_HEIGHT))
    detections = _load_detector().detect_multi_scale(
        np.asarray(head), 1.15, 1, (40, 40), (HEAD_CROP_HEIGHT, HEAD_CROP_HEIGHT), min_neighbor_number=2
    )
    is_face, is_ambiguous, best_skin_fraction = np.zeros_like(is_skin), y < head_bottom, MIN_SKIN_FRACTION
    for box in detections:
        center_x = left + (box["c"] + box["width"] / 2) / scale
        center_y = top + (box["r"] + box["height"] / 2) / scale
        # 1 on the ellipse that the box encloses.
        distance = np.hypot(x - center_x, y - center_y) / (box["width"] / 2 / scale)
        if (skin_fraction := is_skin[distance < 1].mean()) > best_skin_fraction:
            is_face, best_skin_fraction = distance < 0.9, skin_fraction
            is_ambiguous = (distance < 1.15) | ((distance < 1.6) & (y < center_y))

    ambiguous_value = len(classes)
    mask[is_skin & is_ambiguous] = ambiguous_value
    mask[is_skin & is_face] = face_index
    updated_sample = Sample.from_arrays(
        sample.id, sample.image, mask, class_sets={ambiguous_value: (face_index, skin_index)}
    )
    return replace(updated_sample, is_model_labelled=sample.is_model_labelled)
