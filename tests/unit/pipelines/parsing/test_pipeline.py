"""Whole parse runs on the local file system, with the job's stages in this process."""

import json
import os

import pytest

from egmodel.checkpoint import load_checkpoint
from egmodel.errors import EgparseError
from pipelines.parsing import model_selection
from pipelines.storage import resolve_path
from pipelines.tables.schema import TABLE_SCHEMAS
from pipelines.tables.shards import serialize_shard
from tests.fixtures.datasets import write_images
from tests.fixtures.parsed_catalog import get_nonzero_counts
from tests.fixtures.tables import read_table, read_table_files


def test_tables_keep_their_model_until_another_is_requested(run_parse, tmp_path, small_models):
    source = write_images(tmp_path / "in", range(2))
    output = tmp_path / "out"
    run_parse(source, output)
    assert get_nonzero_counts(run_parse(source, output, model=None)) == {"unchanged": 2}
    assert get_nonzero_counts(run_parse(source, output, model=small_models[1])) == {"outdated": 2}
    assert get_nonzero_counts(run_parse(source, output, model=None, device="cpu")) == {"unchanged": 2}
    assert get_nonzero_counts(run_parse(source, output, model=None, precision="fp32")) == {"outdated": 2}


def test_summary_names_a_newer_bundled_model_and_the_run_keeps_its_model(run_parse, tmp_path, monkeypatch):
    source = write_images(tmp_path / "in", range(1))
    first_summary = run_parse(source, tmp_path / "out")
    assert first_summary.newer_model_id is None
    installed_id = load_checkpoint().id
    monkeypatch.setattr(model_selection, "BUNDLED_MODEL_IDS", (first_summary.model_id, installed_id))

    summary = run_parse(source, tmp_path / "out", model=None)

    assert get_nonzero_counts(summary) == {"unchanged": 1}
    assert summary.model_id == first_summary.model_id
    assert f"the newer {installed_id} is installed" in summary.format_results()[-1]
    assert model_selection.find_newer_bundled_model(installed_id) is None


def test_empty_catalog_has_every_column(run_parse, tmp_path):
    (tmp_path / "in").mkdir()
    run_parse(tmp_path / "in", tmp_path / "out")
    for table_name in ("items", "images", "products"):
        rows = read_table(tmp_path / "out", table_name)
        assert list(rows) == TABLE_SCHEMAS[table_name].names
        assert rows.empty


def test_new_failures_above_the_threshold_fail_one_run_after_the_commit(run_parse, tmp_path, small_models):
    source = write_images(tmp_path / "in", range(2))
    output = tmp_path / "out"
    for index in range(6):
        (tmp_path / f"in/empty{index}.jpg").touch()
    with pytest.raises(EgparseError, match="6 of the 8 images"):
        run_parse(source, output)
    assert read_table(output, "items").image_id.nunique() == 2
    assert run_parse(source, output, model=small_models[1]).failures == {"empty": 6}
    assert run_parse(source, tmp_path / "other", max_failure_share=0.8).new_failure_count == 6


def test_mass_removal_another_source_and_a_listing_error_change_nothing(run_parse, tmp_path, monkeypatch):
    source = write_images(tmp_path / "in", range(2))
    output = tmp_path / "out"
    write_images(tmp_path / "in/sub", range(6))
    run_parse(source, output)

    def assert_rejected(rejected_source, expected_message):
        files_before = read_table_files(output)
        with pytest.raises(EgparseError, match=expected_message):
            run_parse(rejected_source, output)
        assert read_table_files(output) == files_before

    assert_rejected(tmp_path / "typo", "does not exist")
    assert_rejected(write_images(tmp_path / "other", range(2)), "was built from")

    # File permissions do not apply to root, so the listing error is injected.
    scandir = os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: scandir("/dev/null" if str(path).endswith("sub") else path))
        assert_rejected(source, "Cannot list .*sub")

    resolve_path(tmp_path / "in/sub").delete_recursive()
    assert_rejected(source, "remove 6 of the 8")
    assert run_parse(source, output, allow_mass_removal=True).plan["removed"] == 6

    for filename in ("000.jpg", "001.jpg"):
        (tmp_path / "in" / filename).unlink()
    assert_rejected(source, "remove 2 of the 2")


def test_newer_format_and_missing_paired_file_are_named_in_the_error(run_parse, tmp_path, monkeypatch):
    source = write_images(tmp_path / "in", range(1))
    output = tmp_path / "out"
    run_parse(source, output)
    images_file = output / "images/part-000000.parquet"
    valid_data = images_file.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("pipelines.tables.shards.FORMAT_VERSION", 7)
        images_file.write_bytes(serialize_shard(TABLE_SCHEMAS["images"].empty_table(), "generation"))
    with pytest.raises(EgparseError, match=r"part-000000\.parquet has table format 7"):
        run_parse(source, output)
    images_file.write_bytes(valid_data)
    (output / "items/part-000000.parquet").unlink()
    with pytest.raises(EgparseError, match=r"images/part-000000\.parquet .*paired"):
        run_parse(source, output)
    (output / "_state.json").write_text(json.dumps({"format_version": 8}))
    with pytest.raises(EgparseError, match="table format 8"):
        run_parse(source, output)
