"""Job submission from the coordinator process. Importing this module does not import Ray."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from egmodel.errors import EgparseError
from pipelines.cluster.base import LOCAL_ADDRESS, Job
from pipelines.cluster.local_job import LocalJob, SubprocessJob
from pipelines.cluster.remote_job import RemoteJob
from pipelines.storage import StoragePath, validate_url

logger = logging.getLogger(__name__)


def validate_ray_address(address: str | None) -> None:
    """Check the format of a cluster address, without connecting to it.

    Args:
        address: The URL of a Ray Jobs API, or "local" or None for this machine.

    Raises:
        EgparseError: `address` contains credentials or is not an HTTP(S) URL.
    """
    if address is None or address == LOCAL_ADDRESS:
        return
    validate_url(address)
    if not address.startswith(("http://", "https://")):
        raise EgparseError(
            f"{address} is not the address of Ray's Jobs API. Pass a URL such as http://host:8265, or local."
        )


@contextmanager
def submit_job(
    module: str,
    config_file: StoragePath,
    *,
    address: str | None,
    run_id: str,
    on_log_line: Callable[[str], None],
    use_ray: bool = True,
) -> Iterator[Job]:
    """Run `module.main(config_file)` in a driver process, and stop the job when the context exits.

    Args:
        module: The importable name of the job's module.
        config_file: The job's configuration, which every node must be able to read.
        address: The URL of a Ray Jobs API, or "local" or None to start a local cluster for this job.
        run_id: The id of the run, which becomes part of the job id.
        on_log_line: Called by `Job.is_running` with each new log line.
        use_ray: If false, `address` is ignored and the module runs as a `SubprocessJob`.

    Yields:
        The job. The caller polls `Job.is_running` to receive its log and its errors.

    Raises:
        EgparseError: The cluster at `address` is unreachable or rejects the job.
    """
    # Ray rejects a job id that it has seen, and a retried Prefect flow run keeps its `run_id`.
    job_id = f"egparse-{run_id}-{secrets.token_hex(2)}"
    job: Job
    if not use_ray:
        job = SubprocessJob(module, config_file, job_id=job_id, on_log_line=on_log_line)
    elif address and address != LOCAL_ADDRESS:
        job = RemoteJob(module, config_file, job_id=job_id, on_log_line=on_log_line, address=address)
    else:
        job = LocalJob(module, config_file, job_id=job_id, on_log_line=on_log_line)
    try:
        logger.info("Submitted job %s (address=%s, use_ray=%s)", job_id, address, use_ray)
        yield job
        job.wait_for_shutdown()
    finally:
        job.stop()
