import numpy as np
from PIL import Image

from egmodel.classes import CFPD_CLASSES
from egmodel.data.annotations import Annotation
from egmodel.data.image_io import encode_image
from egmodel.training.distillation.weak_labels import build_weak_sample

BAG, SKIN, DRESS = (CFPD_CLASSES.index(name) for name in ("bag", "skin", "dress"))
NOISE = np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)


def get_allowed_classes(pixels, points, outline=None, **fields):
    annotation = Annotation(id="a", image=encode_image(Image.fromarray(pixels), "PNG"), **fields)
    sample = build_weak_sample(annotation, CFPD_CLASSES, outline)
    allowed = sample.build_allowed_table(len(CFPD_CLASSES))[np.asarray(sample.open_mask())]
    return [set(np.flatnonzero(allowed[point])) for point in points]


def test_plain_backdrop_decides_margins_and_enclosed_gaps_but_not_highlights():
    pixels = np.full((100, 100, 3), 255, np.uint8)
    pixels[10:50, 20:80] = 30
    pixels[20:40, 40:60] = 255  # the gap under a handle
    pixels[50:90, 20:80] = 240
    pixels[60:80, 40:60] = 255  # a highlight on white fabric
    allowed = get_allowed_classes(pixels, [(2, 2), (15, 30), (30, 50), (70, 50)], items=((BAG,),))
    assert allowed == [{0}, {BAG}, {0}, {0, BAG}]


def test_boxes_allow_their_classes_only_inside():
    fields = {
        "items": ((BAG,), (DRESS,)),
        "boxes": ((0, 0, 0.5, 0.5), (0.3, 0.3, 0.8, 0.8)),
        "other_classes": (SKIN,),
    }
    allowed = get_allowed_classes(NOISE, [(10, 10), (40, 40), (70, 70), (95, 95)], **fields)
    assert allowed == [{0, SKIN, BAG}, {0, SKIN, BAG, DRESS}, {0, SKIN, DRESS}, {0, SKIN}]


def test_outline_is_trusted_only_away_from_its_edge():
    outline = np.pad(np.ones((60, 60), bool), 20)
    allowed = get_allowed_classes(NOISE, [(5, 5), (20, 50), (50, 50)], outline, items=((DRESS,),))
    assert allowed == [{0}, {0, DRESS}, {DRESS}]


def test_image_without_items_is_all_background():
    assert get_allowed_classes(NOISE, [(0, 0), (50, 50)], items=()) == [{0}, {0}]
