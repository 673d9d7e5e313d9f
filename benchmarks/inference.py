"""Time `Parser.parse`, a naive sliding window and SegFormer-B2 on the same JPEG images.

This benchmark needs no Ray, Prefect or network access. With `--device cuda`, it first checks the
GPU's results against the CPU's in fp32.
"""

import argparse
import resource
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baseline_models import NaiveSlidingWindow, SegFormer
from benchmarks.timing import describe_machine, load_jpegs, measure_seconds, measure_seconds_per_image
from egmodel import Parser
from egmodel.checkpoint import Checkpoint, load_checkpoint
from egmodel.config import PRESETS
from egmodel.data.image_io import preprocess_image
from egmodel.devices import supports_bf16
from egmodel.inference.quantization import compute_calibration
from egmodel.models.egresnet import EGResNet
from egmodel.postprocessing.measurements import extract_items

# Sizes are (width, height).
IMAGE_SIZES = [(1274, 1580), (4000, 6000), (1000, 1000)]
MIXED_IMAGE_SIZES = [(550, 825), (600, 800), (1200, 800), (400, 1000)]
MAX_IMAGES_PER_SIZE = 4
GPU_IMAGE_REPEAT_COUNT = 20

# The minimum fraction of pixels that must have the same label as on the CPU in fp32, by precision.
MIN_PIXEL_AGREEMENT = {"fp32": 0.999, "auto": 0.995}
COMPARED_ITEM_FIELDS = ("confidence", "area_px", "area_share", "x_min", "y_max", "y_in_figure", "parts")


def build_untrained_paper_checkpoint(calibration_image: bytes) -> Checkpoint:
    """Return a `paper` checkpoint with random weights and an int8 calibration."""
    config = PRESETS["paper"]
    torch.manual_seed(0)
    model = EGResNet(config.architecture, len(config.classes))
    for block in model.backbone.modules():
        if hasattr(block, "bn3"):
            # Small residual branches keep the activations within the range of fp16.
            torch.nn.init.constant_(block.bn3.weight, 0.1)
    pixels = preprocess_image(calibration_image, config.sliding_window).pixels
    calibration = compute_calibration(Checkpoint.create(model, config), [pixels])
    return Checkpoint.create(model, config, calibration)


def validate_label_maps(images: list[bytes], device: str) -> None:
    """Exit with an error if the label maps on `device` differ from those on the CPU in fp32."""
    for windows in ("shared", "exact"):
        expected_results = Parser.load(windows=windows, precision="fp32", device="cpu").parse(images)
        for precision, min_agreement in MIN_PIXEL_AGREEMENT.items():
            results = Parser.load(windows=windows, precision=precision, device=device).parse(images)
            agreement = np.mean(
                [
                    (result.label_map == expected.label_map).mean()
                    for result, expected in zip(results, expected_results, strict=True)
                ]
            )
            print(f"{device} {windows} {precision}: {agreement:.4%} of pixels match the CPU in fp32")
            if agreement < min_agreement:
                raise SystemExit(
                    f"Pixel agreement {agreement:.4%} is below the minimum of {min_agreement:.1%}."
                )


@torch.inference_mode()
def validate_postprocessing(image: bytes, device: str) -> None:
    """Exit with an error if `device` and the CPU extract different items from the same logits."""
    parser = Parser.load(precision="fp32", device="cpu")
    # A batch of two, so that the comparison covers an image at a nonzero offset in the batch.
    model_inputs = [preprocess_image(image, parser.config.sliding_window)] * 2
    pixels = torch.from_numpy(np.stack([model_input.pixels for model_input in model_inputs]))
    sizes = [(model_input.height, model_input.width) for model_input in model_inputs]
    opaque_masks = [model_input.opaque_mask for model_input in model_inputs]
    logits = parser.engine(pixels)

    expected_result = extract_items(logits, pixels, sizes, opaque_masks, parser.config)[-1]
    result = extract_items(logits.to(device), pixels.to(device), sizes, opaque_masks, parser.config)[-1]
    for item, expected_item in zip(result.items, expected_result.items, strict=True):
        values = [getattr(item, field) for field in COMPARED_ITEM_FIELDS]
        expected_values = [getattr(expected_item, field) for field in COMPARED_ITEM_FIELDS]
        names_match = (item.label, item.color_name) == (expected_item.label, expected_item.color_name)
        if not names_match or not np.allclose(values, expected_values, rtol=0.01):
            raise SystemExit(f"Postprocessing on {device} returned {item}; on the CPU, {expected_item}.")


def measure_matmul_throughput(matrix_size: int = 2048) -> dict[str, float]:
    """Return the CPU's matrix multiplication throughput in GOP/s, for each precision that it supports."""
    fp32_matrix = torch.randn(matrix_size, matrix_size)
    # fp32 goes through oneDNN, because torch's default fp32 kernel is slow on AMD CPUs.
    onednn_matrix = fp32_matrix.to_mkldnn()
    kernels = {"fp32": lambda: torch.nn.functional.linear(onednn_matrix, onednn_matrix)}
    if supports_bf16(torch.device("cpu")):
        bf16_matrix = fp32_matrix.bfloat16()
        kernels["bf16"] = lambda: bf16_matrix @ bf16_matrix
    if torch.cpu._is_vnni_supported():
        int8_matrix = (fp32_matrix * 20).to(torch.int8)
        kernels["int8"] = lambda: torch._int_mm(int8_matrix, int8_matrix)
    giga_operations = 2 * matrix_size**3 / 1e9
    return {precision: giga_operations / measure_seconds(kernel, 5) for precision, kernel in kernels.items()}


