"""Jobs on a multi-node Ray cluster on loopback, through the Jobs API. The tests share one cluster."""

import os
import subprocess
import threading
import urllib.request

import pytest

from tests.fixtures.datasets import write_dataset, write_images
from tests.fixtures.processes import BIN_DIRECTORY, kill_process_session, run_command, wait_until
from tests.fixtures.ray_cluster import RayCluster
from tests.fixtures.tables import read_table

pytestmark = pytest.mark.xdist_group("cluster")
IMAGE_COUNT = 96


@pytest.fixture(scope="module")
def running_cluster():
    with RayCluster() as ray_cluster:
        yield ray_cluster


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    for name, value in running_cluster.credentials.items():
        monkeypatch.setenv(name, value)
    return running_cluster


def test_cluster_without_a_gpu_rejects_device_cuda(cluster, tmp_path):
    source = write_images(tmp_path / "in", [0])
    arguments = [source, tmp_path / "out", "--ray-address", cluster.address, "--device", "cuda"]
    result = run_command("egparse", "parse", *arguments, check=False)
    assert result.returncode == 1
    assert result.stderr.endswith("no Ray node has a GPU. Use device cpu or auto.\n")
    assert "Traceback" not in result.stderr


def test_job_starts_without_workers_uses_a_joining_node_and_survives_losing_most_actors(
    cluster, s3, small_model, tmp_path
):
    bucket = s3.create_bucket()
    source = write_images(f"{bucket}/in", range(IMAGE_COUNT))
    output = f"{bucket}/out"
    fetching_nodes = set()
    first_node_killed = threading.Event()

    def hold_image_requests(environ):
        """Identify nodes by their access keys, and delay all images until the first node is killed."""
        if environ["PATH_INFO"].endswith(".jpg"):
            fetching_nodes.add(environ["HTTP_AUTHORIZATION"].partition("Credential=")[2].partition("/")[0])
            first_node_killed.wait()

    s3.environ_hook = hold_image_requests
    log_file = tmp_path / "log"
    arguments = [source, output, "--ray-address", cluster.address, "--model", small_model]
    with log_file.open("w") as log_writer:
        process = subprocess.Popen([BIN_DIRECTORY / "egparse", "parse", *arguments], stderr=log_writer)

    def wait_during_run(condition):
        wait_until(lambda: condition() or process.poll() is not None)
        assert process.poll() is None, log_file.read_text()

    try:
        wait_during_run(lambda: "for a Ray node with a CPU" in log_file.read_text())
        first_node = cluster.add_worker_node(2, AWS_ACCESS_KEY_ID="first")
        wait_during_run(lambda: "first" in fetching_nodes)
        cluster.add_worker_node(1, AWS_ACCESS_KEY_ID="second")
        wait_during_run(lambda: "second" in fetching_nodes)
        kill_process_session(first_node)  # two of the three actors, with their chunks in flight
        first_node_killed.set()
        assert process.wait(timeout=200) == 0, log_file.read_text()
    finally:
        first_node_killed.set()
        process.kill()

    images = read_table(output, "images")
    assert images.status.tolist() == ["ok"] * IMAGE_COUNT
    assert images.image_id.is_unique
    assert len(read_table(output, "items")) == images.item_count.sum() > IMAGE_COUNT

    headers = {"Authorization": f"Bearer {cluster.credentials['RAY_AUTH_TOKEN']}"}
    jobs_request = urllib.request.Request(f"{cluster.address}/api/jobs/", headers=headers)
    jobs_response = urllib.request.urlopen(jobs_request).read()
    assert b"SUCCEEDED" in jobs_response
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in jobs_response


def test_error_on_one_training_rank_ends_the_job(cluster, s3, small_model, tmp_path):
    if len(cluster.nodes) == 1:
        cluster.add_worker_node(1)
    # Only rank 0 writes the progress. Rank 1 continues to its next collective operation.
    s3.request_hook = lambda method, path: (
        (403, "AccessDenied") if method == "PUT" and path.endswith("/progress.json") else None
    )
    arguments = [write_dataset(tmp_path / "data", 5), f"{s3.create_bucket()}/registry", "--init", small_model]
    options = ["--max-steps", 2, "--workers", 2, "--ray-address", cluster.address]
    s3.requests.clear()
    result = run_command("egparse", "train", *arguments, *options, check=False)
    assert "progress.json: access denied" in result.stderr
    progress_writes = [path for method, path in s3.requests if method == "PUT" and "progress.json" in path]
    assert len(progress_writes) == 1  # the error is not retried
