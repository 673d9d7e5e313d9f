"""Time whole egparse commands: cold start, from disk, from S3, as a deployment, and against baselines."""

import argparse
import importlib.util
import io
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

from benchmarks.timing import describe_machine, load_jpegs, measure_seconds, measure_seconds_per_image
from egmodel import Parser
from egmodel.classes import CFPD_CLASSES
from pipelines.datasets.directory import DatasetWriter
from pipelines.storage import resolve_path
from tests.fixtures.processes import BIN_DIRECTORY, run_egparse_serve
from tests.fixtures.s3_server import S3Server
from tests.fixtures.tables import read_table

EGPARSE = BIN_DIRECTORY / "egparse"
PREFECT = BIN_DIRECTORY / "prefect"
SMALL_IMAGE_COUNT = 10
MAX_DISTINCT_IMAGES = 1000
S3_DELAY_SECONDS = 0.05
MEMORY_POLL_INTERVAL_SECONDS = 1


@dataclass(frozen=True)
class CommandUsage:
    """The wall time and peak resident memory of a command."""

    seconds: float
    main_process_bytes: int
    largest_process_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.seconds:.1f} s; peak memory {self.largest_process_bytes / 2**30:.2f} GB in the largest "
            f"process, {self.main_process_bytes / 2**30:.2f} GB in the main process"
        )


def measure_command(*command: object, environment: dict[str, str] | None = None) -> CommandUsage:
    """Run `command` while sampling the memory of its process tree. Exit with an error if it fails."""
    arguments = [str(argument) for argument in command]
    main_process_bytes = 0
    largest_process_bytes = 0
    with tempfile.TemporaryFile("w+") as log_file:
        start_time = time.perf_counter()
        with psutil.Popen(arguments, env=environment, stdout=log_file, stderr=log_file) as process:
            while process.poll() is None:
                with suppress(psutil.Error):  # A process can exit between the listing and the query.
                    main_process_bytes = max(main_process_bytes, process.memory_info().rss)
                    child_bytes = [child.memory_info().rss for child in process.children(recursive=True)]
                    largest_process_bytes = max(largest_process_bytes, main_process_bytes, *child_bytes)
                with suppress(psutil.TimeoutExpired):
                    process.wait(MEMORY_POLL_INTERVAL_SECONDS)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            log_file.seek(0)
            raise SystemExit(f"{log_file.read()}\n{shlex.join(arguments)} exited with {process.returncode}.")
    return CommandUsage(seconds, main_process_bytes, largest_process_bytes)


def write_catalog(url: str | Path, images: list[bytes], count: int) -> str:
    """Write `count` files under `url`, repeating `images` as needed, and return `url` as a string."""
    directory = resolve_path(str(url))
    for index, image in enumerate(islice(cycle(images), count)):
        # Decoders ignore the suffix. It gives each file its own content hash, so that no result is reused.
        (directory / f"{index:06d}.jpg").write(image + index.to_bytes(4))
    return str(url)


