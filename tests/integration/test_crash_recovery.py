"""Consistency of the tables under simulated crashes and concurrent writers.

`benchmarks.fault_injection` tests the same with killed processes.
"""

import io
import itertools
import random
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from egmodel.errors import EgparseError
from pipelines.storage import lease, resolve_path
from pipelines.storage.lease import Lease, LeaseLostError
from pipelines.tables import shards
from pipelines.tables.state import TableState
from tests.fixtures.crashes import run_with_crash_at
from tests.fixtures.datasets import make_jpeg, write_images
from tests.fixtures.tables import assert_tables_equal, read_table, read_table_files

ACQUIRE_LEASE_AND_EXIT = """
import sys
from pipelines.storage import resolve_path
from pipelines.storage.lease import Lease
from pipelines.tables.state import TableState

Lease(resolve_path(sys.argv[1]), "exited", TableState).__enter__()
"""


@pytest.fixture
def modified_catalog(run_parse, write_hook, tmp_path):
    """A source with one added, one changed and one removed image since it was parsed.

    `copy_outdated_tables(output)` copies the tables from before these changes, and `expected_output`
    holds the tables of a run from scratch.
    """
    source = write_images(tmp_path / "in", range(4))
    outdated_output = resolve_path(tmp_path / "outdated")
    run_parse(source, outdated_output)
    write_images(source, [4])
    (tmp_path / "in/000.jpg").write_bytes(make_jpeg(8))
    (tmp_path / "in/001.jpg").unlink()
    run_parse(source, tmp_path / "expected")

    def copy_outdated_tables(output):
        for filename in outdated_output.list_files():
            # `run_parse` caches its parser, so the large checkpoint file only has to exist.
            data = b"" if filename.startswith("_models") else (outdated_output / filename).read()
            (resolve_path(output) / filename).write(data)
        return output

    return SimpleNamespace(
        source=source, copy_outdated_tables=copy_outdated_tables, expected_output=tmp_path / "expected"
    )


def assert_no_duplicate_or_partial_image(output):
    if (resolve_path(output) / "items/part-000000.parquet").exists():
        items = read_table(output, "items")
        assert not items.duplicated(["image_id", "label"]).any()
        assert (items.groupby("image_id").area_share.sum().round(6) == 1).all()
    if (resolve_path(output) / "images/part-000000.parquet").exists():
        assert read_table(output, "images").image_id.is_unique


def apply_random_edit(source, rng):
    edit = rng.choice(["write", "write", "write", "corrupt", "delete"])
    image_file = source / f"{rng.randrange(12):03d}.jpg"
    if edit == "write":
        image_file.write(make_jpeg(rng.randrange(30)))
    elif edit == "corrupt":
        image_file.write(b"bad")
    else:
        image_file.delete()


@pytest.mark.parametrize("seed", range(2))
def test_random_edits_and_crashes_converge_to_a_run_from_scratch(
    seed, run_parse, write_hook, tmp_path, small_models
):
    rng = random.Random(seed)
    source = resolve_path(write_images(tmp_path / "in", range(5)))
    output = tmp_path / "out"
    options = {"model": small_models[0], "allow_mass_removal": True}
    crash_count = 0
    for step in range(12):
        for _ in range(3):
            apply_random_edit(source, rng)
        if rng.random() < 0.25:
            options["model"] = rng.choice(small_models)
        crash_index = rng.randrange(4, 20)
        crash_count += run_with_crash_at(
            crash_index, write_hook, partial(run_parse, source, output, **options)
        )
        assert_no_duplicate_or_partial_image(output)
        if step % 3 == 2:
            expected_output = tmp_path / f"expected{step}"
            run_parse(source, output, **options)
            run_parse(source, expected_output, **options)
            assert_tables_equal(output, expected_output)
    assert crash_count > 4


def test_next_run_recovers_from_a_crash_at_any_write(modified_catalog, run_parse, write_hook, tmp_path):
    for crash_index in itertools.count():
        output = modified_catalog.copy_outdated_tables(tmp_path / f"out{crash_index}")
        parse_catalog = partial(run_parse, modified_catalog.source, output)
        if not run_with_crash_at(crash_index, write_hook, parse_catalog):
            break
        assert_no_duplicate_or_partial_image(output)
        parse_catalog()
        assert_tables_equal(output, modified_catalog.expected_output)
    assert crash_index > 20


def test_writer_that_stalls_before_any_commit_write_cannot_commit(
    modified_catalog, run_parse, write_hook, storage_root
):
    def run_with_stall_at(stall_index, output):
        """Complete a second run just before the first run's commit write `stall_index`.

        Returns:
            Whether the first run lost its lease, and the table files that the second run left, if it ran.
        """
        write_indices = itertools.count()
        lock = threading.Lock()
        successor_files = None

        def stall(path):
            nonlocal successor_files
            with lock:
                is_commit_write = path.url.endswith((".parquet", ".intent"))
                if is_commit_write and next(write_indices) == stall_index:
                    write_hook.callback = None
                    run_parse(modified_catalog.source, output)
                    successor_files = read_table_files(output)

        write_hook.callback = stall
        try:
            run_parse(modified_catalog.source, output)
        except LeaseLostError:
            return True, successor_files
        return False, successor_files

    for stall_index in itertools.count():
        output = modified_catalog.copy_outdated_tables(f"{storage_root}/out{stall_index}")
        has_lost_lease, successor_files = run_with_stall_at(stall_index, output)
        if not has_lost_lease:
            assert successor_files is None
            break
        assert read_table_files(output) == successor_files
        assert_tables_equal(output, modified_catalog.expected_output)
    assert stall_index >= 8


def test_second_writer_gets_an_error_that_names_the_lease_owner(storage_root):
    output = resolve_path(storage_root)
    with (
        Lease(output, "first", TableState),
        pytest.raises(EgparseError, match=r"run first \(process \d+ on "),
    ):
        Lease(output, "second", TableState).__enter__()
    with Lease(output, "second", TableState) as second_lease:
        assert second_lease.state.is_held_by("second")


def test_lease_of_an_exited_process_is_free_locally_and_expires_remotely(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", ACQUIRE_LEASE_AND_EXIT, tmp_path], check=True)
    owner = TableState.read(resolve_path(tmp_path)).owner
    assert not owner.is_alive()
    monkeypatch.setattr(lease, "get_pid_namespace_id", lambda: "another host")
    assert owner.is_alive()
    monkeypatch.setattr(lease.time, "time", lambda: owner.expires_at + 1)
    assert not owner.is_alive()


def test_transient_s3_errors_lose_and_duplicate_no_row(run_parse, s3, tmp_path, frequent_commits):
    bucket = s3.create_bucket()
    source = write_images(f"{bucket}/in", range(9))
    run_parse(source, tmp_path / "expected")
    s3.failure_rate = 0.15
    run_parse(source, f"{bucket}/out")
    s3.reset_faults()
    assert_tables_equal(f"{bucket}/out", tmp_path / "expected")


def test_footer_of_one_shard_generation_cannot_read_the_pages_of_another(monkeypatch):
    padding_sizes = iter([10, 900])
    monkeypatch.setattr(shards.secrets, "randbelow", lambda _: next(padding_sizes))
    old_data = shards.serialize_shard(pa.table({"value": [1] * 50}), "generation")
    new_data = shards.serialize_shard(pa.table({"value": [2] * 50}), "generation")
    old_footer = pq.read_metadata(io.BytesIO(old_data))
    with pytest.raises((OSError, pa.ArrowException)):
        pq.ParquetFile(io.BytesIO(new_data), metadata=old_footer).read()
