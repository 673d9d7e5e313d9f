"""Device and precision selection, and torch thread limits."""

import threading
import warnings

import torch

from egmodel.config import Precision
from egmodel.errors import EgparseError

_thread_count_lock = threading.Lock()


def get_cuda_unavailable_reason() -> str | None:
    """Return why torch cannot use CUDA in this process, as a clause, or None if it can.

    Does not create a CUDA context, so it allocates no GPU memory.
    """
    # With an outdated driver, `is_available` emits a multi-line warning that this result replaces.
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return None
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is a CPU-only build"
    try:
        torch.cuda.init()  # Unlike `is_available`, raises an exception that names the cause.
    except RuntimeError as error:
        message = str(error)
        if "too old" in message:
            return f"the NVIDIA driver is too old for torch {torch.__version__} (CUDA {torch.version.cuda})"
        if "no NVIDIA driver" in message:
            return "torch sees no GPU because no NVIDIA driver is installed"
        if "No CUDA GPUs" not in message:
            first_line = message.partition("\n")[0].rstrip(".")
            return f"CUDA initialization failed ({first_line})"
    return "torch sees no GPU"


def select_device(name: str = "auto") -> torch.device:
    """Resolve a device name.

    Args:
        name: "cpu", "cuda", "cuda:N", or "auto" for CUDA if torch can use it and the CPU otherwise.

    Raises:
        EgparseError: `name` is unknown, or is a CUDA device and torch cannot use CUDA.
    """
    if name == "auto":
        return torch.device("cpu" if get_cuda_unavailable_reason() else "cuda")
    device_type = name.partition(":")[0]
    if device_type not in ("cpu", "cuda"):
        raise EgparseError(f"Unknown device {name!r}. Use auto, cpu or cuda.")
    if device_type == "cuda" and (reason := get_cuda_unavailable_reason()):
        raise EgparseError(f"Cannot use device {name}: {reason}. Use device cpu or auto.")
    return torch.device(name)


def supports_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulated bfloat16 is much slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def supports_int8(device: torch.device) -> bool:
    """Return whether `device` can run the oneDNN int8 convolutions."""
    return device.type == "cpu" and torch.cpu._is_avx2_supported()


def select_precision(device: torch.device, *, is_calibrated: bool) -> Precision:
    """Return the fastest inference precision.

    Args:
        device: The device that runs the model.
        is_calibrated: Whether the checkpoint has an int8 calibration.
    """
    if device.type == "cuda":
        return "fp16"
    if is_calibrated and supports_int8(device):
        return "int8"
    return "bf16" if supports_bf16(device) else "fp32"


def limit_torch_threads() -> None:
    """Limit torch to one intra-op thread in the calling thread only. Use as a thread pool initializer."""
    with _thread_count_lock:
        default_thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        # `set_num_threads` also sets the default for new threads. Restoring that default from a
        # temporary thread preserves the limit of this one.
        restore_thread = threading.Thread(target=torch.set_num_threads, args=(default_thread_count,))
        restore_thread.start()
        restore_thread.join()
