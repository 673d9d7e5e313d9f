"""Device selection and worker sizing from the resources of the connected Ray cluster."""

import logging
import math
import os
import sys
from typing import NamedTuple

import ray

from egmodel.config import Device
from egmodel.errors import EgparseError
from pipelines.cluster.base import NO_PROGRESS_TIMEOUT_SECONDS

logger = logging.getLogger(__name__)

ACTOR_MEMORY_BYTES = 1.5 * 2**30
# Parsing fewer images than this takes less time than starting another actor.
MIN_IMAGES_PER_CPU_ACTOR = 16
MIN_IMAGES_PER_GPU_ACTOR = 128
# The most threads that an actor gets merely because CPUs would otherwise be idle.
MAX_USEFUL_THREADS_PER_ACTOR = 4
MAX_CPUS_PER_GPU_WORKER = 16


class ActorPoolSize(NamedTuple):
    """The size of a pool of inference actors.

    Attributes:
        initial_actor_count: The number of actors to start on the running nodes.
        max_actor_count: The number up to which the pool grows if nodes join.
        threads_per_actor: The number of torch threads of each actor.
    """

    initial_actor_count: int
    max_actor_count: int
    threads_per_actor: int


def get_gpu_count(device: Device) -> int:
    """Return the number of GPUs that a job can use, including those that the autoscaler can add.

    Ray counts GPUs through the NVIDIA driver, so it also counts those that torch cannot use, for
    example with a CPU-only build. If there are any, one task checks torch on a GPU node, which makes the
    autoscaler start one if none is running.

    Args:
        device: The requested device. If it is "auto" and torch cannot use the GPU, a warning is logged.

    Returns:
        The GPU count, or 0 if the job should run on CPUs.

    Raises:
        EgparseError: `device` is "cuda", and the cluster has no GPU or torch cannot use it.
    """
    if device == "cpu":
        return 0
    gpu_count = max(int(ray.cluster_resources().get("GPU", 0)), _get_autoscaler_gpu_limit())
    unavailable_reason = _probe_gpu_node() if gpu_count else "no Ray node has a GPU"
    if unavailable_reason is None:
        return gpu_count
    if device == "cuda":
        raise EgparseError(f"Cannot run on device cuda: {unavailable_reason}. Use device cpu or auto.")
    if gpu_count:
        logger.warning("Running on the CPU, because torch cannot use Ray's GPU: %s.", unavailable_reason)
    return 0


