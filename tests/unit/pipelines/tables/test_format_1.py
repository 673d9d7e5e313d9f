"""Reading and migrating tables of format 1."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egmodel.checkpoint import load_checkpoint
from pipelines import decode_mask
from pipelines.parsing.config import ParseConfig
from pipelines.storage import resolve_path
from pipelines.storage.lease import Lease
from pipelines.tables.format_1 import compute_x_centers
from pipelines.tables.reader import TableReader
from pipelines.tables.schema import TABLE_SCHEMAS
from pipelines.tables.state import TableState
from pipelines.tables.writer import TableWriter
from tests.fixtures import format_1
from tests.fixtures.crashes import run_with_crash_at
from tests.fixtures.datasets import write_images
from tests.fixtures.format_1 import make_change
from tests.fixtures.parsed_catalog import get_nonzero_counts
from tests.fixtures.tables import read_table, read_table_files

FORMAT_1_SCHEMAS = {"items": format_1.ITEMS_SCHEMA, "images": format_1.IMAGES_SCHEMA}
CHANGES = [
    make_change("a.jpg", 0, seed=0),
    make_change("b.jpg", 0, seed=1, status="failed"),
    make_change("c.jpg", 1, seed=2, status="stale", error="timeout", error_kind="unreachable"),
    make_change("d.jpg", 2, seed=3, status="failed"),
]


def recover_tables(output):
    with Lease(resolve_path(output), "run", TableState) as lease:
        TableWriter(lease).recover()


def get_x_center(mask):
    return (np.nonzero(mask)[1].mean() + 0.5) / mask.shape[1]


def assert_has_rows_of(output, format_1_output):
    """Assert that pandas reads every stored value, and either no new column or all with their values."""
    for table_name, schema in FORMAT_1_SCHEMAS.items():
        rows = read_table(output, table_name)
        pd.testing.assert_frame_equal(rows[schema.names], read_table(format_1_output, table_name))
        assert list(rows) in (schema.names, TABLE_SCHEMAS[table_name].names)
        new_columns = rows.drop(columns=schema.names)
        if "label_group" in rows:
            expected_groups = rows.label.map({"t-shirt": "top", "jeans": "bottom"})
            assert new_columns.pop("label_group").tolist() == expected_groups.tolist()
            expected_centers = [get_x_center(decode_mask(mask)) for mask in rows["mask"]]
            np.testing.assert_allclose(new_columns.pop("x_center"), expected_centers, rtol=1e-12)
        assert new_columns.isna().all(axis=None)


def assert_is_migrated(output):
    for table_name in FORMAT_1_SCHEMAS:
        for file in Path(output, table_name).glob("part-*"):
            assert list(pd.read_parquet(file)) == TABLE_SCHEMAS[table_name].names
    assert TableState.read(resolve_path(output)) == TableState(source="/catalog", model_id="model")


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 300), st.integers(0, 999)), min_size=1, max_size=5)
)
def test_compute_x_centers_equals_numpy(mask_parameters):
    masks = []
    for height, width, seed in mask_parameters:
        rng = np.random.default_rng(seed)
        is_run_start = rng.random(height * width) < 10 ** rng.uniform(-5, 0)
        mask = (is_run_start.cumsum() + seed) % 2
        mask[rng.integers(len(mask))] = 1
        masks.append(mask.reshape(width, height).T)
    encodings = pa.array(map(format_1.encode_mask, [masks[0], *masks]), format_1.MASK_TYPE)[1:]
    np.testing.assert_allclose(compute_x_centers(encodings), list(map(get_x_center, masks)), rtol=1e-12)


def test_reader_returns_the_current_format_and_writes_nothing(tmp_path):
    format_1.write_tables(tmp_path, CHANGES)
    files_before = read_table_files(tmp_path)
    reader = TableReader(resolve_path(tmp_path))
    assert reader.read_items(0).schema == TABLE_SCHEMAS["items"]
    assert reader.read_items(0, ["label_group"]).to_pydict() == {"label_group": ["top", "bottom"]}
    assert reader.read_images(0, ["shot_type"]).to_pydict() == {"shot_type": [None, None]}
    assert reader.read_products(0) == TABLE_SCHEMAS["products"].empty_table()
    assert reader.read_runs() == TABLE_SCHEMAS["runs"].empty_table()
    assert read_table_files(tmp_path) == files_before


def test_migration_keeps_every_value_after_a_crash_at_any_write(tmp_path, write_hook):
    format_1.write_tables(tmp_path / "original", CHANGES)
    for crash_index in itertools.count():
        output = tmp_path / f"out{crash_index}"
        format_1.write_tables(output, CHANGES)
        has_crashed = run_with_crash_at(crash_index, write_hook, partial(recover_tables, output))
        assert_has_rows_of(output, tmp_path / "original")
        recover_tables(output)
        assert_has_rows_of(output, tmp_path / "original")
        assert_is_migrated(output)
        if not has_crashed:
            break
    assert crash_index > 15
    dtypes = read_table(output, "images").dtypes[["width", "person_count", "is_background_uniform"]]
    assert dtypes.astype(str).tolist() == ["Int32", "Int32", "boolean"]


def test_pending_commit_of_format_1_is_recovered_after_a_crash_at_any_write(tmp_path, write_hook):
    removal = {"image_id": "b.jpg", "shard": 0, "status": "removed"}
    pending_changes = [make_change("a.jpg", 0, seed=7), removal, make_change("f.jpg", 1, seed=8)]
    format_1.write_tables(tmp_path / "expected", pending_changes)
    for crash_index in itertools.count():
        output = tmp_path / f"out{crash_index}"
        format_1.write_tables(output, CHANGES[:2], pending_changes)
        format_1.write_shard_file(output, "items", 1, pending_changes)  # its paired file is not written
        has_crashed = run_with_crash_at(crash_index, write_hook, partial(recover_tables, output))
        recover_tables(output)
        assert_has_rows_of(output, tmp_path / "expected")
        assert_is_migrated(output)
        if not has_crashed:
            break
    assert crash_index > 15


@pytest.mark.parametrize("has_state_file", [True, False])
def test_run_migrates_with_no_inference_and_a_dry_run_does_not(
    run_parse, small_model, tmp_path, has_state_file
):
    source = resolve_path(write_images(tmp_path / "in", range(2)))
    output = tmp_path / "out"
    columns = {"model_id": load_checkpoint(small_model).id, "settings_id": ParseConfig("", "").settings_id}
    changes = [
        make_change(name, index, seed=index, uri=(source / name).url, source_version=version, **columns)
        for index, (name, version) in enumerate(source.walk())
    ]
    for directory in (output, tmp_path / "original"):
        format_1.write_tables(directory, changes, source=source.url, model_id=columns["model_id"])
    if not has_state_file:
        (output / "_state.json").unlink()
    files_before = read_table_files(output)

    assert get_nonzero_counts(run_parse(source, output, dry_run=True)) == {"unchanged": 2}
    assert read_table_files(output) == files_before
    assert get_nonzero_counts(run_parse(source, output)) == {"unchanged": 2}
    assert run_parse.job_count == 0
    assert_has_rows_of(output, tmp_path / "original")
    for table_name, schema in TABLE_SCHEMAS.items():
        assert list(read_table(output, table_name)) == schema.names
