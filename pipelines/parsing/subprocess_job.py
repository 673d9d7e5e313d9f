"""Runs a small parse job in one process, with the stages of the Ray job but without starting Ray.

If an image crashes the process, `pipelines.cluster.local_job.SubprocessJob` restarts it. It resumes at the
first incomplete chunk, where `CrashTracker` identifies that image, as it does on Ray.
"""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipelines.cluster.base import PROGRESS_FILENAME
from pipelines.parsing.job_config import ParseJobConfig
from pipelines.parsing.stages import ChunkStages
from pipelines.parsing.worker import CONCURRENT_CHUNK_COUNT, InferenceWorker, pause_garbage_collection
from pipelines.storage import StoragePath, resolve_path
from pipelines.storage.arrow_ipc import deserialize_table

logger = logging.getLogger(__name__)

CHUNK_SIZE = 8  # images
# The limit on torch's intra-op threads if `max_workers` is unset. More do not speed up a batch of one image.
DEFAULT_MAX_THREAD_COUNT = 8


def main(config_file: StoragePath) -> None:
    """Run the job, or resume it after a crash. `pipelines.cluster.driver` calls this.

    Args:
        config_file: The file that `ParseJobConfig.write` returned.
    """
    job_config = ParseJobConfig.read(config_file)
    with pause_garbage_collection():
        worker = _create_worker(job_config)
    rows = deserialize_table(job_config.pending_images_file.read()).to_pylist()

    def process_chunk(start_index: int) -> int:
        """Process the chunk at `start_index`, which is also its id, and return the next start index."""
        worker.process_chunk(start_index, rows[start_index : start_index + CHUNK_SIZE])
        return start_index + CHUNK_SIZE

    # The file holds the index of the first image of the first incomplete chunk.
    progress_file = resolve_path(Path.cwd() / PROGRESS_FILENAME)
    if not progress_file.exists():
        progress_file.write(b"0")
    chunk_starts = range(int(progress_file.read()), len(rows), CHUNK_SIZE)
    with ThreadPoolExecutor(CONCURRENT_CHUNK_COUNT) as executor:
        for next_start_index in executor.map(process_chunk, chunk_starts):
            progress_file.write(str(next_start_index).encode())


def _create_worker(job_config: ParseJobConfig) -> InferenceWorker:
    import torch

    from egmodel.devices import get_cuda_unavailable_reason

    torch.set_num_threads(min(torch.get_num_threads(), job_config.max_workers or DEFAULT_MAX_THREAD_COUNT))
    has_nvidia_driver = shutil.which("nvidia-smi") is not None
    if job_config.device == "auto" and has_nvidia_driver and (reason := get_cuda_unavailable_reason()):
        logger.warning("Running on the CPU, because torch cannot use the GPU: %s.", reason)
    return InferenceWorker(ChunkStages(job_config, job_config.load_checkpoint().config), job_config.device)
