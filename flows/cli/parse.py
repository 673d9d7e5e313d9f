"""The commands that write and read the tables: `parse`, `report` and `export`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from egmodel.errors import EgparseError
from pipelines.exports.base import CutoutSubject
from pipelines.parsing.config import ParseConfig

MAX_PRINTED_SKIP_REASONS = 5

ProductOption = Annotated[
    tuple[str, ...], Parameter(negative="", show_default=False, help="Select this product id. Repeatable.")
]
LabelOption = Annotated[
    tuple[str, ...], Parameter(negative="", show_default=False, help="Select this class. Repeatable.")
]
GroupOption = Annotated[
    tuple[str, ...],
    Parameter(negative="", show_default=False, help="Select this label group, such as top. Repeatable."),
]


def run_parse(config: Annotated[ParseConfig, Parameter(name="*")]) -> None:
    """Update the tables in OUTPUT to match the images in SOURCE."""
    from flows.cli.progress import open_progress_reporter
    from pipelines.parsing import pipeline
    from pipelines.parsing.planner import validate_plan

    run = pipeline.prepare_run(config)
    with pipeline.acquire_write_lease(run) as writer:
        run_plan = pipeline.plan_run(run)
        print(pipeline.summarize_plan(run, run_plan).format_plan(), flush=True)
        validate_plan(run_plan, allow_mass_removal=config.allow_mass_removal)
        if writer is None:  # A dry run has no writer.
            return
        with open_progress_reporter() as reporter:
            summary = pipeline.execute_plan(run, run_plan, writer, reporter)
    print(*summary.format_results(), sep="\n")
    summary.validate_failure_fraction(config.max_failure_share)


def run_report(
    output: str,
    dest: str,
    /,
    *,
    product: ProductOption = (),
    label: LabelOption = (),
    group: GroupOption = (),
) -> None:
    """Write a self-contained HTML report on the tables in OUTPUT to DEST.

    Args:
        output: The directory that contains the tables. A path or an fsspec URL.
        dest: The HTML file to write.
    """
    from pipelines.exports.report import write_report
    from pipelines.exports.selection import RowSelection

    write_report(output, dest, RowSelection(product, label, group))
    print(f"Wrote {dest}")


def run_export(
    output: str,
    dest: str,
    /,
    *,
    format: Literal["coco", "png", "cutouts"],
    product: ProductOption = (),
    label: LabelOption = (),
    group: GroupOption = (),
    subject: CutoutSubject = "item",
    padding: float = 0,
    square: bool = False,
    background: str | None = None,
) -> None:
    """Export the masks of the tables in OUTPUT to the directory DEST.

    Args:
        output: The directory that contains the tables. A path or an fsspec URL.
        dest: The directory to write to.
        format: COCO JSON, palette PNG label maps with their images, or transparent cutouts.
        subject: What one cutout shows: an item, a product of the feed, or all items of an image.
        padding: The margin around a cutout, as a fraction of its longer side.
        square: Center each cutout on a square canvas.
        background: The color behind a cutout, such as white or "#f5f5f5". Defaults to transparent.
    """
    from flows.cli.progress import open_progress_reporter
    from pipelines.exports.cutouts import Canvas
    from pipelines.exports.export import export_tables
    from pipelines.exports.selection import RowSelection

    selection = RowSelection(product, label, group)
    canvas = Canvas(padding, square, background)
    with open_progress_reporter() as reporter:
        result = export_tables(output, dest, format, selection, reporter, subject=subject, canvas=canvas)
    print(f"Exported {result.image_count:,} images to {dest}")
    if result.skipped_reasons:
        headline = f"Skipped {len(result.skipped_reasons):,} images; index.csv lists them."
        raise EgparseError("\n  ".join([headline, *result.skipped_reasons[:MAX_PRINTED_SKIP_REASONS]]))
