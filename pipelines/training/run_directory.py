"""The directory through which the coordinator process and a training job exchange data.

The coordinator writes the inputs. The job writes its progress, its trainer state and its result. The
directory is named after a hash of the inputs and is deleted only after the whole run has succeeded,
so rerunning an interrupted command resumes from the last trainer state or reuses the result.
"""

import ast
import hashlib
import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from egmodel.data.annotations import Annotation
from egmodel.data.samples import Sample
from pipelines.cluster.job_client import submit_job
from pipelines.progress import ProgressReporter
from pipelines.registry.model_card import CurvePoint
from pipelines.storage import NotFoundError, StoragePath
from pipelines.storage.arrow_ipc import deserialize_table, serialize_table
from pipelines.storage.lease import Lease, LeaseState
from pipelines.training.config import TrainJobConfig, serialize_job_config

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1

# Written by the coordinator.
JOB_CONFIG_FILENAME = "job_config.json"
TRAIN_SAMPLES_FILENAME = "train.arrow"
VAL_SAMPLES_FILENAME = "val.arrow"
ANNOTATIONS_FILENAME = "annotations.arrow"
OUTLINE_MODEL_FILENAME = "outline_model.safetensors"  # a remote cluster has no bundled model
INITIAL_WEIGHTS_FILENAME = "initial_weights.safetensors"

# Written by the job.
PROGRESS_FILENAME = "progress.json"
TRAINER_STATE_FILENAME = "state.safetensors"
RESULT_FILENAME = "result"


@dataclass(kw_only=True)
class JobProgress:
    """The content of the progress file.

    Attributes:
        phase: The label of the progress bar, or "" before the first report.
        completed_count: The steps or images of `phase` that are complete.
        total_count: All steps or images of `phase`.
        curve: The training curve so far.
        recipe: The effective recipe, for the model card.
        resumed_at_step: The step at which the latest attempt started.
        weight_digests: A hash of each worker's final weights. They are equal if the workers stayed in sync.
    """

    phase: str = ""
    completed_count: int = 0
    total_count: int = 0
    curve: list[CurvePoint] = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=dict)
    resumed_at_step: int = 0
    weight_digests: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class JobOutput:
    """The result of a job (a checkpoint, or serialized samples) and its final progress."""

    result: bytes
    progress: JobProgress


@contextmanager
def run_training_job(
    job_config: TrainJobConfig,
    input_files: dict[str, bytes],
    *,
    base_directory: StoragePath,
    ray_address: str | None,
    run_id: str,
    reporter: ProgressReporter,
) -> Iterator[JobOutput]:
    """Run a training job to completion, unless an earlier run left its result.

    The lease on the run directory is held until the `with` block ends. The directory is deleted only
    if the block raises no exception.

    Args:
        job_config: What to train.
        input_files: The content of the job's input files, by filename.
        base_directory: The directory that contains `_runs/`.
        ray_address: The Jobs API of a Ray cluster, or None to start a local cluster.
        run_id: The owner of the lease.
        reporter: Receives the job's progress and log lines.

    Yields:
        The output of the job.

    Raises:
        EgparseError: The job failed, or another run holds the lease.
    """
    directory = base_directory / "_runs" / _hash_job(job_config, input_files)
    result_path = directory / RESULT_FILENAME
    with Lease(directory, run_id, LeaseState):
        if result_path.exists():
            logger.info("Reusing the result of the %s job in %s", job_config.kind, directory)
        else:
            logger.info("Starting the %s job in %s", job_config.kind, directory)
            for filename, data in input_files.items():
                (directory / filename).write(data)
            (directory / JOB_CONFIG_FILENAME).write(serialize_job_config(job_config))
            _submit_and_wait(directory, ray_address, f"{run_id}-{job_config.kind}", reporter)
        yield JobOutput(result_path.read(), read_progress(directory))
    directory.delete_recursive()


def _hash_job(job_config: TrainJobConfig, input_files: dict[str, bytes]) -> str:
    """Hash everything that defines a job except its device, so that it can resume on another one."""
    digest = hashlib.sha256(serialize_job_config(replace(job_config, device="auto")))
    for data in input_files.values():
        digest.update(data)
    return digest.hexdigest()[:16]


def _submit_and_wait(
    directory: StoragePath, ray_address: str | None, job_name: str, reporter: ProgressReporter
) -> None:
    with submit_job(
        "pipelines.training.ray_job",
        directory / JOB_CONFIG_FILENAME,
        address=ray_address,
        run_id=job_name,
        on_log_line=reporter.report_log_line,
    ) as job:
        while job.is_running():
            time.sleep(POLL_INTERVAL_SECONDS)
            progress = read_progress(directory)
            if progress.phase:
                reporter.report_progress(progress.phase, progress.completed_count, progress.total_count)


def read_progress(directory: StoragePath) -> JobProgress:
    """Return the progress stored in a run directory, or an empty one if there is none yet."""
    try:
        return JobProgress(**json.loads((directory / PROGRESS_FILENAME).read()))
    except NotFoundError:
        return JobProgress()


def serialize_samples(samples: list[Sample]) -> bytes:
    """Return `samples`, which have no area constraints, as Arrow IPC."""
    return _serialize_records(samples)


def deserialize_samples(data: bytes) -> list[Sample]:
    """The inverse of `serialize_samples`."""
    return [Sample(**fields) for fields in _deserialize_records(data)]


def serialize_annotations(annotations: list[Annotation]) -> bytes:
    """Return `annotations` as Arrow IPC."""
    return _serialize_records(annotations)


def deserialize_annotations(data: bytes) -> list[Annotation]:
    """The inverse of `serialize_annotations`."""
    return [Annotation(**fields) for fields in _deserialize_records(data)]


def _serialize_records(records: list[Sample] | list[Annotation]) -> bytes:
    """Store the bytes fields as columns, and the others, which are plain literals, as their text."""
    rows = [
        {name: value if isinstance(value, bytes) else repr(value) for name, value in vars(record).items()}
        for record in records
    ]
    return serialize_table(pa.Table.from_pylist(rows))


def _deserialize_records(data: bytes) -> list[dict[str, Any]]:
    return [
        {name: value if isinstance(value, bytes) else ast.literal_eval(value) for name, value in row.items()}
        for row in deserialize_table(data).to_pylist()
    ]
