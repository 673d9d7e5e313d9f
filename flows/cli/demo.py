"""The `demo` command: parses a synthetic product feed with the Prefect flow."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipelines.parsing.summary import RunSummary
    from pipelines.storage import StoragePath

PREVIEW_ROW_COUNT = 12
PREVIEW_COLUMNS = ["image_id", "label", "confidence", "area_frac", "y_center", "zone", "color_name"]


def run_demo(dir: Path = Path("egparse-demo"), /) -> None:
    """Parse a synthetic product feed with the Prefect flow, and write a report.

    Args:
        dir: The directory for the feed, its images, the tables and the report.
    """
    from flows.cli.demo_catalog import write_demo_catalog
    from pipelines.exports.report import write_report
    from pipelines.storage import resolve_path

    demo_directory = resolve_path(dir)
    image_directory = demo_directory / "photos"
    feed_file = demo_directory / "feed.csv"
    output_directory = demo_directory / "tables"
    report_file = demo_directory / "report.html"

    write_demo_catalog(feed_file, image_directory)
    print(f"Generated {feed_file}, a product feed with deliberate errors, and its images")
    print("Running the parse-catalog flow on a temporary Prefect server", flush=True)
    summary = _run_parse_flow(feed_file, image_directory, output_directory)
    write_report(output_directory.url, report_file.url)

    print(*summary.format_results(), sep="\n")
    _print_item_preview(output_directory / "items")
    print(f"\nOpen the review queues: {report_file}")


def _run_parse_flow(
    feed_file: StoragePath, image_directory: StoragePath, output_directory: StoragePath
) -> RunSummary:
    """Run `parse-catalog` against a Prefect server whose database is deleted afterwards."""
    from flows.local_server import run_local_server

    with tempfile.TemporaryDirectory() as prefect_home:
        os.environ |= {"PREFECT_HOME": prefect_home, "PREFECT_LOGGING_LEVEL": "CRITICAL"}
        with run_local_server(0, "--no-ui", "--no-services"):  # port 0 selects a free port
            # Prefect reads its settings at import, so it is imported after they are set.
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogWorker

            from flows.parse_catalog import parse_catalog

            try:
                return parse_catalog(
                    source=feed_file.url,
                    output=output_directory.url,
                    base_url=image_directory.url,
                    model="bundled",
                )
            finally:
                # Flush Prefect's background queues while the server is still running.
                APILogWorker.drain_all()
                EventsWorker.drain_all()


def _print_item_preview(items_directory: StoragePath) -> None:
    """Print the first garment rows of the `items` table, after the pandas call that reads the table."""
    import pandas as pd

    items = pd.read_parquet(items_directory.url)
    garments = items[items.is_garment].sort_values(["image_id", "y_center"])
    preview = garments[PREVIEW_COLUMNS].head(PREVIEW_ROW_COUNT).round(2)
    print(f"\n>>> pandas.read_parquet({items_directory.url!r})")
    print(preview.to_string(index=False))
