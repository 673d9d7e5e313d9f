"""The Ray driver of a training job: it sizes the workers and runs Ray Train's TorchTrainer."""

import logging
import tempfile
from collections.abc import Callable
from typing import Any

import ray.train
from ray.train.torch import TorchTrainer, get_device

from egmodel.errors import EgparseError
from pipelines.cluster.base import NO_PROGRESS_TIMEOUT_SECONDS
from pipelines.cluster.resources import get_cpus_per_worker, get_gpu_count, validate_paths_exist
from pipelines.cluster.watchdog import start_watchdog
from pipelines.storage import StoragePath, resolve_path
from pipelines.storage.lease import LeaseState
from pipelines.training.config import deserialize_job_config

logger = logging.getLogger(__name__)

# The workers are restarted this many times. They resume from the last trainer state.
MAX_WORKER_FAILURES = 3
# Ray Train waits 60 s for the workers' resources, and by default repeats that without limit.
MAX_START_FAILURES = NO_PROGRESS_TIMEOUT_SECONDS // 60


def main(job_config_path: StoragePath) -> None:
    """Run the job that `job_config_path` describes. `pipelines.cluster.driver` calls this.

    Args:
        job_config_path: The job configuration file in a run directory.

    Raises:
        EgparseError: The cluster has too few resources, or a worker raised an EgparseError.
    """
    directory = resolve_path(job_config_path.url.rpartition("/")[0])
    job_config = deserialize_job_config(job_config_path.read())
    _start_lease_watchdog(directory)

    gpu_count = get_gpu_count(job_config.device)
    if 0 < gpu_count < job_config.workers:
        raise EgparseError(
            f"workers is {job_config.workers} and each worker needs a GPU, but the Ray cluster has at most "
            f"{gpu_count}. Use fewer workers."
        )
    use_gpu = gpu_count > 0
    cpu_count = get_cpus_per_worker(job_config.workers, use_gpu=use_gpu)
    logger.info("Starting %d workers with %g CPUs each (use_gpu=%s)", job_config.workers, cpu_count, use_gpu)

    scaling_config = ray.train.ScalingConfig(
        num_workers=job_config.workers,
        use_gpu=use_gpu,
        resources_per_worker={"CPU": cpu_count, "GPU": int(use_gpu)},
    )
    worker_config = {"directory": directory, "job_config": job_config, "cpu_count": cpu_count}
    run_workers(_train_loop_per_worker, worker_config, scaling_config)


def run_workers(
    worker_function: Callable[[dict[str, Any]], None],
    worker_config: dict[str, Any],
    scaling_config: ray.train.ScalingConfig,
) -> None:
    """Call `worker_function(worker_config)` on every rank, and restart all ranks if one of them fails.

    A rank must raise its error: if it returned, Ray Train would wait for the others, which block in their
    next collective operation. The restarts happen here, because Ray Train's own would also repeat an
    `EgparseError`, which is permanent.

    Raises:
        EgparseError: A rank raised it, or the cluster did not provide the workers in time.
    """
    # mypy sees the first version of FailureConfig, which Ray replaces at import time.
    failure_config = ray.train.FailureConfig(  # type: ignore[call-arg]
        max_failures=0,
        controller_failure_limit=MAX_START_FAILURES,
        max_preemption_failures=MAX_START_FAILURES,
    )
    for failure_count in range(MAX_WORKER_FAILURES + 1):
        # Ray Train requires a storage path, but the workers write only to the run directory.
        with tempfile.TemporaryDirectory() as temporary_directory:
            trainer = TorchTrainer(
                worker_function,
                train_loop_config=worker_config,
                scaling_config=scaling_config,
                run_config=ray.train.RunConfig(
                    storage_path=temporary_directory, failure_config=failure_config
                ),
            )
            try:
                trainer.fit()
                return
            except ray.train.WorkerGroupError as error:
                for worker_error in error.worker_failures.values():
                    if isinstance(worker_error, EgparseError):
                        raise worker_error from None
                if failure_count == MAX_WORKER_FAILURES:
                    raise
                logger.warning("Restarting the training workers, because one of them failed.")
            except ray.train.ControllerError as error:
                cause = str(error.controller_failure).strip().partition("\n")[0]
                raise EgparseError(f"Cannot run {scaling_config.num_workers} workers: {cause}") from None


def _start_lease_watchdog(directory: StoragePath) -> None:
    """Stop this job once the run that submitted it no longer holds the lease on `directory`."""
    owner = LeaseState.read(directory).owner
    start_watchdog(lambda: owner is not None and LeaseState.read(directory).is_held_by(owner.run_id))


def _train_loop_per_worker(config: dict[str, Any]) -> None:
    from pipelines.training.worker import run_worker  # only the workers need the models

    directory = config["directory"]
    validate_paths_exist(directory.url)
    run_worker(
        directory,
        config["job_config"],
        rank=ray.train.get_context().get_world_rank(),
        device=get_device(),
        cpu_count=max(int(config["cpu_count"]), 1),
    )
