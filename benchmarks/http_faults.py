"""The HTTP scenarios of `fault_injection`: outages, slow bodies, truncated bodies and resets."""

import os
import random
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from benchmarks.fault_catalog import (
    DISTINCT_IMAGE_COUNT,
    ItemRows,
    build_images,
    group_rows_by_image,
)
from tests.fixtures import http_server
from tests.fixtures.models import write_small_model
from tests.fixtures.processes import BIN_DIRECTORY
from tests.fixtures.tables import read_table

HTTP_IMAGE_COUNT = 120
HTTP_FAULTS_PER_RUN = 100
# Responses that no retry within the run follows.
MAINTENANCE_FAULTS = [http_server.send_html_page, http_server.send_json_error, http_server.send_empty_body]
FINAL_HTTP_FAULTS = [*MAINTENANCE_FAULTS, http_server.send_truncated_body_without_length]
RETRIED_HTTP_FAULTS = [
    http_server.send_unavailable,
    http_server.send_slow_body,
    http_server.reset_connection,
    http_server.send_truncated_body,
    http_server.send_truncated_chunks,
]
# The fraction of the retried faults that affect every attempt, and not only the first one.
PERSISTENT_FAULT_FRACTION = 0.05


class HttpFaultInjector:
    """A catalog on a loopback web server, whose responses fail in the ways of `http_server`.

    Args:
        work_directory: An empty directory for the model checkpoint, the manifest and the tables.
        server: A server without files.
    """

    def __init__(self, work_directory: str, server: http_server.WebServer) -> None:
        self.rng = random.Random(0)
        self.server = server
        self.model = write_small_model(work_directory)
        self.images, self.image_rows = build_images(self.model)
        self.image_ids = [f"{index}.jpg" for index in range(HTTP_IMAGE_COUNT)]
        # The rows of each image's current file, and those of its last successful fetch.
        self.current_rows: dict[str, ItemRows] = {}
        self.committed_rows: dict[str, ItemRows] = {}
        self.modify_catalog(self.image_ids)
        self.manifest = server.write_manifest(Path(work_directory, "manifest.csv"))
        self.output = f"{work_directory}/tables"

    def modify_catalog(self, image_ids: list[str]) -> None:
        """Replace files with random images, and change every ETag, so that every file is downloaded."""
        self.server.etag_prefix += "+"
        for image_id in image_ids:
            image_index = self.rng.randrange(DISTINCT_IMAGE_COUNT)
            self.server.files[f"/{image_id}"] = self.images[image_index]
            self.current_rows[image_id] = self.image_rows[image_index]

    def run_and_verify(self, scenario: str, stale_ids: set[str]) -> None:
        """Assert that a run keeps the earlier rows of `stale_ids`, and gives the others current rows."""
        command = [BIN_DIRECTORY / "egparse", "parse", self.manifest, self.output, "--model", self.model]
        environment = os.environ | {"EGPARSE_HTTP_TIMEOUT_SECONDS": "1"}
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert stale_ids or result.returncode == 0, result.stderr
        images = read_table(self.output, "images")
        expected_statuses = [(key, "stale" if key in stale_ids else "ok") for key in sorted(self.image_ids)]
        assert list(zip(images.image_id, images.status, strict=True)) == expected_statuses, result.stderr
        self.committed_rows |= {key: rows for key, rows in self.current_rows.items() if key not in stale_ids}
        assert group_rows_by_image(read_table(self.output, "items")) == self.committed_rows
        assert result.returncode or len(stale_ids) < len(images), "A run succeeded during an outage."
        print(f"after {scenario}: {len(stale_ids)} images stale, no rows lost or duplicated", flush=True)

    def inject_outage(self) -> None:
        """Respond to every request with a maintenance page, for two runs that must both fail."""
        self.server.select_fault = lambda handler: self.rng.choice(MAINTENANCE_FAULTS)
        for run_number in (1, 2):
            self.run_and_verify(f"run {run_number} of an outage", set(self.image_ids))

    def inject_faults(self, fault_count: int) -> None:
        """Replace `fault_count` images, and give the download of each one a random fault."""
        image_ids = self.rng.sample(self.image_ids, fault_count)
        self.modify_catalog(image_ids)
        faults = {
            image_id: self.rng.choice(FINAL_HTTP_FAULTS + RETRIED_HTTP_FAULTS) for image_id in image_ids
        }
        persistent_ids = {
            image_id
            for image_id, fault in faults.items()
            if fault in FINAL_HTTP_FAULTS or self.rng.random() < PERSISTENT_FAULT_FRACTION
        }
        affected_ids = set()

        def select_fault(handler: http_server.Handler) -> Callable | None:
            image_id = handler.target[1:]
            if handler.command != "GET" or image_id in affected_ids - persistent_ids:
                return None
            affected_ids.add(image_id)
            return faults.get(image_id)

        self.server.select_fault = select_fault
        fault_counts = Counter(fault.__name__ for fault in faults.values())
        self.run_and_verify(f"{fault_count} HTTP faults {dict(fault_counts)}", persistent_ids)
        assert affected_ids >= set(faults), "A fault was not injected."


def run_http_scenarios(fault_count: int) -> None:
    with tempfile.TemporaryDirectory() as work_directory, http_server.WebServer() as server:
        injector = HttpFaultInjector(work_directory, server)
        injector.run_and_verify("the first run", set())
        injector.inject_outage()
        for injected_count in range(0, fault_count, HTTP_FAULTS_PER_RUN):
            injector.inject_faults(min(HTTP_FAULTS_PER_RUN, fault_count - injected_count))
        server.select_fault = lambda handler: None
        injector.run_and_verify("the server recovered", set())
