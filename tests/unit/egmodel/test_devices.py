import warnings

import pytest
import torch

from egmodel.devices import get_cuda_unavailable_reason, select_device
from egmodel.errors import EgparseError


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("is_cuda_build", "initialization_error", "expected_reason"),
    [
        (False, None, "CPU-only build"),
        (True, "The NVIDIA driver on your system is too old (found version 12080).", "driver is too old"),
        (True, "Found no NVIDIA driver on your system.", "no NVIDIA driver"),
        (True, "No CUDA GPUs are available", "sees no GPU"),
        (True, "CUDA unknown error.\nSecond line", r"initialization failed \(CUDA unknown error\)"),
    ],
)
def test_unusable_cuda_selects_cpu_for_auto_and_raises_for_cuda(
    monkeypatch, is_cuda_build, initialization_error, expected_reason
):
    def is_available():
        warnings.warn(f"CUDA initialization: {initialization_error}", stacklevel=1)
        return False

    def initialize_cuda():
        raise RuntimeError(initialization_error)

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_cuda_build)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "init", initialize_cuda)
    assert select_device("auto").type == "cpu"
    with pytest.raises(EgparseError, match=f"Cannot use device cuda: .*{expected_reason}"):
        select_device("cuda")


def test_usable_cuda_is_selected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert get_cuda_unavailable_reason() is None
    assert select_device("auto") == torch.device("cuda")
    assert select_device("cuda:1") == torch.device("cuda:1")


def test_select_device_rejects_unknown_name():
    with pytest.raises(EgparseError, match="Unknown device 'gpu'"):
        select_device("gpu")