def compute_steady_state_throughput(output: str) -> float:
    """Return the images per second after the first 10 % of the images, which excludes start-up."""
    timestamps = read_table(output, "images").parsed_at.sort_values()
    start_time = timestamps.iloc[len(timestamps) // 10]
    duration_seconds = (timestamps.iloc[-1] - start_time).total_seconds()
    if duration_seconds == 0:
        return float("nan")  # All images were in one chunk.
    return (timestamps > start_time).sum() / duration_seconds


class PipelineBenchmark:
    """The benchmark cases, which share one catalog on disk.

    Args:
        image_directory: A directory of JPEGs, or None for synthetic images.
        image_count: The number of images in the catalog.
        work_directory: An empty directory for catalogs and outputs.
    """

    def __init__(self, image_directory: Path | None, image_count: int, work_directory: Path) -> None:
        self.image_directory = image_directory
        self.image_count = image_count
        self.work_directory = work_directory
        self.images = load_jpegs(image_directory, min(image_count, MAX_DISTINCT_IMAGES))
        self.disk_source = write_catalog(work_directory / "catalog", self.images, image_count)
        self.disk_seconds: float | None = None

    def time_cold_start(self) -> None:
        seconds = measure_seconds(
            lambda: subprocess.run([EGPARSE, "--help"], capture_output=True, check=True), 5
        )
        print(f"--help: {seconds:.2f} s")
        large_images = load_jpegs(self.image_directory, 2, (4000, 6000))
        for name, images in (("original size", self.images), ("24 MP", large_images)):
            source = write_catalog(self.work_directory / name, images, SMALL_IMAGE_COUNT)
            usage = measure_command(EGPARSE, "parse", source, f"{source}-tables")
            print(f"{SMALL_IMAGE_COUNT} images, {name}: {usage}")

    def time_disk(self) -> None:
        self.disk_seconds = self._time_parse("from disk", self.disk_source, f"{self.work_directory}/tables")

    def time_s3(self) -> None:
        server = S3Server()
        bucket = server.create_bucket()
        source = write_catalog(f"{bucket}/catalog", self.images, self.image_count)
        server.delay_seconds = S3_DELAY_SECONDS
        self._time_parse(
            f"from S3 with {S3_DELAY_SECONDS * 1e3:.0f} ms per request", source, f"{bucket}/tables"
        )

    def time_deployment(self) -> None:
        small_source = write_catalog(self.work_directory / "small-catalog", self.images, SMALL_IMAGE_COUNT)
        with run_egparse_serve(self.work_directory) as (_, _, environment):
            for count, source in ((SMALL_IMAGE_COUNT, small_source), (self.image_count, self.disk_source)):
                command = [PREFECT, "deployment", "run", "parse-catalog/default", "--watch"]
                parameters = ["-p", f"source={source}", "-p", f"output={source}-tables"]
                usage = measure_command(*command, *parameters, environment=environment)
                print(f"{count} images, as a deployment run: {usage.seconds:.1f} s")

    def time_evaluate(self) -> None:
        """Time `egparse evaluate` with all-background masks, which cost the same as real masks."""
        for count in sorted({SMALL_IMAGE_COUNT, self.image_count}):
            directory = self.work_directory / f"dataset-{count}"
            writer = DatasetWriter(resolve_path(str(directory)), CFPD_CLASSES)
            for index, image in enumerate(islice(cycle(self.images), count)):
                width, height = Image.open(io.BytesIO(image)).size
                writer.add_sample(f"{index}.jpg", image, np.zeros((height, width), np.uint8))
            usage = measure_command(EGPARSE, "evaluate", directory, "--split", "all")
            print(f"evaluate, {count} images: {usage}")

    def time_baseline(self, framework: str) -> None:
        if importlib.util.find_spec(framework) is None:
            print(f"Skipping the {framework} baseline: {framework} is not installed.")
            return
        if self.disk_seconds is None:
            self.time_disk()
        output = self.work_directory / f"{framework}-tables"
        usage = measure_command(
            sys.executable, "-m", "benchmarks.baseline_pipelines", framework, self.disk_source, output
        )
        row_count = len(pd.read_parquet(output, columns=["path"]))
        if row_count != self.image_count:
            raise SystemExit(f"The {framework} baseline wrote {row_count} rows; expected {self.image_count}.")
        print(f"{framework} baseline: {usage}; {usage.seconds / self.disk_seconds:.1f}x the time of egparse")

    def _time_parse(self, description: str, source: str, output: str) -> float:
        """Time a full run and a run with no changes, and return the seconds of the full run."""
        parser = Parser.load(device="cpu")
        engine_images = self.images[:: len(self.images) // 100 + 1]  # At most 100 images.

        # The engine is timed before and after the command, to average out changes in the host's load.
        engine_seconds_before = measure_seconds_per_image(parser, engine_images, repeat_count=1)
        usage = measure_command(EGPARSE, "parse", source, output)
        engine_seconds_after = measure_seconds_per_image(parser, engine_images, repeat_count=1)
        engine_throughput = 2 / (engine_seconds_before + engine_seconds_after)
        throughput = compute_steady_state_throughput(output)

        print(f"{self.image_count} images {description}: {usage}")
        print(
            f"  steady state: {throughput:.1f} images/s, {throughput / engine_throughput:.2f} of the "
            f"engine-only throughput of {engine_throughput:.1f} images/s"
        )
        print(f"  run with no changes: {measure_command(EGPARSE, 'parse', source, output).seconds:.1f} s")
        return usage.seconds


CASES = {
    "cold": PipelineBenchmark.time_cold_start,
    "disk": PipelineBenchmark.time_disk,
    "s3": PipelineBenchmark.time_s3,
    "deployment": PipelineBenchmark.time_deployment,
    "evaluate": PipelineBenchmark.time_evaluate,
    "ray": lambda benchmark: benchmark.time_baseline("ray"),
    "daft": lambda benchmark: benchmark.time_baseline("daft"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "images", type=Path, nargs="?", help="a directory of JPEGs (default: synthetic images)"
    )
    parser.add_argument("--count", type=int, default=1000, help="the number of images in the catalog")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    arguments = parser.parse_args()

    sys.stdout.reconfigure(line_buffering=True)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as work_directory:
        benchmark = PipelineBenchmark(arguments.images, arguments.count, Path(work_directory))
        for case_name in arguments.cases:
            CASES[case_name](benchmark)


if __name__ == "__main__":
    main()
