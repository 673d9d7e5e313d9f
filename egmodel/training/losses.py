"""The training losses. A full mask is the special case of one allowed class for each pixel."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_set_cross_entropy(probabilities: Tensor, allowed: Tensor) -> Tensor:
    """Return the mean negative log-probability of each pixel's allowed classes, taken together.

    Args:
        probabilities: (n, pixels, classes).
        allowed: bool (n, pixels, classes). A pixel that allows every class adds no loss.
    """
    return -((probabilities * allowed).sum(dim=2) + 1e-12).log().mean()


def compute_dice_loss(probabilities: Tensor, allowed: Tensor) -> Tensor:
    """Return the soft Dice loss of each image's classes, over the pixels that allow a single class.

    A belt weighs as much in it as a dress. The arguments are those of `compute_set_cross_entropy`.
    """
    is_certain = allowed.sum(dim=2, keepdim=True, dtype=torch.uint8) == 1
    targets = allowed & is_certain
    certain_probabilities = probabilities * is_certain
    target_areas = targets.sum(dim=1)
    overlaps = (certain_probabilities * targets).sum(dim=1)
    dice = 2 * overlaps / (certain_probabilities.sum(dim=1) + target_areas + 1)
    # A sliver at the edge of a crop cannot be recognized, and would add noise.
    weights = (target_areas / (0.001 * allowed.shape[1])).clamp(max=1)
    return ((1 - dice) * weights).sum() / weights.sum().clamp(min=1)


def compute_area_deficits(
    probabilities: Tensor, allowed: Tensor, members: Tensor, references: Tensor, min_fractions: Tensor
) -> Tensor:
    """Return the logarithm of the factor by which each `AreaConstraint` is missed, or 0 if it is met.

    Args:
        probabilities: (..., pixels, classes).
        allowed: bool (..., pixels, classes).
        members: (..., constraints, classes) indicators of each constraint's classes.
        references: (..., constraints, classes) indicators of its reference classes.
        min_fractions: (..., constraints).
    """
    is_in_region = ((~allowed).float() @ members.mT == 0).float()  # (..., pixels, constraints)
    class_areas = is_in_region.mT @ probabilities  # (..., constraints, classes)
    areas = (class_areas * members).sum(dim=-1)
    min_areas = min_fractions * (class_areas.detach() * references).sum(dim=-1)
    return ((min_areas + 0.1) / (areas + 0.1)).log().clamp(min=0)


def compute_distillation_loss(student_features: Tensor, teacher_features: Tensor) -> Tensor:
    """Return the mean cosine distance of (..., channels) features, where the teacher's are not zero."""
    has_target = teacher_features.any(dim=-1)
    distances = 1 - F.cosine_similarity(student_features, teacher_features, dim=-1)
    return (distances * has_target).sum() / has_target.sum().clamp(min=1)
