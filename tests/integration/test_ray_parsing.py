"""Parse runs on Ray: on a local cluster."""

import os
import signal
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest
import torch

from egmodel.errors import EgparseError
from pipelines.cluster.resources import validate_paths_exist
from pipelines.parsing import pipeline, ray_job
from pipelines.parsing.config import ParseConfig
from pipelines.progress import NullProgressReporter
from pipelines.storage import resolve_path
from pipelines.tables.state import TableState
from tests.fixtures.datasets import make_jpeg, write_images
from tests.fixtures.parsed_catalog import build_chunk_stages
from tests.fixtures.processes import (
    BIN_DIRECTORY,
    CRASHING_DECODER_MODULE,
    find_processes,
    wait_until,
)
from tests.fixtures.tables import assert_tables_equal, read_table

LOCAL_RAY = ("--ray-address", "local")

# Runs the Ray Data graph that is used with GPUs, but on CPUs.
SEPARATE_STAGES_JOB_MODULE = """
from pipelines.parsing.job_config import ParseJobConfig
from pipelines.parsing.ray_job import run_inference
from pipelines.storage.arrow_ipc import deserialize_table

def main(config_file):
    job_config = ParseJobConfig.read(config_file)
    pending_images = deserialize_table(job_config.pending_images_file.read())
    run_inference(job_config, pending_images, use_gpu=False, use_separate_stages=True)
"""


def run_parse_on_ray(source, output, **options):
    run = pipeline.prepare_run(ParseConfig(str(source), str(output), ray_address="local", **options))
    with pipeline.acquire_write_lease(run) as writer:
        return pipeline.execute_plan(run, pipeline.plan_run(run), writer, NullProgressReporter())


def test_separate_stages_give_the_same_rows_and_isolate_an_image_that_crashes_its_worker(
    tmp_path, small_model, monkeypatch, request
):
    (tmp_path / "sitecustomize.py").write_text(CRASHING_DECODER_MODULE)
    (tmp_path / "separate_stages_job.py").write_text(SEPARATE_STAGES_JOB_MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(pipeline, "JOB_MODULE", "separate_stages_job")
    source = write_images(tmp_path / "in", range(5))
    output = tmp_path / "out"
    (tmp_path / "in/002.jpg").write_bytes(make_jpeg(2) + b"CRASH")

    assert run_parse_on_ray(source, output, model=small_model).failures == {"crashed": 1}
    assert read_table(output, "images").status.tolist() == ["ok", "ok", "failed", "ok", "ok"]
    assert run_parse_on_ray(source, output).attempted_count == 0

    (tmp_path / "in/002.jpg").unlink()
    run_parse_on_ray(source, output)
    # Requested only now, because the fixture replaces the Ray job with in-process stages.
    run_parse = request.getfixturevalue("run_parse")
    run_parse(source, tmp_path / "expected")
    assert_tables_equal(output, tmp_path / "expected")


def test_load_chunk_prefetches_while_it_waits_for_the_inference_lock(tmp_path, small_model, s3):
    stages = build_chunk_stages(tmp_path, small_model)
    source = write_images(f"{s3.create_bucket()}/in", range(2))
    rows = [{"uri": f"{source}/{seed:03d}.jpg"} for seed in range(2)]
    last_image_request = ("GET", rows[1]["uri"].removeprefix("s3:/"))
    inference_lock = threading.Lock()
    lock_states = []

    def record_lock_state(record):
        lock_states.append(inference_lock.locked())
        return record

    with ThreadPoolExecutor(1) as executor:
        with inference_lock:
            future = executor.submit(stages.load_chunk, 0, rows, record_lock_state, inference_lock)
            wait_until(lambda: last_image_request in s3.requests)
            assert not lock_states
        future.result()
    assert lock_states == [True, True]


def test_actor_returns_its_startup_error_instead_of_raising_it(tmp_path, small_model, monkeypatch):
    stages = build_chunk_stages(tmp_path, small_model)
    monkeypatch.setattr(type(stages), "load_parser", Mock(side_effect=MemoryError("no memory")))
    monkeypatch.setattr("gc.freeze", lambda: None)
    actor = ray_job.InferenceActor(stages, "cpu", torch.get_num_threads(), use_separate_stages=False)
    _, payload = ray_job._unpack_chunk(actor(ray_job._pack_chunk(0, b"")))
    assert isinstance(payload, EgparseError)
    assert str(payload) == "An inference actor failed to start: MemoryError('no memory')"


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_run_leaves_no_process(tmp_path, small_model, stop_signal):
    source = write_images(tmp_path / "in", [0])
    test_id = uuid.uuid4().hex

    def is_own_raylet(process):
        return process.name() == "raylet" and process.environ().get("EGPARSE_TEST_ID") == test_id

    def is_in_session(process):
        return os.getsid(process.pid) == session_id

    def is_ray_worker(process):
        return process.name().startswith("ray::") and is_in_session(process)

    with subprocess.Popen(
        [BIN_DIRECTORY / "egparse", "parse", source, tmp_path / "out", "--model", small_model, *LOCAL_RAY],
        env=os.environ | {"EGPARSE_TEST_ID": test_id},
        stderr=subprocess.PIPE,
        text=True,
        # A process that a shell started in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as cli_process:
        # Between fork and exec, a raylet's children are also named "raylet", so select the oldest.
        raylets = wait_until(lambda: find_processes(is_own_raylet))
        session_id = os.getsid(min(raylets, key=psutil.Process.create_time).pid)
        wait_until(lambda: find_processes(is_ray_worker))
        cli_process.send_signal(stop_signal)
        assert "Traceback" not in cli_process.stderr.read()

    assert cli_process.returncode != 0
    wait_until(lambda: not find_processes(is_in_session), timeout=60)
    owner = TableState.read(resolve_path(tmp_path / "out")).owner
    if stop_signal == signal.SIGINT:
        assert owner is None
    else:
        assert not owner.is_alive()


def test_validate_paths_exist_names_the_missing_local_path(tmp_path):
    with pytest.raises(EgparseError, match=r"cannot access .*missing, which is a local path"):
        validate_paths_exist("s3://bucket/key", str(tmp_path), str(tmp_path / "missing"))
