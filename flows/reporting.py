"""Sends progress, log records, summaries and events of a flow run to Prefect."""

import base64
import logging
import textwrap
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import cast
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import (
    create_image_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.logging import get_logger
from prefect.logging.handlers import APILogHandler

from pipelines.parsing.pipeline import RunContext
from pipelines.progress import ProgressReporter

# Each progress update is an API request and a log record, so updates are throttled.
MIN_UPDATE_INTERVAL_SECONDS = 5
PACKAGE_LOGGER_NAMES = ("egmodel", "pipelines", "flows")


class PrefectProgressReporter(ProgressReporter):
    """Reports to the current flow or task run, with one progress artifact for each phase."""

    def __init__(self) -> None:
        self._artifact_ids: dict[str, UUID] = {}
        self._last_update: tuple[str, int] | None = None
        self._next_update_time = 0.0

    def report_progress(self, phase: str, completed: int, total: int) -> None:
        """Log the progress and update the artifact of `phase`. The final update is never throttled."""
        is_duplicate = (phase, completed) == self._last_update
        is_throttled = completed < total and time.monotonic() < self._next_update_time
        if is_duplicate or is_throttled:
            return
        self._last_update = (phase, completed)
        self._next_update_time = time.monotonic() + MIN_UPDATE_INTERVAL_SECONDS

        percent = 100 * completed / total
        description = f"{phase}: {completed:,} of {total:,}"
        get_run_logger().info(description)
        if phase in self._artifact_ids:
            update_progress_artifact(self._artifact_ids[phase], percent, description)
        else:
            artifact_id = create_progress_artifact(percent, description=description)
            self._artifact_ids[phase] = cast(UUID, artifact_id)

    def report_log_line(self, line: str) -> None:
        """Write one line of a Ray job's output to the run log."""
        get_run_logger().info("ray: %s", line)


def create_text_artifact(key: str, lines: Iterable[str]) -> None:
    """Create the artifact `key` as a Markdown code block, so that filenames in `lines` are not markup."""
    create_markdown_artifact(textwrap.indent("\n".join(lines), "    "), key=key)


def create_svg_artifact(key: str, svg: str) -> None:
    """Create the image artifact `key` from an SVG document, embedded as a data URL."""
    encoded_svg = base64.b64encode(svg.encode()).decode()
    create_image_artifact(f"data:image/svg+xml;base64,{encoded_svg}", key=key)


@contextmanager
def emit_event_on_exit(run: RunContext) -> Iterator[None]:
    """Emit the event `egparse.parse.OUTCOME`, with the `runs` row as payload, except in a dry run."""
    run_error = None
    try:
        yield
    except BaseException as error:
        run_error = error
        raise
    finally:
        if not run.config.dry_run:
            run_row = run.recorder.build_row(run_error)
            emit_event(
                event=f"egparse.parse.{run_row['outcome']}",
                resource={"prefect.resource.id": f"egparse.tables.{run.output.get_canonical_url()}"},
                payload=run_row,
            )


def forward_logs_to_prefect() -> None:
    """Send the records of egparse's loggers to the log of the current run, at Prefect's log level.

    `PREFECT_LOGGING_EXTRA_LOGGERS` has the same purpose, but a worker reads it before it imports
    egparse. A logger that already has a handler, from that variable or an earlier call, is skipped.
    """
    handler = APILogHandler()
    # The handler emits a warning for a record without a run context, as from a background thread.
    handler.addFilter(lambda _: FlowRunContext.get() is not None)
    for name in PACKAGE_LOGGER_NAMES:
        package_logger = logging.getLogger(name)
        if not package_logger.handlers:
            package_logger.addHandler(handler)
            package_logger.setLevel(get_logger().getEffectiveLevel())
