from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

from egmodel.errors import EgparseError
from pipelines.cluster import resources

GIB = 2**30
UNAVAILABLE_REASON = "torch is a CPU-only build"


def patch_gpus(monkeypatch, gpu_count, unavailable_reason, node_groups=()):
    """Set the cluster's GPU count and the probe's result, and return the probe's mock."""
    cluster_config = ClusterConfig(node_group_configs=node_groups)
    monkeypatch.setattr(resources.ray._private.state.state, "get_cluster_config", lambda: cluster_config)
    probe = Mock(return_value=unavailable_reason)
    monkeypatch.setattr(resources.ray, "cluster_resources", lambda: {"GPU": gpu_count} if gpu_count else {})
    monkeypatch.setattr(resources, "_probe_gpu_node", probe)
    return probe


def patch_nodes(monkeypatch, node_resources):
    """Set the cluster's live nodes, and add a dead node that must be ignored."""
    nodes = [{"Alive": True, "Resources": totals} for totals in node_resources]
    nodes.append({"Alive": False, "Resources": {"CPU": 1.0, "GPU": 8.0, "memory": 1.0}})
    monkeypatch.setattr(resources.ray, "nodes", lambda: nodes)


@pytest.mark.parametrize(("device", "gpu_count"), [("cpu", 2.0), ("auto", 0)])
def test_get_gpu_count_does_not_probe_for_cpu_job(monkeypatch, caplog, device, gpu_count):
    probe = patch_gpus(monkeypatch, gpu_count, UNAVAILABLE_REASON)
    assert resources.get_gpu_count(device) == 0
    probe.assert_not_called()
    assert caplog.messages == []


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_get_gpu_count_returns_usable_gpus(monkeypatch, caplog, device):
    patch_gpus(monkeypatch, 2.0, unavailable_reason=None)
    assert resources.get_gpu_count(device) == 2
    assert caplog.messages == []


def test_auto_falls_back_to_cpu_with_one_warning(monkeypatch, caplog):
    patch_gpus(monkeypatch, 2.0, UNAVAILABLE_REASON)
    assert resources.get_gpu_count("auto") == 0
    assert caplog.messages == [
        f"Running on the CPU, because torch cannot use Ray's GPU: {UNAVAILABLE_REASON}."
    ]


@pytest.mark.parametrize(("gpu_count", "cause"), [(0, "no Ray node has a GPU"), (1.0, UNAVAILABLE_REASON)])
def test_cuda_raises_error_with_cause(monkeypatch, gpu_count, cause):
    patch_gpus(monkeypatch, gpu_count, UNAVAILABLE_REASON)
    with pytest.raises(EgparseError, match=cause):
        resources.get_gpu_count("cuda")


@pytest.mark.parametrize(
    ("cpu_counts", "memory_gib", "image_count", "expected_size"),
    [
        pytest.param([8, 8], 32, 1000, (16, 63, 1), id="one-actor-per-cpu"),
        pytest.param([8], 6, 1000, (4, 63, 2), id="limited-by-memory"),
        pytest.param([16], 32, 20, (2, 2, 4), id="limited-by-images"),
        pytest.param([1, 1], 32, 1, (1, 1, 1), id="actor-fits-on-one-node"),
        pytest.param([16, 2], 32, 20, (2, 2, 2), id="actor-fits-on-the-smallest-node"),
    ],
)
def test_size_cpu_pool(monkeypatch, cpu_counts, memory_gib, image_count, expected_size):
    patch_nodes(monkeypatch, [{"CPU": float(count), "memory": memory_gib * GIB} for count in cpu_counts])
    assert resources.size_cpu_pool(image_count, None) == expected_size


def test_max_workers_limits_the_pool(monkeypatch):
    patch_nodes(monkeypatch, [{"CPU": 8.0, "memory": 32 * GIB}])
    patch_gpus(monkeypatch, 8.0, None)
    assert resources.size_cpu_pool(10_000, 3) == (3, 3, 1)
    assert resources.size_cpu_pool(10_000, 20) == (8, 20, 1)
    assert resources.size_gpu_pool(10_000, 3) == (3, 3, 1)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_gpu_group_with_no_running_node_counts(monkeypatch, device):
    node_groups = [
        NodeGroupConfig(resources={"CPU": 8}, max_count=-1),
        NodeGroupConfig(resources={"CPU": 8, "GPU": 2}, max_count=3),
    ]
    probe = patch_gpus(monkeypatch, 0, None, node_groups)
    assert resources.get_gpu_count(device) == 6
    probe.assert_called_once()  # its task makes the autoscaler start a node
    assert resources.size_gpu_pool(1280, None) == (1, 10, 1)


def test_waiting_for_a_node_has_a_timeout(monkeypatch):
    patch_nodes(monkeypatch, [])
    task = SimpleNamespace(remote=lambda: "task")
    monkeypatch.setattr(resources.ray, "remote", lambda **options: lambda function: task)
    monkeypatch.setattr(resources.ray, "get", Mock(side_effect=resources.ray.exceptions.GetTimeoutError))
    monkeypatch.setattr(resources.ray, "cancel", Mock())
    with pytest.raises(EgparseError, match="No Ray node with a free CPU appeared within 900 s"):
        resources.size_cpu_pool(100, None)
    resources.ray.get.assert_called_once_with("task", timeout=900)


@pytest.mark.parametrize(
    ("node_resources", "worker_count", "use_gpu", "expected_cpu_count"),
    [
        ([{"CPU": 8.0}, {"CPU": 6.0}], 4, False, 3),
        ([{"CPU": 1.0}], 2, False, 0.5),
        ([{"CPU": 2.0}], 3, False, 0.666),
        ([{"CPU": 2.0}, {"CPU": 24.0, "GPU": 4.0}], 1, True, 6),
        ([{"CPU": 64.0, "GPU": 1.0}], 1, True, 16),
    ],
)
def test_get_cpus_per_worker(monkeypatch, node_resources, worker_count, use_gpu, expected_cpu_count):
    patch_nodes(monkeypatch, node_resources)
    assert resources.get_cpus_per_worker(worker_count, use_gpu=use_gpu) == expected_cpu_count
