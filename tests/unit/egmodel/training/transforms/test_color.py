import torch

from egmodel.training.transforms.background import replace_backgrounds
from egmodel.training.transforms.color import recolor_garments
from egmodel.training.transforms.random import RandomSource

IMAGES = torch.full((4, 3, 32, 32), 100.0)
MASKS = (torch.arange(32) >= 16).long().expand(4, 32, 32)


def test_recolor_garments_changes_only_the_selected_class():
    is_recolored = (torch.arange(256) == 1).expand(4, 256)
    result = recolor_garments(IMAGES, MASKS, is_recolored, RandomSource(0, 4, torch.device("cpu")))
    assert (result[..., :16] == 100).all()
    assert (result[..., 16:] != 100).all()


def test_replace_backgrounds_keeps_the_foreground_and_unselected_images():
    is_selected = torch.tensor([True, True, False, False])
    result = replace_backgrounds(
        IMAGES, MASKS[:, None] > 0, is_selected, None, RandomSource(0, 4, torch.device("cpu"))
    )
    assert (result[..., 17:] == 100).all() and (result[2:] == 100).all()
    assert (result[:2, ..., :16] != 100).all()
