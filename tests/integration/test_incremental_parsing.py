"""Repeated parse runs on disk and on S3, with the job's stages in this process."""

import pandas as pd
import pytest

from egmodel.errors import EgparseError
from pipelines import decode_mask
from pipelines.storage import resolve_path
from tests.fixtures.datasets import make_jpeg, write_images
from tests.fixtures.parsed_catalog import get_nonzero_counts
from tests.fixtures.tables import read_table, read_table_files


def test_only_changed_images_are_parsed_and_a_run_without_changes_writes_no_shard(run_parse, storage_root):
    source = write_images(f"{storage_root}/in", range(6))
    output = f"{storage_root}/out"
    assert get_nonzero_counts(run_parse(source, output)) == {"new": 6}
    files_before = read_table_files(output)
    first_run_id = read_table(output, "images").run_id[0]

    assert get_nonzero_counts(run_parse(source, output)) == {"unchanged": 6}
    assert read_table_files(output) == files_before
    assert run_parse.job_count == 1

    write_images(source, [6])
    (resolve_path(source) / "000.jpg").write(make_jpeg(9, (120, 150)))
    (resolve_path(source) / "001.jpg").delete()
    expected_counts = {"new": 1, "changed": 1, "removed": 1, "unchanged": 4}
    assert get_nonzero_counts(run_parse(source, output, dry_run=True)) == expected_counts
    assert read_table_files(output) == files_before

    assert get_nonzero_counts(run_parse(source, output)) == expected_counts
    images = read_table(output, "images").set_index("image_id")
    items = read_table(output, "items")
    assert images.index[images.run_id != first_run_id].tolist() == ["000.jpg", "006.jpg"]
    assert items.groupby("image_id").size().to_dict() == images.item_count.to_dict()
    assert decode_mask(items["mask"][0]).shape == (150, 120)
    assert (resolve_path(output) / "_staging").list_files() == []


def test_invalid_files_get_error_rows_and_are_retried_only_when_changed(run_parse, storage_root, monkeypatch):
    monkeypatch.setattr("egmodel.data.image_io.MAX_FILE_BYTES", 50_000)
    source = resolve_path(f"{storage_root}/in")
    output = f"{storage_root}/out"
    valid_files = {"é/a #1 50% +[x]*.JPG": make_jpeg(0), "really-a-jpeg.png": make_jpeg(1)}
    # Each of these files is named after its expected error_kind.
    invalid_files = {
        "corrupt.jpg": make_jpeg(0)[:900],
        "empty.jpg": b"",
        "not_an_image.jpg": b"<html>",
        "too_large.jpg": bytes(50_001),
    }
    skipped_files = dict.fromkeys([".DS_Store", "é/._a.jpg", "notes.txt"], b"x")
    for filename, data in (valid_files | invalid_files | skipped_files).items():
        (source / filename).write(data)

    assert get_nonzero_counts(run_parse(source, output)) == {"new": 6, "skipped": 3}
    images = read_table(output, "images").set_index("image_id")
    expected_error_kinds = {filename: filename.removesuffix(".jpg") for filename in invalid_files}
    assert images.error_kind.dropna().to_dict() == expected_error_kinds
    assert set(read_table(output, "items").image_id) == set(valid_files)
    assert pd.api.types.is_integer_dtype(images.width)

    assert run_parse(source, output).attempted_count == 0
    (source / "empty.jpg").write(make_jpeg(2))
    assert run_parse(source, output).attempted_count == 1
    assert read_table(output, "images").set_index("image_id").status["empty.jpg"] == "ok"


def test_unreachable_image_keeps_its_rows_and_is_retried(run_parse, s3, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.storage.base.MAX_ATTEMPTS", 2)
    source = write_images(s3.create_bucket(), range(2))
    output = tmp_path / "out"
    run_parse(source, output)
    initial_items = read_table(output, "items")
    initial_version = read_table(output, "images").source_version[0]

    (resolve_path(source) / "000.jpg").write(make_jpeg(5))
    write_images(source, [2])
    s3.request_hook = lambda method, path: (500, "InternalError") if path.endswith(".jpg") else None
    for _ in range(2):
        run_parse(source, output)
        images = read_table(output, "images")
        assert images.status.tolist() == ["stale", "ok", "failed"]
        assert images.source_version[0] == initial_version
        assert read_table(output, "items").area_px.equals(initial_items.area_px)

    s3.reset_faults()
    assert get_nonzero_counts(run_parse(source, output)) == {"retried": 2, "unchanged": 1}
    assert set(read_table(output, "images").status) == {"ok"}


def test_output_inside_the_source_is_not_listed_and_unrelated_files_are_kept(run_parse, storage_root):
    source = write_images(storage_root, range(2))
    output = resolve_path(f"{storage_root}/out")
    unrelated_filenames = ["notes.jpg", "_staging/unrelated.txt"]
    for filename in unrelated_filenames:
        (output / filename).write(b"unrelated")
    run_parse(source, output)
    assert get_nonzero_counts(run_parse(source, output)) == {"unchanged": 2}

    (output / "images/cat.jpg").write(b"unrelated")
    with pytest.raises(EgparseError, match=r"cat\.jpg is not an egparse table file"):
        run_parse(source, output)
    for filename in [*unrelated_filenames, "images/cat.jpg"]:
        assert (output / filename).read() == b"unrelated"
