import numpy as np
import torch

from egmodel.classes import CFPD_CLASSES, IGNORE_INDEX
from egmodel.data.samples import AreaConstraint, Sample
from egmodel.training.distillation.faces import split_face_from_skin
from egmodel.training.distillation.pseudo_labels import compute_pseudo_mask

BAG, BLAZER, COAT, DRESS, FACE, SKIN = map(
    CFPD_CLASSES.index, ("bag", "blazer", "coat", "dress", "face", "skin")
)


def compute_row(logits_by_class, class_set, constraints=(), first_value=100):
    """Label an image of 8 columns whose pixels allow the background and `class_set`."""
    logits = torch.full((len(CFPD_CLASSES), 8, 8), -20.0)
    logits[0] = 0
    for index, values in logits_by_class.items():
        logits[index] = torch.tensor(values, dtype=torch.float32)
    mask = np.full((8, 8), 100, np.uint8)
    mask[:, 0] = first_value
    sample = Sample.from_arrays(
        "a",
        b"",
        mask,
        class_sets={100: (0, *class_set)},
        area_constraints=constraints,
        is_model_labelled=True,
    )
    return compute_pseudo_mask(logits, sample, CFPD_CLASSES)[0].tolist()


def test_pseudo_mask_keeps_given_pixels_and_excludes_other_classes():
    assert compute_row({DRESS: 9, COAT: 5}, (COAT,), first_value=BAG) == [BAG] + [COAT] * 7


def test_item_with_alternatives_gets_one_class():
    logits = {COAT: [9] * 5 + [0] * 3, BLAZER: [0] * 5 + [9] * 3}
    assert compute_row(logits, (BLAZER, COAT), (AreaConstraint((BLAZER, COAT), 0.1),)) == [COAT] * 8


def test_minimum_area_recovers_an_item_with_low_teacher_probability():
    logits = {BAG: [-0.5] * 4 + [-9] * 4}
    assert compute_row(logits, (BAG,)) == [0] * 8
    assert compute_row(logits, (BAG,), (AreaConstraint((BAG,), 0.4),)) == [BAG] * 4 + [0] * 4


def test_foreground_without_a_clear_class_is_ignored():
    assert compute_row({BAG: 5, COAT: 5, DRESS: 5}, (BAG, COAT, DRESS)) == [IGNORE_INDEX] * 8


def test_split_face_allows_face_only_on_the_head(samples):
    sample = split_face_from_skin(samples[0], CFPD_CLASSES)
    allowed = sample.build_allowed_table(len(CFPD_CLASSES))[np.asarray(sample.open_mask())]
    is_skin = np.asarray(samples[0].open_mask()) == SKIN
    assert allowed[:40, :, FACE].any() and not allowed[50:, :, FACE].any()
    assert np.array_equal(allowed[..., FACE] | allowed[..., SKIN], is_skin)