def size_cpu_pool(image_count: int, max_workers: int | None) -> ActorPoolSize:
    """Choose the size of a pool of CPU inference actors, after waiting for a node if there is none.

    Single-threaded actors have the highest throughput per CPU. An actor gets more threads if some
    node lacks the memory for one actor per CPU, or if there are too few images for that many actors.

    Args:
        image_count: The number of images to parse, at least 1.
        max_workers: The user's limit on the number of actors, or None.

    Raises:
        EgparseError: No node with a CPU appeared in time.
    """
    nodes = _wait_for_cpu_nodes()
    cpu_counts = [int(node["CPU"]) for node in nodes]
    useful_actor_count = math.ceil(image_count / MIN_IMAGES_PER_CPU_ACTOR)
    max_actor_count = min(useful_actor_count, max_workers or useful_actor_count)

    threads_to_fit_memory = max(
        math.ceil(int(node["CPU"]) * ACTOR_MEMORY_BYTES / node["memory"]) for node in nodes
    )
    # An actor must fit on the smallest node, which may be the only one that survives.
    threads_to_use_all_cpus = min(
        sum(cpu_counts) // useful_actor_count, MAX_USEFUL_THREADS_PER_ACTOR, min(cpu_counts)
    )
    threads_per_actor = min(max(threads_to_fit_memory, threads_to_use_all_cpus), max(cpu_counts))

    schedulable_actor_count = sum(cpu_count // threads_per_actor for cpu_count in cpu_counts)
    return ActorPoolSize(min(max_actor_count, schedulable_actor_count), max_actor_count, threads_per_actor)


def size_gpu_pool(image_count: int, max_workers: int | None) -> ActorPoolSize:
    """Choose the size of a pool with one actor per GPU. The arguments are those of `size_cpu_pool`."""
    useful_actor_count = math.ceil(image_count / MIN_IMAGES_PER_GPU_ACTOR)
    max_actor_count = min(useful_actor_count, max_workers or useful_actor_count)
    running_gpu_count = int(ray.cluster_resources().get("GPU", 0))
    return ActorPoolSize(min(max_actor_count, max(running_gpu_count, 1)), max_actor_count, 1)


def get_cpus_per_worker(worker_count: int, *, use_gpu: bool) -> float:
    """Return the number of CPUs to reserve for each training worker.

    Args:
        worker_count: The number of workers.
        use_gpu: Whether each worker has a GPU. If so, a node's CPUs are divided among its GPUs.
            Otherwise the workers are spread evenly over the nodes and divide their CPUs.

    Returns:
        A CPU count that fits on the smallest node. Without GPUs, it is a fraction if a node has more
        workers than CPUs, because Ray rejects a worker that reserves nothing.
    """
    if use_gpu:
        cpus_per_gpu = [node.get("CPU", 0) // node["GPU"] for node in _list_node_resources("GPU")]
        return int(min([MAX_CPUS_PER_GPU_WORKER, *cpus_per_gpu]))
    cpu_counts = [node["CPU"] for node in _wait_for_cpu_nodes()]
    workers_per_node = math.ceil(worker_count / len(cpu_counts))
    cpu_count = min(cpu_counts) / workers_per_node
    return int(cpu_count) or math.floor(cpu_count * 1000) / 1000


def validate_paths_exist(*urls: str) -> None:
    """Check that the coordinator's local paths also exist on this node.

    Args:
        *urls: Local paths and URLs. URLs are not checked.

    Raises:
        EgparseError: A local path does not exist on this node.
    """
    for url in urls:
        if "://" not in url and not os.path.exists(url):
            raise EgparseError(
                f"The Ray cluster cannot access {url}, which is a local path. Use object storage, or "
                "a file system that every node mounts at that path."
            )


def _list_node_resources(resource_name: str) -> list[dict[str, float]]:
    """Return the resource totals of each live node that has at least one `resource_name`."""
    live_nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [resources for resources in live_nodes if resources.get(resource_name, 0) >= 1]


def _probe_gpu_node() -> str | None:
    """Return why torch cannot use CUDA on a GPU node, or None if it can.

    The check is a Ray task, because the driver's node may have no GPU. The task reserves a GPU, so
    that it gets the same CUDA_VISIBLE_DEVICES as a worker of the job.
    """

    @ray.remote(num_cpus=0, num_gpus=1)
    def check_cuda() -> str | None:
        from egmodel.devices import get_cuda_unavailable_reason  # imports torch

        return get_cuda_unavailable_reason()

    try:
        return _wait_for_task(check_cuda.remote(), "GPU")
    except EgparseError:
        return f"no GPU became available within {NO_PROGRESS_TIMEOUT_SECONDS} s"


def _wait_for_cpu_nodes() -> list[dict[str, float]]:
    """Return the resource totals of the nodes that have a CPU. If there is none, request one and wait."""
    if not _list_node_resources("CPU"):
        _wait_for_task(ray.remote(num_cpus=1)(lambda: None).remote(), "CPU")
    nodes = _list_node_resources("CPU")
    if not nodes:
        raise EgparseError("The Ray cluster lost its only node with a CPU. Rerun the command.")
    return nodes


def _wait_for_task[T](task: "ray.ObjectRef[T]", resource_name: str) -> T:
    """Return the result of a task that needs `resource_name`. The autoscaler adds a node for such a task."""
    timeout = NO_PROGRESS_TIMEOUT_SECONDS
    if not _list_node_resources(resource_name):
        logger.warning("Waiting up to %d s for a Ray node with a %s.", timeout, resource_name)
    try:
        return ray.get(task, timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        ray.cancel(task)
        raise EgparseError(
            f"No Ray node with a free {resource_name} appeared within {timeout} s. Start a worker node."
        ) from None


def _get_autoscaler_gpu_limit() -> int:
    """Return the GPU count of the cluster at its maximum size, or 0 if it has no autoscaler (version 2)."""
    # Ray has no public API for this. Ray Data reads the same configuration.
    cluster_config = ray._private.state.state.get_cluster_config()
    node_groups = cluster_config.node_group_configs if cluster_config else []
    gpu_limit = 0
    for group in node_groups:
        max_node_count = sys.maxsize if group.max_count == -1 else group.max_count
        gpu_limit += int(group.resources.get("GPU", 0)) * max_node_count
    return gpu_limit
