"""The interface through which a long-running step reports progress to its caller."""

from collections.abc import Iterable, Iterator
from typing import Protocol


class ProgressReporter(Protocol):
    """Receives progress updates and Ray job logs. The CLI and the Prefect flows each implement it."""

    def report_progress(self, phase: str, completed: int, total: int) -> None:
        """Report the progress of one phase. Consecutive calls may repeat the same values.

        Args:
            phase: The display name of the phase, such as "Parsing".
            completed: The number of work units finished so far.
            total: The number of work units in the phase.
        """

    def report_log_line(self, line: str) -> None:
        """Report one line of a Ray job's log.

        Args:
            line: The line, without its line terminator.
        """


class NullProgressReporter:
    """A `ProgressReporter` that discards every report."""

    def report_progress(self, phase: str, completed: int, total: int) -> None:
        """Discard a progress update."""

    def report_log_line(self, line: str) -> None:
        """Discard a log line."""


def track_progress[T](values: Iterable[T], reporter: ProgressReporter, phase: str, total: int) -> Iterator[T]:
    """Iterate over `values`, and report progress after the caller has processed each one.

    Args:
        values: The work units.
        reporter: The receiver of the updates.
        phase: The display name of the phase.
        total: The number of elements in `values`.

    Yields:
        The elements of `values`, unchanged.
    """
    for completed, value in enumerate(values, start=1):
        yield value
        reporter.report_progress(phase, completed, total)