def count_giga_operations(checkpoint: Checkpoint, image: bytes) -> float:
    """Return the number of arithmetic operations in the engine's forward pass for `image`, in billions."""
    parser = Parser.load(checkpoint, precision="fp32", device="cpu")
    pixels = torch.tensor(preprocess_image(image, parser.config.sliding_window).pixels)
    engine = parser.engine.requires_grad_(False)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        engine(pixels[None])
    return counter.get_total_flops() / 1e9


def get_baseline_dtypes(device: str) -> dict[str, torch.dtype]:
    """Return the precisions for the baselines. Emulated bf16 is slower than fp32, so it is excluded."""
    if supports_bf16(torch.device(device)):
        return {"fp32": torch.float32, "bf16": torch.bfloat16}
    return {"fp32": torch.float32}


def benchmark_engine(name: str, checkpoint: Checkpoint, images: list[bytes], device: str) -> float:
    """Print the throughput of `checkpoint` in its default precision, and return the seconds per image."""
    parser = Parser.load(checkpoint, device=device)
    seconds = measure_seconds_per_image(parser, images)
    giga_operations = count_giga_operations(checkpoint, images[0])
    print(f"{name}, {parser.engine.precision}: {seconds * 1e3:.1f} ms per image, {1 / seconds:.1f} images/s")
    print(f"  operations: {giga_operations:.1f} GOP per image, at {giga_operations / seconds:.0f} GOP/s")
    return seconds


def benchmark_compiled_engine(checkpoint: Checkpoint, images: list[bytes], device: str) -> None:
    parser = Parser.load(checkpoint, precision="fp32" if device == "cpu" else "auto", device=device)
    parser.engine.compile(mode="reduce-overhead")
    parser.parse(images)  # Compiles every input shape before the timing starts.
    print(f"  with torch.compile and CUDA graphs: {measure_seconds_per_image(parser, images) * 1e3:.1f} ms")


def benchmark_image_sizes(parser: Parser, directory: Path | None, count: int, engine_seconds: float) -> None:
    """Print the time per image at other image sizes, relative to `engine_seconds`."""
    cases = {f"{width}x{height}": [(width, height)] for width, height in IMAGE_SIZES}
    cases["mixed sizes"] = MIXED_IMAGE_SIZES
    for name, sizes in cases.items():
        images = [image for size in sizes for image in load_jpegs(directory, count, size)]
        print(f"  {name}: {measure_seconds_per_image(parser, images) / engine_seconds:.2f}x the time")


def benchmark_baselines(
    preset: str, checkpoint: Checkpoint, images: list[bytes], device: str, engine_seconds: float
) -> None:
    """Print the time per image of each baseline, and the engine's speedup over it."""
    baselines = {}
    for precision, dtype in get_baseline_dtypes(device).items():
        baselines[f"naive sliding window, {precision}"] = NaiveSlidingWindow(
            checkpoint.build_model(), checkpoint.config.sliding_window, dtype, device
        )
        if preset == "compact":
            baselines[f"SegFormer-B2, {precision}"] = SegFormer(dtype, device)

    # The baselines are about an order of magnitude slower than the engine, so they get fewer images.
    baseline_images = images[: max(1, len(images) // 8)]
    repeat_count = 3 if preset == "compact" else 1
    for name, baseline in baselines.items():
        seconds = measure_seconds_per_image(baseline, baseline_images, repeat_count)
        print(f"  {name}: {seconds * 1e3:.1f} ms; speedup {seconds / engine_seconds:.1f}x")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "images", type=Path, nargs="?", help="a directory of JPEGs (default: synthetic images)"
    )
    parser.add_argument("--count", type=int, default=48, help="the number of distinct images")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--compile", action="store_true", help="also time the engine with torch.compile")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = arguments.device
    images = load_jpegs(arguments.images, arguments.count)
    print(describe_machine())
    if device == "cuda":
        validate_label_maps(images[:8], device)
        validate_postprocessing(images[0], device)
        print(torch.cuda.get_device_name())
        images *= GPU_IMAGE_REPEAT_COUNT
    else:
        for precision, throughput in measure_matmul_throughput().items():
            print(f"matrix multiplication, {precision}: {throughput:.0f} GOP/s")
    print("baseline precisions:", ", ".join(get_baseline_dtypes(device)))

    # `paper` is about five times as slow as `compact`, so it gets fewer images.
    cases = [
        ("compact", load_checkpoint(), images),
        ("paper", build_untrained_paper_checkpoint(images[0]), images[: max(1, len(images) // 6)]),
    ]
    for preset, checkpoint, preset_images in cases:
        engine_seconds = benchmark_engine(preset, checkpoint, preset_images, device)
        if arguments.compile:
            benchmark_compiled_engine(checkpoint, preset_images, device)
        if preset == "compact":
            parser = Parser.load(checkpoint, device=device)
            latency_seconds = measure_seconds_per_image(parser, images[:1], repeat_count=9)
            print(f"  latency of a single image: {latency_seconds * 1e3:.1f} ms")
            count_per_size = min(arguments.count, MAX_IMAGES_PER_SIZE)
            benchmark_image_sizes(parser, arguments.images, count_per_size, engine_seconds)
        benchmark_baselines(preset, checkpoint, preset_images, device, engine_seconds)

    peak_memory_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"peak memory, including the baselines: {peak_memory_gb:.1f} GB")


if __name__ == "__main__":
    main()
