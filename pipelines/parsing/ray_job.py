"""The Ray Data job: streams chunks of images through a pool of inference actors into staging files.

The graph has two forms:

- On CPUs, the actors reserve every core, so each actor fetches, decodes, infers and writes.
- On GPUs, the stages are separate: CPU tasks fetch and decode, one actor per GPU infers, and CPU tasks
  write.

Each chunk is one Ray Data block with a single row, the pickled pair (chunk id, payload). Ray therefore
never splits or merges chunks, and retries a chunk as a whole.

The pool starts with the actors that fit on the running nodes. While chunks are waiting, Ray Data adds
actors on nodes that join, and asks the cluster's autoscaler for more nodes.
"""

import logging
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data

from egmodel.errors import EgparseError
from pipelines.cluster.base import NO_PROGRESS_TIMEOUT_SECONDS
from pipelines.cluster.resources import get_gpu_count, size_cpu_pool, size_gpu_pool, validate_paths_exist
from pipelines.cluster.watchdog import start_watchdog
from pipelines.parsing.chunking import CPU_CHUNK_SIZE, GPU_CHUNK_SIZE, split_into_chunks
from pipelines.parsing.fetching import ImageRecord
from pipelines.parsing.job_config import ParseJobConfig
from pipelines.parsing.stages import ChunkStages
from pipelines.parsing.worker import CONCURRENT_CHUNK_COUNT, InferenceWorker, pause_garbage_collection
from pipelines.storage import StoragePath, resolve_path
from pipelines.storage.arrow_ipc import deserialize_table, serialize_table
from pipelines.tables.state import TableState

logger = logging.getLogger(__name__)

MAX_START_FAILURES_PER_ACTOR = 3
# The pool grows when this fraction of its call slots is in use. Ray's default, 1.75, requires chunks
# that are queued in the actors, where they would be unavailable to an actor that starts later.
UPSCALING_UTILIZATION = 0.9
# Options of `map_batches` that pass exactly one chunk to each call.
SINGLE_CHUNK_OPTIONS: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}


def _pack_chunk(chunk_id: int, payload: Any) -> pa.Table:
    pickled_chunk = pickle.dumps((chunk_id, payload))
    return pa.table({"chunk": pa.array([pickled_chunk], pa.large_binary())})


def _unpack_chunk(block: pa.Table) -> tuple[int, Any]:
    return pickle.loads(block["chunk"][0].as_py())


def _apply_to_chunk(stage: Callable[[int, Any], Any], block: pa.Table) -> pa.Table:
    """Replace the payload of a block with `stage(chunk_id, payload)`.

    An `EgparseError` becomes the payload and bypasses the later stages. If it were raised here, Ray
    would drop its message.
    """
    chunk_id, payload = _unpack_chunk(block)
    if isinstance(payload, EgparseError):
        return block
    try:
        return _pack_chunk(chunk_id, stage(chunk_id, payload))
    except EgparseError as error:
        return _pack_chunk(chunk_id, error)


def _deserialize_rows(job_config: ParseJobConfig, serialized_rows: bytes) -> list[dict[str, Any]]:
    """Return the rows of a chunk, after checking that this node can access their local paths."""
    validate_paths_exist(job_config.output, *job_config.local_image_directories)
    return deserialize_table(serialized_rows).to_pylist()


def _load_chunk(stages: ChunkStages, chunk_id: int, serialized_rows: bytes) -> list[ImageRecord]:
    return stages.load_chunk(chunk_id, _deserialize_rows(stages.job_config, serialized_rows))


class InferenceActor:
    """A Ray Data actor that holds one copy of the model.

    Args:
        stages: The stages of the job.
        device: "cpu" or "cuda".
        thread_count: The number of torch intra-op threads.
        use_separate_stages: If true, the actor only infers. Otherwise it also loads and writes.
    """

    def __init__(
        self, stages: ChunkStages, device: str, thread_count: int, use_separate_stages: bool
    ) -> None:
        self.job_config = stages.job_config
        self.use_separate_stages = use_separate_stages
        # Ray restarts an actor whose constructor raises, so the first call returns the error instead.
        self.startup_error: EgparseError | None = None
        with pause_garbage_collection():
            import torch

            torch.set_num_threads(thread_count)
            try:
                validate_paths_exist(stages.job_config.output)
                self.worker = InferenceWorker(stages, device)
            except EgparseError as error:
                self.startup_error = EgparseError(str(error))
            except Exception as error:
                self.startup_error = EgparseError(f"An inference actor failed to start: {error!r}")

    def __call__(self, block: pa.Table) -> pa.Table:
        """Process the chunk in `block`."""
        if self.startup_error is not None:
            return _pack_chunk(0, self.startup_error)
        stage = self._infer_chunk if self.use_separate_stages else self._process_chunk
        return _apply_to_chunk(stage, block)

    def _infer_chunk(self, chunk_id: int, records: list[ImageRecord]) -> list[ImageRecord]:
        return self.worker.infer_chunk(records)

    def _process_chunk(self, chunk_id: int, serialized_rows: bytes) -> None:
        self.worker.process_chunk(chunk_id, _deserialize_rows(self.job_config, serialized_rows))


