"""Progress bars on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TimeRemainingColumn,
)
from rich.text import Text

from pipelines.progress import ProgressReporter

# The interval between progress lines when standard error is a file or a pipe.
LOG_INTERVAL_SECONDS = 60


class ThroughputColumn(ProgressColumn):
    """Shows the units completed per second."""

    def render(self, task: Task) -> Text:
        return Text(f"{task.speed:,.1f}/s" if task.speed else "")


class TerminalProgressReporter(ProgressReporter):
    """Shows one bar for each phase in `display`."""

    def __init__(self, display: Progress) -> None:
        self._display = display
        self._task_ids: dict[str, TaskID] = {}
        self._last_log_time = time.monotonic()

    def report_progress(self, phase: str, completed: int, total: int) -> None:
        """Update the bar of `phase`, which the first call for that phase creates."""
        if phase not in self._task_ids:
            self._task_ids[phase] = self._display.add_task(phase, total=total, completed=completed)
            self._display.start()
        task_id = self._task_ids[phase]
        self._display.update(task_id, completed=completed)

        # On a non-interactive console, rich prints nothing until the display stops.
        console = self._display.console
        if not console.is_interactive and time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS:
            console.print(self._display.make_tasks_table([self._display.tasks[task_id]]))
            self._last_log_time = time.monotonic()

    def report_log_line(self, line: str) -> None:
        """Discard a line of a Ray job's output. The error of a failed job quotes its last line."""


@contextmanager
def open_progress_reporter() -> Iterator[ProgressReporter]:
    """Yield a reporter whose bars show the count, the throughput and the remaining time of each phase."""
    display = Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        ThroughputColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=2,
        speed_estimate_period=90,
        redirect_stdout=False,
    )
    try:
        yield TerminalProgressReporter(display)
    finally:
        if display.live.is_started:
            display.stop()
