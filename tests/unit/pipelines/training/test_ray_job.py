from unittest.mock import Mock

import pytest
from ray.train import ControllerError, ScalingConfig, WorkerGroupError

from egmodel.errors import EgparseError
from pipelines.training import ray_job

WORKER_CRASH = WorkerGroupError("crashed", {0: RuntimeError("the actor died")})


@pytest.fixture
def fit(monkeypatch):
    """The mock of `TorchTrainer.fit`."""
    trainer_class = Mock()
    monkeypatch.setattr(ray_job, "TorchTrainer", trainer_class)
    return trainer_class.return_value.fit


def run_two_workers():
    ray_job.run_workers(print, {}, ScalingConfig(num_workers=2))


def test_workers_restart_after_a_crash(fit):
    fit.side_effect = [WORKER_CRASH, None]
    run_two_workers()
    assert fit.call_count == 2


def test_restarts_are_limited(fit):
    fit.side_effect = WORKER_CRASH
    with pytest.raises(WorkerGroupError):
        run_two_workers()
    assert fit.call_count == 4


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (WorkerGroupError("failed", {0: RuntimeError("peer closed"), 1: EgparseError("denied")}), "^denied$"),
        (ControllerError(TimeoutError("no resources")), "^Cannot run 2 workers: no resources$"),
    ],
)
def test_permanent_error_is_not_retried(fit, error, expected_message):
    fit.side_effect = error
    with pytest.raises(EgparseError, match=expected_message):
        run_two_workers()
    assert fit.call_count == 1
