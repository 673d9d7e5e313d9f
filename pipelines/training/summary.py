"""The result of a training run."""

from dataclasses import dataclass

from egmodel.checkpoint import Checkpoint
from pipelines.registry.model_card import format_markdown_table
from pipelines.registry.promotion import PromotionDecision
from pipelines.registry.store import ModelRegistry


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """A registered model, and whether it was promoted.

    Attributes:
        registry: The registry that stores the model.
        version: Its version in `registry`.
        checkpoint: The model, with its card.
        baseline_version: The version that was current when the two were compared.
        decision: The result of that comparison.
    """

    registry: ModelRegistry
    version: str
    checkpoint: Checkpoint
    baseline_version: str
    decision: PromotionDecision

    def format_summary(self) -> str:
        """Return the version, the comparison and the promotion decision as Markdown."""
        directory = self.registry.get_version_directory(self.version)
        paragraphs = [
            f"Registered {self.version} (model {self.checkpoint.id}). Its card and curves: {directory}"
        ]
        if self.decision.mious_by_view:
            rows = [
                [view, pair.candidate, pair.current] for view, pair in self.decision.mious_by_view.items()
            ]
            paragraphs.append(format_markdown_table(["mIoU", self.version, self.baseline_version], rows))
        if self.decision.rejection_reason:
            paragraphs.append(
                f"Not promoted over {self.baseline_version}: {self.decision.rejection_reason}. "
                f"To promote it anyway: `egparse models promote {self.registry.root} {self.version}`"
            )
        else:
            paragraphs.append(f"Promoted {self.version} over {self.baseline_version}.")
        return "\n\n".join(paragraphs)
