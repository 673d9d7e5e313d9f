import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from egmodel.classes import CFPD_CLASSES, LABELS_BY_GROUP, get_label_group
from egmodel.config import PRESETS
from egmodel.data.rle import RunLengthMap
from egmodel.postprocessing.measurements import extract_items

SIZE = 128
WHITE = np.full((SIZE, SIZE, 3), 255, np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (SIZE, SIZE, 3), np.uint8)


def make_person(left=50, face_label="skin"):
    """Return (label, top, bottom, left, right) boxes. The face separates two components of hair."""
    return [
        ("hair", 5, 20, left, left + 20),
        (face_label, 5, 25, left + 5, left + 15),
        ("blouse", 25, 60, left, left + 20),
        ("skin", 55, 65, left - 5, left),
        ("jeans", 60, 115, left, left + 20),
        ("shoe", 115, 122, left, left + 20),
    ]


def compute_checks(boxes=(), pixels=WHITE, rows=slice(None), scale=1, is_opaque=None):
    labels = torch.zeros(SIZE, SIZE, dtype=torch.long)
    for label, top, bottom, left, right in boxes:
        labels[top:bottom, left:right] = CFPD_CLASSES.index(label)
    logits = 20.0 * F.one_hot(labels[rows], len(CFPD_CLASSES))
    size = (len(logits) * scale, SIZE * scale)
    opaque_mask = None if is_opaque is None else RunLengthMap.from_array(is_opaque)
    batch = logits[None], torch.tensor(pixels[None, rows]), [size], [opaque_mask]
    return extract_items(*batch, PRESETS["compact"])[0].checks


def get_box(checks):
    return checks.subject_x_min, checks.subject_y_min, checks.subject_x_max, checks.subject_y_max


def test_every_cfpd_class_has_one_group_and_other_classes_are_their_own():
    assert sorted(label for labels in LABELS_BY_GROUP.values() for label in labels) == sorted(
        CFPD_CLASSES[1:]
    )
    assert [get_label_group(label) for label in ("coat", "hair", "kimono")] == ["outerwear", "body", "kimono"]


@given(st.integers(1, 60), st.integers(1, 60), st.integers(2, 60), st.integers(2, 60), st.integers(1, 4))
def test_product_without_items_is_measured_against_plain_background(top, left, height, width, scale):
    pixels = np.full_like(WHITE, (240, 230, 200))
    pixels[top : top + height, left : left + width] = (200, 200, 200)
    checks = compute_checks(pixels=pixels, scale=scale)
    assert get_box(checks) == tuple(scale * value for value in (left, top, left + width, top + height))
    assert checks.subject_frac == pytest.approx(height * width / SIZE**2)
    assert (checks.background_hex, checks.is_background_uniform) == ("#f0e6c8", True)
    assert (checks.shot_type, checks.person_count, checks.cropped_edges) == ("product_only", 0, "")


@pytest.mark.parametrize(("pixels", "is_uniform"), [(WHITE, True), (NOISE, False)])
def test_blank_image_and_scene_without_items_are_empty(pixels, is_uniform):
    checks = compute_checks(pixels=pixels)
    assert (checks.shot_type, checks.subject_frac, get_box(checks)) == ("empty", 0, (None,) * 4)
    assert checks.is_background_uniform == is_uniform


def test_dust_does_not_extend_subject_box():
    pixels = WHITE.copy()
    pixels[40:60, 40:60] = pixels[0, 3] = pixels[120, 100] = 0
    checks = compute_checks(pixels=pixels)
    assert (get_box(checks), checks.cropped_edges) == ((40, 40, 60, 60), "")


def test_white_product_on_transparent_background_is_subject():
    is_opaque = np.zeros((SIZE, SIZE), bool)
    is_opaque[10:50, 20:90] = True
    assert get_box(compute_checks(is_opaque=is_opaque)) == (20, 10, 90, 50)


def test_items_at_border_are_not_background():
    pixels = WHITE.copy()
    pixels[20:] = 0
    checks = compute_checks([("coat", 20, SIZE, 0, SIZE)], pixels)
    assert (checks.background_hex, checks.is_background_uniform) == ("#ffffff", True)
    assert checks.cropped_edges == "bottom,left,right"


def test_scene_in_white_frame_is_not_uniform_background():
    pixels = WHITE.copy()
    pixels[2:-2, 20:-20] = NOISE[2:-2, 20:-20]
    checks = compute_checks(make_person(), pixels)
    assert not checks.is_background_uniform
    assert get_box(checks) == (45, 5, 70, 122)


@pytest.mark.parametrize(
    ("rows", "shot_type", "cropped_edges"),
    [
        (slice(None), "full_body", ""),
        (slice(0, 75), "upper_body", "bottom"),
        (slice(22, 75), "upper_body", "top,bottom"),
        (slice(50, None), "lower_body", "top"),
    ],
)
def test_shot_type_and_cropped_edges_follow_framing(rows, shot_type, cropped_edges):
    checks = compute_checks(make_person(), rows=rows)
    assert (checks.shot_type, checks.cropped_edges, checks.person_count) == (shot_type, cropped_edges, 1)


def test_outfit_without_body_is_product_only():
    checks = compute_checks([box for box in make_person() if box[0] not in ("hair", "skin")])
    assert (checks.shot_type, checks.person_count) == ("product_only", 0)


@pytest.mark.parametrize("face_label", ["face", "skin"])
@pytest.mark.parametrize("person_count", [1, 2, 4])
def test_person_count_equals_head_count(face_label, person_count):
    boxes = [box for index in range(person_count) for box in make_person(8 + 25 * index, face_label)]
    assert compute_checks(boxes).person_count == person_count


def test_cropped_trousers_with_shoes_are_worn():
    checks = compute_checks(make_person(), rows=slice(70, None))
    assert (checks.shot_type, checks.person_count) == ("lower_body", 1)


def test_hat_counts_toward_head_only_if_it_is_worn():
    carried_hat = [("hat", 65, 80, 35, 50)]
    assert compute_checks(make_person() + carried_hat).person_count == 1
    second_person = [*make_person(90), ("hat", 3, 18, 90, 110)]  # Two rows of hair remain visible.
    long_hair = [("hair", 20, 50, 45, 55)]
    assert compute_checks(make_person() + long_hair + second_person).person_count == 2
