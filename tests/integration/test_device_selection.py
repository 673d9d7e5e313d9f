"""Device selection on a real Ray cluster that counts a GPU which torch cannot use."""

import logging

import pytest

from egmodel.devices import get_cuda_unavailable_reason
from egmodel.errors import EgparseError
from pipelines.cluster.job_client import submit_job
from pipelines.storage import resolve_path
from tests.fixtures.processes import wait_until

# One job covers both devices, because starting a cluster is slow.
JOB_SOURCE = """
from pipelines.cluster.resources import get_gpu_count

def main(config_file):
    print("GPU count:", get_gpu_count("auto"), flush=True)
    get_gpu_count("cuda")
"""


def test_unusable_gpu_causes_one_warning_with_auto_and_an_error_with_cuda(tmp_path, monkeypatch, caplog):
    reason = get_cuda_unavailable_reason()
    if reason is None:
        pytest.skip("torch can use this machine's GPU")
    job_file = resolve_path(tmp_path / "device_job.py")
    job_file.write(JOB_SOURCE.encode())
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1, "CPU": 1}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    log_lines = []
    with (
        pytest.raises(EgparseError) as error_info,
        submit_job("device_job", job_file, address=None, run_id="test", on_log_line=log_lines.append) as job,
    ):
        wait_until(lambda: not job.is_running())

    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings == [f"Running on the CPU, because torch cannot use Ray's GPU: {reason}."]
    assert "GPU count: 0" in log_lines
    assert str(error_info.value) == f"Cannot run on device cuda: {reason}. Use device cpu or auto."
