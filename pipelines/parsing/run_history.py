"""Records the start and the outcome of a parse run in the `runs` table."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from egmodel.errors import EgparseError
from pipelines.parsing.config import ParseConfig
from pipelines.parsing.summary import RunSummary
from pipelines.tables.runs import record_run
from pipelines.tables.schema import RunOutcome
from pipelines.tables.writer import TableWriter


class RunRecorder:
    """Builds the `runs` row of one run, whose duration starts with this object.

    Args:
        config: The user's options.
        run_id: The id of the run.
        source_url: The canonical URL of the source.

    Attributes:
        summary: The run's statistics so far, or None until it has a plan.
    """

    def __init__(self, config: ParseConfig, run_id: str, source_url: str) -> None:
        self.summary: RunSummary | None = None
        self._max_failure_share = config.max_failure_share
        self._start_time = time.monotonic()
        self._start_columns = {
            "run_id": run_id,
            "started_at": datetime.now(UTC),
            "source": source_url,
            "settings_id": config.settings_id,
        }

    @property
    def elapsed_seconds(self) -> float:
        """The wall-clock time since the start of the run."""
        return time.monotonic() - self._start_time

    @contextmanager
    def track_run(self, writer: TableWriter) -> Iterator[None]:
        """Write the row as `running` on entry, and with the run's outcome on exit."""
        record_run(writer, self._start_columns | {"outcome": RunOutcome.RUNNING})
        try:
            yield
        except BaseException as error:
            # If the row cannot be written, the next run marks it `interrupted`.
            with suppress(EgparseError):
                record_run(writer, self.build_row(error))
            raise
        record_run(writer, self.build_row())

    def build_row(self, error: BaseException | None = None) -> dict[str, Any]:
        """Return the row of a run that has ended.

        Args:
            error: The exception that ended the run, if any. A run without one has also failed if too
                many images failed.
        """
        row = self._start_columns | {"duration_seconds": self.elapsed_seconds}
        if self.summary is not None:
            row |= self.summary.get_run_columns()

        if error is None:
            message = self.summary.get_failure_reason(self._max_failure_share) if self.summary else None
        elif isinstance(error, Exception):
            message = str(error) if isinstance(error, EgparseError) else repr(error)
            # A path that is not UTF-8 has surrogates, which Arrow cannot store.
            message = message.encode(errors="backslashreplace").decode()
        else:  # KeyboardInterrupt, or the exception that a SIGTERM handler raises
            return row | {"outcome": RunOutcome.INTERRUPTED, "error": None}
        return row | {"outcome": RunOutcome.FAILED if message else RunOutcome.SUCCEEDED, "error": message}
