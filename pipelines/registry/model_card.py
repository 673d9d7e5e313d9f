"""The files that document a registered model: `card.md`, per-class metrics and training curves."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

from egmodel.checkpoint import Checkpoint

MetricsBySplit = dict[str, dict[str, Any]]  # the result of SegmentationMetrics.compute for each split

CARD_FILENAME = "card.md"
CURVES_SVG_FILENAME = "curves.svg"
OVERALL_METRICS = ("images", "miou", "pixel_accuracy", "item_f1")

# The geometry of one panel of `curves.svg`, in SVG user units.
_PLOT_WIDTH = 330
_PLOT_HEIGHT = 165
_X_AXIS_Y = 200


class CurvePoint(TypedDict):
    """One point of the training curves."""

    step: int
    loss: float  # the mean since the previous point
    val_miou: float | None  # None where validation did not run


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table. Floats get three decimals, and None gives an empty cell."""
    separator = ["---"] * len(header)
    lines = [" | ".join(map(_format_cell, row)) for row in [header, separator, *rows]]
    return "\n".join(f"| {line} |" for line in lines)


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.3f}"
    return str(value).replace("|", "\\|")


def format_metric_tables(metrics_by_split: MetricsBySplit) -> str:
    """Format the overall metrics and the per-class IoU as two Markdown tables, one column per split."""
    overall_rows = [
        [name, *(metrics[name] for metrics in metrics_by_split.values())] for name in OVERALL_METRICS
    ]
    overall_table = format_markdown_table(["score", *metrics_by_split], overall_rows)
    class_table = format_markdown_table(["IoU", *metrics_by_split], _build_class_rows(metrics_by_split))
    return f"{overall_table}\n\n{class_table}"


def _build_class_rows(metrics_by_split: MetricsBySplit) -> list[list[object]]:
    """Return a row for each class: its name, then its IoU in each split (None where it is absent)."""
    split_ious = [metrics["per_class_iou"] for metrics in metrics_by_split.values()]
    class_names = dict.fromkeys(name for ious in split_ious for name in ious)
    return [[name, *(ious.get(name) for ious in split_ious)] for name in class_names]


def build_card_files(checkpoint: Checkpoint, curve: list[CurvePoint]) -> dict[str, str]:
    """Render the files that are stored beside a checkpoint in the registry.

    Args:
        checkpoint: An evaluated model, whose `card` holds its data summary, recipe and metrics.
        curve: Its training curve.

    Returns:
        The text of each file, by filename.
    """
    metrics_by_split = checkpoint.card["scores"]
    curve_rows = [[point["step"], point["loss"], point["val_miou"]] for point in curve]
    return {
        CARD_FILENAME: _format_card(checkpoint),
        "per_class.csv": _format_csv(["label", *metrics_by_split], _build_class_rows(metrics_by_split)),
        "curves.csv": _format_csv(["step", "loss", "val_miou"], curve_rows),
        CURVES_SVG_FILENAME: _render_curves(curve),
    }


def _format_card(checkpoint: Checkpoint) -> str:
    card = checkpoint.card
    backbone = checkpoint.config.architecture.backbone
    paragraphs = [
        f"# Model {checkpoint.id}",
        f"EG-ResNet on {backbone}, trained on {card['date']}, initialized from {card['start']}.",
        "## Data",
        format_markdown_table(["field", "value"], card["data"].items()),
        "## Metrics",
        "Measured against the dataset's own labels, with the default inference settings.",
        format_metric_tables(card["scores"]),
        "## Recipe",
        f"```json\n{json.dumps(card['recipe'], indent=2)}\n```",
        "## Limits",
        "The metrics apply to images like those of the dataset. An item is one class in one image, "
        "so two people's coats are one item.",
    ]
    untrained_classes = [name for name in checkpoint.config.classes if name not in checkpoint.trained_classes]
    if untrained_classes:
        paragraphs.append(f"The training data contains no {', '.join(untrained_classes)}.")
    return "\n\n".join(paragraphs) + "\n"


def _format_csv(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([header, *rows])
    return buffer.getvalue()


def _render_curves(curve: list[CurvePoint]) -> str:
    """Return an SVG image with the loss on the left and the validation mIoU on the right."""
    losses = [(point["step"], point["loss"]) for point in curve]
    mious = [(point["step"], point["val_miou"]) for point in curve if point["val_miou"] is not None]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 210" font-family="sans-serif" '
        'font-size="13"><rect width="720" height="210" fill="white"/>'
        f"{_render_panel('loss', losses, x_offset=10)}"
        f"{_render_panel('val_miou', mious, x_offset=370)}"
        "</svg>"
    )


def _render_panel(title: str, points: list[tuple[int, float]], x_offset: int) -> str:
    """Return a line plot of (step, value) `points` as an SVG group, or "" if there are none."""
    if not points:
        return ""
    last_step, last_value = points[-1]
    max_value = max(value for _, value in points) or 1
    coordinates = " ".join(
        f"{_PLOT_WIDTH * step / last_step:.1f},{_X_AXIS_Y - _PLOT_HEIGHT * value / max_value:.1f}"
        for step, value in points
    )
    return (
        f'<g transform="translate({x_offset})">'
        f'<text y="18">{title}: {last_value:.3f} at step {last_step} (axis 0 to {max_value:.2f})</text>'
        f'<path d="M0 30V{_X_AXIS_Y}H{_PLOT_WIDTH}" fill="none" stroke="#999"/>'
        f'<polyline points="{coordinates}" fill="none" stroke="#2563eb" stroke-width="2" '
        'stroke-linecap="round"/></g>'
    )
