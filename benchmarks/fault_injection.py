"""Inject HTTP faults, process kills, a stalled coordinator and S3 errors into parse runs.

Exits with status 1 if any read returns rows that match no version of their image, or if the tables
differ from the catalog after a completed run.
"""

import argparse
import random
import subprocess
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress

import pandas as pd
import psutil
import pyarrow.fs

from benchmarks.fault_catalog import (
    COMPARED_COLUMNS,
    DISTINCT_IMAGE_COUNT,
    ItemRows,
    add_random_suffix,
    build_images,
    group_rows_by_image,
)
from benchmarks.http_faults import run_http_scenarios
from pipelines.storage import resolve_path
from pipelines.tables.paths import get_shard_path
from pipelines.tables.state import TableState
from tests.fixtures.models import write_small_model
from tests.fixtures.processes import BIN_DIRECTORY, wait_until
from tests.fixtures.s3_server import S3Server
from tests.fixtures.tables import read_table

READ_INTERVAL_SECONDS = 0.3
S3_FAILURE_RATE = 0.1

WORKER = "worker"
RAY_DRIVER = "Ray driver"
COORDINATOR = "coordinator"
COMMITTING_COORDINATOR = "coordinator during a commit"
KILL_TARGET_WEIGHTS = {WORKER: 3, RAY_DRIVER: 1, COORDINATOR: 1, COMMITTING_COORDINATOR: 1}


def is_result_request(method: str, path: str) -> bool:
    return "/results/" in path


def is_commit_request(method: str, path: str) -> bool:
    return method == "PUT" and path.endswith((".intent", ".parquet"))


def find_target_processes(coordinator: psutil.Popen, target: str) -> list[psutil.Process]:
    if target == WORKER:
        descendants = coordinator.children(recursive=True)
        return [process for process in descendants if "MapWorker" in " ".join(process.cmdline())]
    if target == RAY_DRIVER:
        return coordinator.children()
    return [coordinator]


