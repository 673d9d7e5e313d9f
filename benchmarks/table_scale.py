"""Time planning, commits, a filtered query and the HTML report on large synthetic tables.

Inference is replaced by a job that stages prepared rows, so the throughput is the coordinator's ceiling.
CPU time covers all threads, and equals the wall time on one idle core apart from disk waits.

The tables, including their masks, are written to a temporary directory under TMPDIR.
"""

import argparse
import math
import multiprocessing
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter, process_time
from typing import Self
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from egmodel.checkpoint import load_checkpoint
from pipelines.exports.report import write_report
from pipelines.parsing import pipeline
from pipelines.parsing.chunking import CPU_CHUNK_SIZE
from pipelines.parsing.config import ParseConfig
from pipelines.parsing.job_config import ParseJobConfig
from pipelines.parsing.planner import SHARD_CAPACITY
from pipelines.progress import NullProgressReporter
from pipelines.storage import FileEntry, LocalPath, StoragePath, resolve_path
from pipelines.storage.arrow_ipc import deserialize_table, serialize_table
from pipelines.tables.paths import get_shard_path
from pipelines.tables.schema import CHANGES_SCHEMA, ITEMS_SCHEMA, conform_rows
from pipelines.tables.shards import read_shard, serialize_shard

SYNTHETIC_SOURCE_URL = "/catalog/images"
CHUNKS_PER_POLL = 160  # about 5,000 images
CHANGED_IMAGE_COUNT = 100


def format_image_id(image_index: int) -> str:
    """Return a realistic id. The multiplier makes the sort order of the ids differ from the index order."""
    return f"season-{image_index % 40}/sku-{image_index * 7919 % 10**8:08d}/front.jpg"


def get_source_version(image_id: str) -> str:
    """Return the version of an unchanged image, which is as long as an ETag."""
    return image_id.rjust(32, "0")[-32:]


def get_image_indices(shard_index: int) -> range:
    return range(shard_index * SHARD_CAPACITY, (shard_index + 1) * SHARD_CAPACITY)


@dataclass(frozen=True)
class SyntheticSource(LocalPath):
    """A source directory whose listing has `image_count` files that do not exist on disk."""

    image_count: int = 0
    changed_indices: range = range(0)

    def walk(self, *, recursive: bool = True) -> Iterator[FileEntry]:
        for index in range(self.image_count):
            image_id = format_image_id(index)
            version = "changed" if index in self.changed_indices else get_source_version(image_id)
            yield FileEntry(image_id, version)


def replace_column(table: pa.Table, name: str, values: pa.Array | list) -> pa.Table:
    field = table.field(name)
    return table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))


class ShardTemplate:
    """One full shard, made by repeating the rows of the first shard of the tables in `output`."""

    def __init__(self, output: StoragePath) -> None:
        images, _ = read_shard(output, "images", 0)
        items, _ = read_shard(output, "items", 0)
        # For each row of the full shard, the row of `images` that it copies.
        source_rows = np.arange(SHARD_CAPACITY) % len(images)
        # For each row of `items`, the row of `images` that it belongs to.
        item_source_rows = pc.index_in(items["image_id"], images["image_id"].combine_chunks()).to_numpy()
        self.item_image_rows, item_rows = np.nonzero(source_rows[:, None] == item_source_rows)
        self.images = images.take(source_rows)
        self.items = items.take(item_rows)
        # With the default model and settings, the rows are not outdated.
        default_ids = {"model_id": load_checkpoint().id, "settings_id": ParseConfig("", "").settings_id}
        for name, value in default_ids.items():
            self.images = replace_column(self.images, name, [value] * SHARD_CAPACITY)

    def write_shard(self, output: StoragePath, shard_index: int) -> None:
        """Write the template with new image ids. The URIs still refer to the template's images."""
        image_ids = pa.array(map(format_image_id, get_image_indices(shard_index)))
        images = replace_column(self.images, "image_id", image_ids)
        items = replace_column(self.items, "image_id", image_ids.take(self.item_image_rows))
        self._write_files(output, shard_index, images, items)

    def build_changes(self, pending_images: pa.Table, start: int) -> pa.Table:
        """Return the results of one chunk: template rows from `start` on, with the chunk's image ids."""
        row_count = len(pending_images)
        start %= SHARD_CAPACITY - CPU_CHUNK_SIZE
        offsets = np.searchsorted(self.item_image_rows, np.arange(start, start + row_count + 1))
        image_ids = pending_images["image_id"].combine_chunks()
        item_image_ids = image_ids.take(self.item_image_rows[offsets[0] : offsets[-1]] - start)
        items = replace_column(self.items[offsets[0] : offsets[-1]], "image_id", item_image_ids)
        images = self.images[start : start + row_count]
        columns = dict(zip(images.column_names, images.columns, strict=True)) | {
            "image_id": image_ids,
            "uri": pending_images["uri"],
            "shard": pending_images["shard"],
            "source_version": list(map(get_source_version, image_ids.to_pylist())),
            "error_kind": pa.nulls(row_count),
            "items": pa.ListArray.from_arrays(offsets - offsets[0], items.to_struct_array().combine_chunks()),
        }
        return conform_rows(pa.table(columns), CHANGES_SCHEMA)

    def write_planning_shard(self, output: StoragePath, shard_index: int) -> None:
        """Write a shard that matches `SyntheticSource`. Planning reads no items, so it has none."""
        image_indices = get_image_indices(shard_index)
        image_ids = [format_image_id(index) for index in image_indices]
        images = replace_column(self.images, "image_id", image_ids)
        images = replace_column(
            images, "uri", [f"{SYNTHETIC_SOURCE_URL}/{image_id}" for image_id in image_ids]
        )
        images = replace_column(images, "source_version", list(map(get_source_version, image_ids)))
        self._write_files(output, shard_index, images, self.items[:0])

    @staticmethod
    def _write_files(output: StoragePath, shard_index: int, images: pa.Table, items: pa.Table) -> None:
        for table_name, rows in (("images", images), ("items", items)):
            get_shard_path(output, table_name, shard_index).write(serialize_shard(rows, "synthetic"))