def run_inference(
    job_config: ParseJobConfig, pending_images: pa.Table, *, use_gpu: bool, use_separate_stages: bool
) -> None:
    """Parse images on the connected Ray cluster, and write one staging file per chunk.

    Args:
        job_config: The job's parameters.
        pending_images: `image_id`, `uri` and `shard` of each image to parse.
        use_gpu: Whether inference runs on GPUs.
        use_separate_stages: Load and write in Ray tasks instead of in the actors.

    Raises:
        EgparseError: An actor failed to start, or a worker cannot access the output directory.
    """
    image_count = len(pending_images)
    device = "cuda" if use_gpu else "cpu"
    max_chunk_size = GPU_CHUNK_SIZE if use_gpu else CPU_CHUNK_SIZE
    size_pool = size_gpu_pool if use_gpu else size_cpu_pool
    pool_size = size_pool(image_count, job_config.max_workers)
    logger.info("Starting inference actors on %s: %s", device, pool_size)

    data_context = ray.data.DataContext.get_current()
    data_context.enable_progress_bars = False
    data_context.max_consecutive_actor_init_deaths = (
        MAX_START_FAILURES_PER_ACTOR * pool_size.initial_actor_count
    )
    data_context.autoscaling_config.actor_pool_util_upscaling_threshold = UPSCALING_UTILIZATION
    data_context.execution_no_progress_timeout_s = NO_PROGRESS_TIMEOUT_SECONDS

    # The id of a chunk is the index of its first image.
    blocks = [
        _pack_chunk(row_slice.start, serialize_table(pending_images[row_slice]))
        for row_slice in split_into_chunks(image_count, pool_size.initial_actor_count, max_chunk_size)
    ]
    actor_pool = ray.data.ActorPoolStrategy(
        min_size=1,
        max_size=pool_size.max_actor_count,
        initial_size=pool_size.initial_actor_count,
        max_concurrent_calls_per_actor=1 if use_separate_stages else CONCURRENT_CHUNK_COUNT,
        max_tasks_in_flight_per_actor=CONCURRENT_CHUNK_COUNT,
        enable_true_multi_threading=not use_separate_stages,
    )
    stages = ChunkStages(job_config, job_config.load_checkpoint().config)

    dataset = ray.data.from_blocks(blocks)
    if use_separate_stages:
        dataset = _add_task_stage(dataset, partial(_load_chunk, stages))
    dataset = dataset.map_batches(
        InferenceActor,
        fn_constructor_args=(stages, device, pool_size.threads_per_actor, use_separate_stages),
        compute=actor_pool,
        # With separate stages, actors that reserved CPUs could starve the load and write tasks.
        num_cpus=0 if use_separate_stages else pool_size.threads_per_actor,
        num_gpus=int(use_gpu),
        **SINGLE_CHUNK_OPTIONS,
    )
    if use_separate_stages:
        dataset = _add_task_stage(dataset, stages.write_chunk)

    for payload in _iter_payloads(dataset):
        if isinstance(payload, EgparseError):
            raise payload


def _add_task_stage(dataset: ray.data.Dataset, stage: Callable[[int, Any], Any]) -> ray.data.Dataset:
    return dataset.map_batches(partial(_apply_to_chunk, stage), num_cpus=1, **SINGLE_CHUNK_OPTIONS)


def _iter_payloads(dataset: ray.data.Dataset) -> Iterator[Any]:
    """Execute the graph, and yield the final payload of each chunk as it completes."""
    for bundle in dataset.iter_internal_ref_bundles():
        for block in ray.get(list(bundle.block_refs)):
            _, payload = _unpack_chunk(block)
            yield payload


def main(config_file: StoragePath) -> None:
    """Run the job. `pipelines.cluster.driver` calls this once Ray is initialized.

    Args:
        config_file: The file that `ParseJobConfig.write` returned.
    """
    job_config = ParseJobConfig.read(config_file)
    output = resolve_path(job_config.output)
    start_watchdog(lambda: TableState.read(output).is_held_by(job_config.run_id))
    use_gpu = get_gpu_count(job_config.device) > 0
    pending_images = deserialize_table(job_config.pending_images_file.read())
    run_inference(job_config, pending_images, use_gpu=use_gpu, use_separate_stages=use_gpu)
