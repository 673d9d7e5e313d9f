"""Timers and input images that the benchmarks share."""

import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from PIL import Image

from egmodel.data.image_io import encode_image
from egmodel.data.synthetic import generate_sample

CPU_FEATURES = ("avx2", "avx512_vnni", "avx512_bf16", "amx_int8")
DEFAULT_IMAGE_SIZE = (550, 825)  # (width, height) of a typical CCP image
JPEG_QUALITY = 90


class ImageParser(Protocol):
    """The method that `egmodel.Parser` and the baseline models have in common."""

    def parse(self, images: list[bytes], /) -> list: ...


def describe_machine() -> str:
    """Return the CPU model, its relevant instruction sets, the thread count and the torch version."""
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    cpu_names = [line.partition(": ")[2] for line in cpuinfo.splitlines() if line.startswith("model name")]
    cpu_name = cpu_names[0] if cpu_names else platform.machine()
    features = ", ".join(feature for feature in CPU_FEATURES if feature in cpuinfo.split())
    return f"{cpu_name} ({features}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def load_jpegs(directory: Path | None, count: int, size: tuple[int, int] | None = None) -> list[bytes]:
    """Return encoded JPEG images to use as benchmark input.

    Args:
        directory: A directory whose last `count` `.jpg` files are read, or None for synthetic images.
        count: The maximum number of images.
        size: The (width, height) to resize each image to, or None to keep its size.
    """
    if directory is None:
        images = (generate_sample(seed, DEFAULT_IMAGE_SIZE)[0] for seed in range(count))
    else:
        paths = sorted(directory.glob("*.jpg"))[-count:]
        if not paths:
            raise SystemExit(f"{directory} contains no .jpg files.")
        if size is None:
            return [path.read_bytes() for path in paths]
        images = (Image.open(path) for path in paths)
    return [encode_image(image.resize(size or image.size), "JPEG", quality=JPEG_QUALITY) for image in images]


def measure_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the median wall time of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def measure_seconds_per_image(parser: ImageParser, images: list[bytes], repeat_count: int = 3) -> float:
    """Return the median wall time per image of `parser.parse(images)`, after a warm-up call."""
    warmup_count = torch.get_num_threads() + len(images) // 16
    parser.parse(images[:warmup_count])
    return measure_seconds(lambda: parser.parse(images), repeat_count) / len(images)
