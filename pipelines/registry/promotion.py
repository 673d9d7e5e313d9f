"""The rule for automatic promotion. It is strict, because a promotion re-parses entire catalogs."""

from dataclasses import dataclass, field
from typing import NamedTuple

from egmodel.checkpoint import Checkpoint
from egmodel.data.catalog_views import render_catalog_view
from egmodel.data.samples import Sample
from egmodel.metrics import evaluate_model
from egmodel.parser import Parser
from pipelines.class_names import align_class_names

# The candidate must be better on this view, and no worse on the others.
PRIMARY_VIEW = "validation images"


class MiouPair(NamedTuple):
    """The mIoU of both models on one view of the validation split."""

    candidate: float
    current: float


@dataclass(frozen=True)
class PromotionDecision:
    """The result of a comparison.

    Attributes:
        rejection_reason: Why the candidate is not promoted, as a clause, or None if it is.
        mious_by_view: The mIoU of both models, by view name.
    """

    rejection_reason: str | None
    mious_by_view: dict[str, MiouPair] = field(default_factory=dict)


def compare_models(
    candidate: Checkpoint, current: Checkpoint, val_samples: list[Sample]
) -> PromotionDecision:
    """Evaluate both models on the validation images and on catalog views rendered from them.

    Args:
        candidate: The newly trained model.
        current: The current version of the registry.
        val_samples: The validation split, whose masks index the classes of `candidate`.

    Returns:
        The decision. Each mIoU covers the classes that both models were trained on.
    """
    if not val_samples:
        return PromotionDecision("the dataset has no validation images")
    classes = candidate.config.classes
    shared_classes = set(align_class_names(current.trained_classes, classes)) & set(candidate.trained_classes)
    samples_by_view = {
        PRIMARY_VIEW: val_samples,
        "studio views": [render_catalog_view(sample, "studio", classes) for sample in val_samples],
        "garment-only views": [render_catalog_view(sample, "garment", classes) for sample in val_samples],
    }

    def compute_mious(checkpoint: Checkpoint) -> dict[str, float]:
        parser = Parser.load(checkpoint)
        names = align_class_names(classes, parser.classes)
        shared_names = {names[classes.index(name)] for name in shared_classes}
        return {
            view: evaluate_model(parser, samples, names).compute(shared_names)["miou"]
            for view, samples in samples_by_view.items()
        }

    candidate_mious = compute_mious(candidate)
    current_mious = compute_mious(current)
    mious_by_view = {view: MiouPair(candidate_mious[view], current_mious[view]) for view in samples_by_view}
    if classes != current.config.classes:
        return PromotionDecision("it has different classes", mious_by_view)
    return PromotionDecision(get_rejection_reason(mious_by_view), mious_by_view)


def get_rejection_reason(mious_by_view: dict[str, MiouPair]) -> str | None:
    """Return why `mious_by_view` prevents a promotion, or None if it allows one."""
    for view, pair in mious_by_view.items():
        if pair.candidate < pair.current:
            return f"it is worse on the {view}"
        if view == PRIMARY_VIEW and pair.candidate == pair.current:
            return f"it is no better on the {view}"
    return None
