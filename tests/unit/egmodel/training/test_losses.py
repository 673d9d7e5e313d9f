import math

import pytest
import torch
import torch.nn.functional as F

from egmodel.training import losses


def test_set_cross_entropy_of_single_classes_is_cross_entropy():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 50, 5), torch.randint(5, (2, 50))
    loss = losses.compute_set_cross_entropy(logits.softmax(dim=2), F.one_hot(labels, 5).bool())
    torch.testing.assert_close(loss, F.cross_entropy(logits.flatten(0, 1), labels.flatten()))


def test_set_cross_entropy_sums_the_allowed_classes():
    probabilities = torch.tensor([[[0.5, 0.3, 0.2]]])
    loss = losses.compute_set_cross_entropy(probabilities, torch.tensor([[[False, True, True]]]))
    assert loss == pytest.approx(math.log(2))
    assert losses.compute_set_cross_entropy(probabilities, torch.ones(1, 1, 3).bool()) == pytest.approx(
        0, abs=1e-6
    )


def test_dice_loss_weighs_a_small_class_like_a_large_one():
    allowed = F.one_hot(torch.tensor([[0] * 980 + [1] * 20]), 2).bool()
    all_background = F.one_hot(torch.zeros(1, 1000).long(), 2).float()
    assert losses.compute_dice_loss(allowed.float(), allowed) < 0.02
    assert losses.compute_dice_loss(all_background, allowed) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("probability", "expected"), [(0.1, math.log(4)), (0.6, 0)])
def test_area_deficit_counts_only_pixels_that_allow_the_item(probability, expected):
    probabilities = torch.tensor([[1 - probability, probability]] * 500 + [[0.0, 1.0]] * 500)
    allowed = torch.tensor([[True, True]] * 500 + [[True, False]] * 500)
    constraint = torch.tensor([[0.0, 1.0]]), torch.ones(1, 2), torch.tensor([0.4])
    assert losses.compute_area_deficits(probabilities, allowed, *constraint) == pytest.approx(
        expected, abs=0.01
    )


def test_distillation_loss_skips_positions_without_a_target():
    teacher_features = torch.tensor([[1.0, 0.0], [0.0, 0.0]])
    assert losses.compute_distillation_loss(torch.tensor([[3.0, 0.0], [5.0, 5.0]]), teacher_features) == 0
    assert losses.compute_distillation_loss(torch.tensor([[0.0, 3.0], [5.0, 5.0]]), teacher_features) == 1