def prepare_synthetic_run(source: SyntheticSource, output: StoragePath) -> pipeline.RunContext:
    with tempfile.TemporaryDirectory() as empty_directory:
        return replace(pipeline.prepare_run(ParseConfig(empty_directory, output.url)), source=source)


def time_planning(output: StoragePath, existing_count: int) -> str:
    """Plan a run that adds 1 % new images to the `existing_count` images in `output`."""
    start_time = process_time()
    source = SyntheticSource(SYNTHETIC_SOURCE_URL, existing_count + existing_count // 100)
    run_plan = pipeline.plan_run(prepare_synthetic_run(source, output))
    seconds = process_time() - start_time
    plan, shard_count = run_plan.plan, run_plan.shard_count

    peak_memory_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    target_shards = pc.unique(plan.pending_images["shard"]).to_pylist()
    rewritten_count = sum(shard_index < shard_count for shard_index in target_shards)
    return (
        f"planning over {existing_count:,} images: CPU time {seconds:.1f} s, {peak_memory_gb:.2f} GB; "
        f"{plan.counts}; rewrites {rewritten_count} of {shard_count} shards"
    )


def benchmark_planning(template: ShardTemplate, output: StoragePath, max_shard_count: int) -> None:
    """Time planning at a tenth of `max_shard_count` shards, and at `max_shard_count`."""
    written_count = 0
    for shard_count in (math.ceil(max_shard_count / 10), max_shard_count):
        for shard_index in range(written_count, shard_count):
            template.write_planning_shard(output, shard_index)
        written_count = shard_count
        # A new process for each size, so that the peak memory is that of planning alone.
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as executor:
            print(executor.submit(time_planning, output, shard_count * SHARD_CAPACITY).result())


class StubJob:
    """Replaces the Ray job. It encodes its result files in advance, and stages some on each poll.

    Attributes:
        setup_cpu_seconds: The CPU time of the encoding, which workers spend in a real run.
    """

    def __init__(self, template: ShardTemplate) -> None:
        self.template = template
        self.setup_cpu_seconds = 0.0
        self._chunk_files: list[tuple[Path, Path]] = []

    @contextmanager
    def submit_job(self, module: str, config_file: StoragePath, **options: object) -> Iterator[Self]:
        start_time = process_time()
        job_config = ParseJobConfig.read(config_file)
        pending_images = deserialize_table(job_config.pending_images_file.read())
        results_directory = Path(job_config.results_directory.url)
        results_directory.mkdir(exist_ok=True)
        for start in range(0, len(pending_images), CPU_CHUNK_SIZE):
            changes = self.template.build_changes(pending_images[start : start + CPU_CHUNK_SIZE], start)
            prepared_file = results_directory.with_name(f"{start}.arrow")
            prepared_file.write_bytes(serialize_table(changes))
            self._chunk_files.append((prepared_file, results_directory / prepared_file.name))
        self.setup_cpu_seconds = process_time() - start_time
        yield self

    def is_running(self) -> bool:
        for prepared_file, result_file in self._chunk_files[:CHUNKS_PER_POLL]:
            prepared_file.rename(result_file)
        del self._chunk_files[:CHUNKS_PER_POLL]
        return bool(self._chunk_files)


def time_run(template: ShardTemplate, source: SyntheticSource, output: StoragePath, description: str) -> None:
    """Time a whole run with a `StubJob`."""
    job = StubJob(template)
    file_versions = dict(output.walk()) if Path(output.url).exists() else {}
    start_time = process_time()
    run = prepare_synthetic_run(source, output)
    with patch.object(pipeline, "submit_job", job.submit_job), pipeline.acquire_write_lease(run) as writer:
        run_plan = pipeline.plan_run(run)
        commit_start_time = process_time()
        summary = pipeline.execute_plan(run, run_plan, writer, NullProgressReporter())
    planning_seconds = commit_start_time - start_time
    commit_seconds = process_time() - commit_start_time - job.setup_cpu_seconds
    written_count = sum(
        name.endswith(".parquet") and file_versions.get(name) != version for name, version in output.walk()
    )
    print(
        f"{description}: {summary.attempted_count:,} images with {summary.item_count:,} items; CPU time "
        f"{planning_seconds:.1f} s to plan and {commit_seconds:.1f} s to commit, "
        f"{summary.attempted_count / (planning_seconds + commit_seconds):,.0f} images/s; "
        f"{written_count:,} files written"
    )


def benchmark_coordinator(template: ShardTemplate, output: StoragePath, image_count: int) -> None:
    """Time a first run, and then a run in which images of different shards have changed."""
    time_run(template, SyntheticSource(SYNTHETIC_SOURCE_URL, image_count), output, "first run")
    changed_indices = range(0, image_count, math.ceil(image_count / CHANGED_IMAGE_COUNT))
    changed_source = SyntheticSource(SYNTHETIC_SOURCE_URL, image_count, changed_indices)
    time_run(template, changed_source, output, "scattered changes")


def benchmark_query(output: StoragePath, item_count: int) -> None:
    columns = [name for name in ITEMS_SCHEMA.names if name != "mask"]
    start_time = perf_counter()
    dresses = pd.read_parquet((output / "items").url, columns=columns, filters=[("label", "==", "dress")])
    print(f"reading {len(dresses):,} dresses among {item_count:,} items: {perf_counter() - start_time:.2f} s")


def benchmark_report(output: StoragePath, report_path: Path, image_count: int) -> None:
    start_time = perf_counter()
    write_report(output.url, str(report_path))
    seconds = perf_counter() - start_time
    print(f"report on {image_count:,} images: {seconds:.1f} s, {report_path.stat().st_size / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the OUTPUT of a parse run whose source images still exist")
    parser.add_argument(
        "--count", type=int, default=10**6, help="the number of images, and of items to query"
    )
    parser.add_argument("--commit-count", type=int, default=10**5, help="the number of images to commit")
    parser.add_argument("--only", choices=["planning", "commits", "queries"], help="run one part")
    arguments = parser.parse_args()

    template = ShardTemplate(resolve_path(arguments.output))
    shard_count = math.ceil(arguments.count / SHARD_CAPACITY)
    with tempfile.TemporaryDirectory() as work_directory:
        if arguments.only in (None, "planning"):
            benchmark_planning(template, resolve_path(f"{work_directory}/planning"), shard_count)
        if arguments.only in (None, "commits"):
            benchmark_coordinator(template, resolve_path(f"{work_directory}/commits"), arguments.commit_count)
        if arguments.only in (None, "queries"):
            output = resolve_path(f"{work_directory}/tables")
            query_shard_count = min(shard_count, math.ceil(arguments.count / len(template.items)))
            for shard_index in range(query_shard_count):
                template.write_shard(output, shard_index)
            benchmark_query(output, query_shard_count * len(template.items))

            for shard_index in range(query_shard_count, shard_count):
                template.write_shard(output, shard_index)
            benchmark_report(output, Path(work_directory, "report.html"), shard_count * SHARD_CAPACITY)


if __name__ == "__main__":
    main()