class FaultInjector:
    """A catalog on a loopback S3 server, the expected rows of its images, and the fault scenarios.

    Args:
        work_directory: An empty directory for the model checkpoint.
        image_count: The maximum number of images in the catalog.
    """

    def __init__(self, work_directory: str, image_count: int) -> None:
        self.image_count = image_count
        self.rng = random.Random(0)
        self.server = S3Server()
        bucket = self.server.create_bucket()
        self.source = resolve_path(f"{bucket}/catalog")
        self.output = resolve_path(f"{bucket}/tables")
        self.model = write_small_model(work_directory)

        self.images, self.expected_rows = build_images(self.model)
        # For each image id, the expected rows of every version of its file, oldest first.
        self.row_history: dict[str, list[ItemRows]] = defaultdict(list)

        self.read_counts: Counter[str] = Counter()
        self.invalid_reads: list[tuple[str, str, ItemRows]] = []

    def modify_catalog(self, modified_count: int) -> None:
        """Add or overwrite `modified_count` random files of the catalog."""
        for file_index in self.rng.sample(range(self.image_count), modified_count):
            image_id = f"{file_index}.jpg"
            image_index = self.rng.randrange(DISTINCT_IMAGE_COUNT)
            self.row_history[image_id].append(self.expected_rows[image_index])
            (self.source / image_id).write(add_random_suffix(self.images[image_index], self.rng))

    def start_run(self) -> psutil.Popen:
        command = [
            BIN_DIRECTORY / "egparse",
            "parse",
            "--ray-address=local",  # a small run would otherwise start no Ray process to kill
            self.source.url,
            self.output.url,
            "--model",
            self.model,
        ]
        return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    def read_until_stopped(self, stop_event: threading.Event) -> None:
        """Poll `items` with two S3 clients, and record rows that match no version of their image."""
        arrow_filesystem = pyarrow.fs.S3FileSystem(endpoint_override=self.server.url, region="us-east-1")
        items_path = (self.output / "items").url.removeprefix("s3://")
        readers = {
            "s3fs": lambda: read_table(self.output.url, "items"),
            "pyarrow": lambda: pd.read_parquet(
                items_path, columns=COMPARED_COLUMNS, filesystem=arrow_filesystem
            ),
        }
        while not stop_event.wait(READ_INTERVAL_SECONDS):
            for reader_name, read_items in readers.items():
                try:
                    items = read_items()
                except Exception:  # A read during a commit may fail, but must not return wrong rows.
                    self.read_counts[f"{reader_name} errors"] += 1
                    continue
                self.read_counts[reader_name] += 1
                for image_id, rows in group_rows_by_image(items).items():
                    if rows not in self.row_history.get(image_id, []):
                        self.invalid_reads.append((reader_name, image_id, rows))

    def run_and_verify(self, scenario: str, s3_failure_rate: float = 0) -> None:
        """Complete one run, and assert that the tables match the current catalog."""
        self.server.failure_rate = s3_failure_rate
        coordinator = self.start_run()
        _, stderr = coordinator.communicate()
        self.server.failure_rate = 0
        assert coordinator.returncode == 0, stderr

        images = read_table(self.output.url, "images")
        assert sorted(images.image_id) == sorted(self.row_history)
        assert set(images.status) == {"ok"}
        expected_rows = {image_id: history[-1] for image_id, history in self.row_history.items()}
        assert group_rows_by_image(read_table(self.output.url, "items")) == expected_rows
        print(f"after {scenario}: {len(images)} images, no rows lost or duplicated", flush=True)

    def wait_for_request(self, coordinator: psutil.Popen, predicate: Callable[[str, str], bool]) -> None:
        """Wait until the S3 server receives a request that matches `predicate`, or `coordinator` exits."""
        self.server.requests.clear()
        wait_until(
            lambda: (
                coordinator.poll() is not None or any(predicate(*request) for request in self.server.requests)
            )
        )

    def wait_for_kill_point(self, coordinator: psutil.Popen, target: str) -> None:
        """Wait a random time, so that kills occur during start-up, inference and commits."""
        if self.rng.random() < 0.75:
            self.wait_for_request(coordinator, is_result_request)
        if target == COMMITTING_COORDINATOR:
            self.wait_for_request(coordinator, is_commit_request)
            time.sleep(self.rng.uniform(0, 0.15))
        else:
            time.sleep(self.rng.uniform(0, 3))

    def inject_kills(self, kill_count: int) -> None:
        """Send SIGKILL to `kill_count` random processes, and start a new run whenever one has ended."""
        kill_counts: Counter[str] = Counter()
        coordinator = None
        while kill_counts.total() < kill_count:
            if coordinator is None or coordinator.poll() is not None:
                self.modify_catalog(self.image_count // 2)
                coordinator = self.start_run()
            (target,) = self.rng.choices(list(KILL_TARGET_WEIGHTS), list(KILL_TARGET_WEIGHTS.values()))
            self.wait_for_kill_point(coordinator, target)
            with suppress(psutil.Error):  # The target can exit before the kill.
                candidates = find_target_processes(coordinator, target)
                if candidates and coordinator.poll() is None:
                    self.rng.choice(candidates).kill()
                    kill_counts[target] += 1
                    if target != WORKER:
                        coordinator.communicate()
        if not coordinator.stderr.closed:  # The last target was a worker, so its run continues.
            coordinator.communicate()
        self.run_and_verify(f"kills {dict(kill_counts)}")

    def is_lease_expired(self) -> bool:
        time.sleep(1)  # Limits the polling rate, because each call is an S3 request.
        return not TableState.read(self.output).owner.is_alive()

    def inject_stall(self) -> None:
        """Suspend a coordinator in a commit, and assert that it cannot write after another run takes over."""
        self.modify_catalog(self.image_count // 4)
        stalled_coordinator = self.start_run()

        def suspend_at_shard_write(method: str, path: str) -> tuple[int, str] | None:
            if method != "PUT" or not path.endswith(".parquet"):
                return None
            self.server.request_hook = lambda *_: None
            stalled_coordinator.suspend()
            return 503, "SlowDown"  # A retryable error, so the coordinator repeats the write when resumed.

        self.server.request_hook = suspend_at_shard_write
        wait_until(lambda: stalled_coordinator.status() == psutil.STATUS_STOPPED)
        _, stderr = self.start_run().communicate()
        assert "is being written by" in stderr, stderr

        self.modify_catalog(self.image_count // 4)
        wait_until(self.is_lease_expired)
        self.run_and_verify("the lease of a stalled coordinator expired")

        shard_path = get_shard_path(self.output, "items", 0)
        expected_version = shard_path.get_version()
        stalled_coordinator.resume()
        _, stderr = stalled_coordinator.communicate()
        assert "Another run acquired the lease" in stderr, stderr
        assert shard_path.get_version() == expected_version
        self.run_and_verify("the stalled coordinator resumed")

    def inject_s3_errors(self) -> None:
        self.modify_catalog(self.image_count // 2)
        self.run_and_verify(f"errors on {S3_FAILURE_RATE:.0%} of S3 requests", S3_FAILURE_RATE)


def run_s3_scenarios(image_count: int, kill_count: int) -> None:
    with tempfile.TemporaryDirectory() as work_directory:
        injector = FaultInjector(work_directory, image_count)
        stop_event = threading.Event()
        reader = threading.Thread(target=injector.read_until_stopped, args=[stop_event], daemon=True)
        reader.start()
        injector.inject_kills(kill_count)
        injector.inject_stall()
        injector.inject_s3_errors()
        stop_event.set()
        reader.join()

    print(f"reads: {dict(injector.read_counts)}; images with invalid rows: {len(injector.invalid_reads)}")
    assert not injector.invalid_reads, injector.invalid_reads[:3]
    assert injector.read_counts["s3fs"] and injector.read_counts["pyarrow"], "A reader never succeeded."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=600, help="the number of images in the S3 catalog")
    parser.add_argument("--kills", type=int, default=20, help="processes to kill; 0 skips all S3 scenarios")
    parser.add_argument("--http-faults", type=int, default=200, help="downloads to fail; 0 skips HTTP")
    arguments = parser.parse_args()
    if arguments.http_faults:
        run_http_scenarios(arguments.http_faults)
    if arguments.kills:
        run_s3_scenarios(arguments.count, arguments.kills)


if __name__ == "__main__":
    main()
