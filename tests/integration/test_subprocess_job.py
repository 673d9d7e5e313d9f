"""Small parse jobs, which run in a subprocess without Ray."""

import subprocess
import uuid
from unittest.mock import Mock

import pytest

from egmodel.checkpoint import Checkpoint, load_checkpoint
from egmodel.errors import EgparseError
from pipelines.cluster import local_job
from pipelines.cluster.job_client import submit_job
from pipelines.parsing import pipeline
from pipelines.storage import resolve_path
from pipelines.tables.state import TableState
from tests.fixtures.datasets import make_jpeg, write_images
from tests.fixtures.processes import (
    BIN_DIRECTORY,
    CRASHING_DECODER_MODULE,
    find_processes,
    run_command,
    wait_until,
)
from tests.fixtures.tables import assert_tables_equal, read_table

# Prints a line for each start, and then dies.
CRASHING_JOB_MODULE = """
import os, pathlib, signal

def main(config_file):
    print("started", flush=True)
    if {reports_progress}:
        pathlib.Path("progress").touch()  # a write would truncate first, which reads as progress
    os.kill(os.getpid(), signal.SIGKILL)
"""


def run_module(directory, monkeypatch, source, log_lines):
    """Run the module with the text `source` as a subprocess job."""
    module_file = resolve_path(directory / "job_module.py")
    module_file.write(source.encode())
    monkeypatch.setenv("PYTHONPATH", str(directory))
    options = {"address": None, "run_id": "test", "on_log_line": log_lines.append, "use_ray": False}
    with submit_job("job_module", module_file, **options) as job:
        wait_until(lambda: not job.is_running())


def test_small_job_needs_no_ray_and_isolates_an_image_that_crashes_it(
    tmp_path, small_model, monkeypatch, run_parse
):
    (tmp_path / "sitecustomize.py").write_text(CRASHING_DECODER_MODULE)
    (tmp_path / "ray.py").write_text("raise ImportError('a small job must not import Ray')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    source = write_images(tmp_path / "in", range(10))
    crashing_file = tmp_path / "in/008.jpg"  # in the second chunk
    crashing_file.write_bytes(make_jpeg(8) + b"CRASH")

    run_command("egparse", "parse", source, tmp_path / "out", "--model", small_model)

    images = read_table(tmp_path / "out", "images")
    assert images.status.tolist() == ["ok"] * 8 + ["failed", "ok"]
    assert images.error_kind.dropna().tolist() == ["crashed"]
    crashing_file.unlink()
    assert run_parse(source, tmp_path / "out").attempted_count == 0
    run_parse(source, tmp_path / "expected")
    assert_tables_equal(tmp_path / "out", tmp_path / "expected")


@pytest.mark.parametrize(
    ("image_count", "ray_address", "expected_use_ray"),
    [(2, None, False), (3, None, True), (1, "local", True)],
)
def test_only_a_small_job_without_an_address_skips_ray(
    tmp_path, run_parse, monkeypatch, image_count, ray_address, expected_use_ray
):
    submit = Mock(side_effect=run_parse.submit_job)
    monkeypatch.setattr(pipeline, "submit_job", submit)
    monkeypatch.setattr(pipeline, "MAX_SUBPROCESS_IMAGE_COUNT", 2)
    run_parse(write_images(tmp_path / "in", range(image_count)), tmp_path / "out", ray_address=ray_address)
    assert submit.call_args.kwargs["use_ray"] == expected_use_ray


def test_startup_error_is_reported_and_commits_nothing(tmp_path, small_model):
    checkpoint = load_checkpoint(small_model)
    uncalibrated_file = tmp_path / "uncalibrated.safetensors"
    uncalibrated_file.write_bytes(Checkpoint.create(checkpoint.build_model(), checkpoint.config).data)
    arguments = [write_images(tmp_path / "in", [0]), tmp_path / "out", "--model", uncalibrated_file]
    result = run_command("egparse", "parse", *arguments, "--precision", "int8", check=False)
    assert result.stderr.splitlines()[-1].startswith("Error: Precision int8 requires a calibrated")
    assert TableState.read(resolve_path(tmp_path / "out")).model_id is None


def test_killing_the_coordinator_ends_the_subprocess(tmp_path, small_model, monkeypatch):
    # The subprocess never finishes by itself.
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    test_id = uuid.uuid4().hex
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    arguments = [write_images(tmp_path / "in", [0]), tmp_path / test_id, "--model", small_model]

    def find_drivers():
        return find_processes(
            lambda process: "--mode" in process.cmdline() and test_id in str(process.cmdline())
        )

    with subprocess.Popen([BIN_DIRECTORY / "egparse", "parse", *arguments]) as coordinator:
        try:
            wait_until(find_drivers)
        finally:
            coordinator.kill()
    wait_until(lambda: not find_drivers(), timeout=60)


@pytest.mark.parametrize(("reports_progress", "expected_start_count"), [(False, 3), (True, 4)])
def test_restarts_are_limited(tmp_path, monkeypatch, reports_progress, expected_start_count):
    monkeypatch.setattr(local_job, "MAX_RESTARTS_WITHOUT_PROGRESS", 3)
    log_lines = []
    with pytest.raises(EgparseError, match="ended with status -9"):
        source = CRASHING_JOB_MODULE.format(reports_progress=reports_progress)
        run_module(tmp_path, monkeypatch, source, log_lines)
    assert log_lines == ["started"] * expected_start_count


def test_job_without_progress_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(local_job, "NO_PROGRESS_TIMEOUT_SECONDS", 0)
    with pytest.raises(EgparseError, match="made no progress"):
        run_module(tmp_path, monkeypatch, "import time; time.sleep(600)", [])
