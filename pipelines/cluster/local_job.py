"""Jobs whose driver is a subprocess: with its own single-node Ray cluster, or without Ray."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from pipelines.cluster.base import (
    ADDRESS_VARIABLES,
    DRIVER_ARGUMENTS,
    NO_PROGRESS_TIMEOUT_SECONDS,
    PACKAGE_ROOT,
    PROGRESS_FILENAME,
    RAY_ENVIRONMENT,
    Job,
    JobState,
    JobStatus,
)
from pipelines.storage import StoragePath

logger = logging.getLogger(__name__)

LOCAL_CLUSTER_ENVIRONMENT = RAY_ENVIRONMENT | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds every port to loopback, also on Linux
    # The cluster has no dashboard, so nothing would read Ray's metrics and task events.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # By default glibc unmaps each large tensor when it is freed, so the next one causes page faults.
    "MALLOC_MMAP_THRESHOLD_": str(2**28),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}

MAX_STARTUP_RESTARTS = 2
# Enough for `CrashTracker` to isolate every image of the two chunks that are in flight.
MAX_RESTARTS_WITHOUT_PROGRESS = 50


class LocalJob(Job):
    """Starts the driver as the leader of a new POSIX session, which all Ray processes inherit.

    The driver's standard input is a pipe from this process. If this process is killed, the driver
    reads end-of-file and kills the session.

    Args:
        module: The importable name of the job's module.
        config_file: The argument of the module's `main`.
        job_id: The id for error messages.
        on_log_line: Called by `is_running` with each new log line.
    """

    driver_mode = "local"

    def __init__(
        self, module: str, config_file: StoragePath, *, job_id: str, on_log_line: Callable[[str], None]
    ) -> None:
        super().__init__(job_id, on_log_line)
        # Ray creates Unix sockets here, and $TMPDIR could exceed their path length limit.
        self._temporary_directory = Path(tempfile.mkdtemp(prefix="egparse-", dir="/tmp"))
        self._log_path = self._temporary_directory / "log"
        self._driver_arguments = [*DRIVER_ARGUMENTS, module, config_file.url, "--mode", self.driver_mode]
        self._process = self._start_driver()
        self._log_reader = open(self._log_path, errors="replace")  # noqa: SIM115 (closed by `stop`)

    def poll_status(self) -> JobStatus:
        # The exit code is read first, so that the log of a finished driver is complete.
        exit_code = self._process.poll()
        log_lines = self._log_reader.read().splitlines()
        if exit_code is None:
            return JobStatus(JobState.RUNNING, log_lines)
        if exit_code == 0:
            return JobStatus(JobState.SUCCEEDED, log_lines)
        return JobStatus(JobState.FAILED, log_lines, f"ended with status {exit_code}")

    def wait_for_shutdown(self) -> None:
        """Return immediately: the cluster is discarded with the job."""

    def stop(self) -> None:
        self._kill_driver()
        self._log_reader.close()
        shutil.rmtree(self._temporary_directory, ignore_errors=True)

    def _start_driver(self) -> subprocess.Popen[bytes]:
        python_paths = filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE_ROOT)])
        environment = {name: value for name, value in os.environ.items() if name not in ADDRESS_VARIABLES}
        environment |= LOCAL_CLUSTER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(python_paths)}
        with open(self._log_path, "ab") as log_writer:
            return subprocess.Popen(
                [sys.executable, *self._driver_arguments],
                stdin=subprocess.PIPE,
                stdout=log_writer,
                stderr=subprocess.STDOUT,
                cwd=self._temporary_directory,
                env=environment,
                start_new_session=True,
            )

    def _kill_driver(self) -> None:
        kill_session(self._process.pid)
        self._process.communicate()


class SubprocessJob(LocalJob):
    """A local job without Ray. Like a Ray actor, its process is restarted if a signal kills it.

    The job's module creates `PROGRESS_FILENAME` in the working directory once it has started, changes its
    content after each unit of work, and resumes from it.
    """

    driver_mode = "subprocess"

    def __init__(
        self, module: str, config_file: StoragePath, *, job_id: str, on_log_line: Callable[[str], None]
    ) -> None:
        super().__init__(module, config_file, job_id=job_id, on_log_line=on_log_line)
        self._record_progress(None)

    def poll_status(self) -> JobStatus:
        status = super().poll_status()
        with suppress(FileNotFoundError):
            progress = (self._temporary_directory / PROGRESS_FILENAME).read_bytes()
            if progress != self._progress:
                self._record_progress(progress)

        is_killed = status.state is JobState.FAILED and self._process.returncode < 0
        max_restarts = MAX_STARTUP_RESTARTS if self._progress is None else MAX_RESTARTS_WITHOUT_PROGRESS
        if is_killed and self._restart_count < max_restarts:
            logger.info("Restarting job %s, which %s", self.job_id, status.failure_reason)
            self._restart_count += 1
            self._kill_driver()
            self._process = self._start_driver()
            return JobStatus(JobState.RUNNING, status.log_lines)
        if status.state is JobState.RUNNING and time.monotonic() > self._progress_deadline:
            failure_reason = f"made no progress for {NO_PROGRESS_TIMEOUT_SECONDS} s"
            return JobStatus(JobState.FAILED, status.log_lines, failure_reason)
        return status

    def _record_progress(self, progress: bytes | None) -> None:
        self._progress = progress
        self._progress_deadline = time.monotonic() + NO_PROGRESS_TIMEOUT_SECONDS
        self._restart_count = 0


def kill_session(session_id: int) -> None:
    """Send SIGKILL to every process in a POSIX session, except the calling process.

    `os.killpg` is insufficient, because Ray workers create their own process groups. The scan repeats
    until it finds no new process, because a process can fork between the scan and its signal.

    Args:
        session_id: The PID of the session leader.
    """
    handled_pids = {os.getpid()}
    while new_pids := _list_session_pids(session_id) - handled_pids:
        for pid in new_pids:
            with suppress(OSError):  # the process has exited
                os.kill(pid, signal.SIGKILL)
        handled_pids |= new_pids


def _list_session_pids(session_id: int) -> set[int]:
    session_pids = set()
    for pid in psutil.pids():
        with suppress(OSError):  # the process has exited
            if os.getsid(pid) == session_id:
                session_pids.add(pid)
    return session_pids
