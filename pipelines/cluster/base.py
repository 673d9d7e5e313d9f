"""The interface of a running job, and the log protocol between its driver and the coordinator.

The coordinator (the process that runs a command or flow) receives only the driver's log and exit
status. The driver prefixes the log lines that are addressed to the user.
"""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from egmodel.errors import EgparseError

logger = logging.getLogger(__name__)

ERROR_PREFIX = "egparse-error:"
WARNING_PREFIX = "egparse-warning:"
MAX_RETAINED_LOG_LINES = 200
# A job fails if it gets no node, or completes no chunk, for this long.
NO_PROGRESS_TIMEOUT_SECONDS = 900
# A job that runs without Ray updates this file in its working directory whenever it makes progress.
PROGRESS_FILENAME = "progress"

# The address that requests a temporary Ray cluster on this machine, however small the job is.
LOCAL_ADDRESS = "local"
# Ray prefers these environment variables to an explicit address.
ADDRESS_VARIABLES = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")

# -P keeps the working directory off sys.path.
DRIVER_ARGUMENTS = ("-P", "-m", "pipelines.cluster.driver")
# The directory that contains the `egmodel` and `pipelines` packages.
PACKAGE_ROOT = Path(__file__).parents[2]
RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, each worker would otherwise rebuild the virtual environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


class JobState(Enum):
    """The lifecycle state of a job. `RUNNING` includes a job that is waiting to start."""

    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()


@dataclass(frozen=True)
class JobStatus:
    """The result of polling a job.

    Attributes:
        state: The job's state.
        log_lines: The lines logged since the previous poll.
        failure_reason: For a failed job, a phrase such as "ended with status 1".
    """

    state: JobState
    log_lines: list[str]
    failure_reason: str = ""


class Job(ABC):
    """A submitted job.

    Args:
        job_id: The id that error messages and the Ray Jobs API use.
        on_log_line: Called by `is_running` with each new log line that is not blank or a warning.
    """

    def __init__(self, job_id: str, on_log_line: Callable[[str], None]) -> None:
        self.job_id = job_id
        self._on_log_line = on_log_line
        self._recent_log_lines: deque[str] = deque(maxlen=MAX_RETAINED_LOG_LINES)

    @abstractmethod
    def poll_status(self) -> JobStatus:
        """Return the job's state and its new log lines."""

    @abstractmethod
    def stop(self) -> None:
        """Terminate the job if it is running, with every process that it started."""

    @abstractmethod
    def wait_for_shutdown(self) -> None:
        """Let a job that has delivered all its results exit normally, if its cluster records that."""

    def is_running(self) -> bool:
        """Poll the job, forward its new log lines, and log its warnings in this process.

        Returns:
            True while the job is running, and False after it has succeeded.

        Raises:
            EgparseError: The job has failed.
        """
        status = self.poll_status()
        for line in status.log_lines:
            if line.startswith(WARNING_PREFIX):
                logger.warning("%s", line.removeprefix(WARNING_PREFIX).strip())
            elif line.strip():
                self._recent_log_lines.append(line)
                self._on_log_line(line)
        if status.state is JobState.FAILED:
            raise EgparseError(self._format_failure(status.failure_reason))
        return status.state is JobState.RUNNING

    def _format_failure(self, failure_reason: str) -> str:
        """Return the driver's own error message if it logged one, and otherwise a generic message."""
        for line in self._recent_log_lines:
            if ERROR_PREFIX in line:
                return line.partition(ERROR_PREFIX)[2].strip()
        last_line = self._recent_log_lines[-1] if self._recent_log_lines else ""
        return f"Job {self.job_id} {failure_reason}. Rerun the command to resume. Last log line: {last_line}"
