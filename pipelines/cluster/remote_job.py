"""A job on an existing cluster, submitted through the Ray Jobs API."""

import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import tenacity

from egmodel.checkpoint import BUNDLED_CHECKPOINT_PATH
from egmodel.errors import EgparseError
from pipelines.cluster.base import DRIVER_ARGUMENTS, PACKAGE_ROOT, RAY_ENVIRONMENT, Job, JobState, JobStatus
from pipelines.storage import StoragePath

if TYPE_CHECKING:
    from ray.job_submission import JobDetails

POLL_INTERVAL_SECONDS = 2
START_TIMEOUT_SECONDS = 900
SHUTDOWN_TIMEOUT_SECONDS = 30
STATUS_RETRY_TIMEOUT_SECONDS = 60


class RemoteJob(Job):
    """Uploads the source of `egmodel` and `pipelines` to a cluster, and submits the driver.

    Args:
        module: The importable name of the job's module.
        config_file: The argument of the module's `main`.
        job_id: The submission id, which must be new to the cluster.
        on_log_line: Called by `is_running` with each new log line.
        address: The URL of the Ray Jobs API.

    Raises:
        EgparseError: The cluster is unreachable or rejects the job.
    """

    def __init__(
        self,
        module: str,
        config_file: StoragePath,
        *,
        job_id: str,
        on_log_line: Callable[[str], None],
        address: str,
    ) -> None:
        super().__init__(job_id, on_log_line)
        os.environ |= RAY_ENVIRONMENT  # Ray reads these variables on import
        from pipelines.cluster.jobs_api import JobsApiClient

        for logger_name in ("ray", "ray.dashboard.modules.dashboard_sdk"):
            logging.getLogger(logger_name).setLevel(logging.ERROR)
        self._address = address
        self._log_offset = 0
        self._submit_time = time.monotonic()
        self._last_poll_time = self._submit_time
        runtime_environment = {
            "py_modules": [str(PACKAGE_ROOT / "egmodel"), str(PACKAGE_ROOT / "pipelines")],
            "excludes": [BUNDLED_CHECKPOINT_PATH.name, "__pycache__"],  # jobs read the model from storage
            "env_vars": RAY_ENVIRONMENT,
        }
        with self._translate_client_errors():
            self._client = JobsApiClient(address)
            self._client.submit_job(
                submission_id=job_id,
                entrypoint=shlex.join(["python", *DRIVER_ARGUMENTS, module, config_file.url]),
                runtime_env=runtime_environment,
            )

    def poll_status(self) -> JobStatus:
        if time.monotonic() - self._last_poll_time < POLL_INTERVAL_SECONDS:
            return JobStatus(JobState.RUNNING, [])
        with self._translate_client_errors():
            details, full_log = self._fetch_status()
        self._last_poll_time = time.monotonic()
        log_lines = full_log[self._log_offset :].splitlines()
        self._log_offset = len(full_log)

        elapsed_seconds = self._last_poll_time - self._submit_time
        if details.status == "PENDING" and elapsed_seconds > START_TIMEOUT_SECONDS:
            return JobStatus(JobState.FAILED, log_lines, f"did not start within {START_TIMEOUT_SECONDS} s")
        if not details.status.is_terminal():
            return JobStatus(JobState.RUNNING, log_lines)
        if details.status == "SUCCEEDED":
            return JobStatus(JobState.SUCCEEDED, log_lines)
        cause = (details.message or "").partition("\n")[0]
        return JobStatus(JobState.FAILED, log_lines, f"ended with status {details.status.value} ({cause})")

    def wait_for_shutdown(self) -> None:
        """Wait for the driver to exit, so that the cluster records SUCCEEDED and not STOPPED."""
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        with suppress(EgparseError):  # the results are complete, so a failure now is irrelevant
            while self.is_running() and time.monotonic() < deadline:
                time.sleep(POLL_INTERVAL_SECONDS)

    def stop(self) -> None:
        with suppress(Exception):  # if the cluster is unreachable, the driver's watchdog stops the job
            self._client.stop_job(self.job_id)

    @tenacity.retry(
        stop=tenacity.stop_after_delay(STATUS_RETRY_TIMEOUT_SECONDS),
        wait=tenacity.wait_exponential(max=10),
        reraise=True,
    )
    def _fetch_status(self) -> tuple["JobDetails", str]:
        """Return the job's details and its whole log."""
        details = self._client.get_job_info(self.job_id)
        full_log = self._client.get_job_logs(self.job_id)
        return details, full_log

    @contextmanager
    def _translate_client_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's exceptions have no common base class
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise EgparseError(
                f"Cannot use the Ray cluster at {self._address}: {cause}. Check the address, and "
                "RAY_AUTH_MODE and RAY_AUTH_TOKEN."
            ) from None
