"""A file whose content was already parsed gets its rows without inference."""

import hashlib
import shutil

import pyarrow as pa
import pytest

from egmodel.parser import Parser
from pipelines.parsing import pipeline, planner, reuse
from pipelines.storage import resolve_path
from pipelines.tables.paths import get_shard_path
from pipelines.tables.schema import IMAGES_SCHEMA, conform_rows
from pipelines.tables.shards import read_shard, serialize_shard
from tests.fixtures.datasets import make_jpeg, write_images
from tests.fixtures.http_server import WebServer, send_html_page
from tests.fixtures.tables import assert_tables_equal, read_table

IMAGE_COUNT = 12


@pytest.fixture
def inferred_inputs(monkeypatch):
    """The inputs of the model. Shards, index buckets and commits are small, so that there are several."""
    monkeypatch.setattr(planner, "SHARD_CAPACITY", 4)
    monkeypatch.setattr(reuse, "ENTRIES_PER_BUCKET", 3)
    monkeypatch.setattr(pipeline, "COMMIT_INTERVAL_SECONDS", 0)
    model_inputs = []
    parse_preprocessed = Parser.parse_preprocessed

    def record_inputs(parser, inputs):
        model_inputs.extend(inputs)
        return parse_preprocessed(parser, inputs)

    monkeypatch.setattr(Parser, "parse_preprocessed", record_inputs)
    return model_inputs


@pytest.mark.parametrize("change", ["renamed", "uploaded again", "names swapped", "copied"])
def test_known_content_needs_no_inference(run_parse, tmp_path, inferred_inputs, change):
    source, output = tmp_path / "in", tmp_path / "out"
    write_images(source, range(IMAGE_COUNT))
    run_parse(source, output)
    assert len(inferred_inputs) == IMAGE_COUNT

    if change != "copied":
        shutil.rmtree(source)
    for seed in range(IMAGE_COUNT):
        names = {"uploaded again": f"{seed:03d}", "names swapped": f"{IMAGE_COUNT - 1 - seed:03d}"}
        (resolve_path(source) / f"{names.get(change, f'new-{seed}')}.jpg").write(make_jpeg(seed))
    summary = run_parse(source, output, allow_mass_removal=True)
    assert summary.attempted_count == IMAGE_COUNT
    assert len(inferred_inputs) == IMAGE_COUNT

    run_parse(source, tmp_path / "expected")
    assert_tables_equal(output, tmp_path / "expected")


def test_duplicates_within_one_run_are_inferred_once(run_parse, tmp_path, inferred_inputs):
    seeds = [0, 0, 1, 0, 1]
    for index, seed in enumerate(seeds):
        (resolve_path(tmp_path) / f"in/{index}.jpg").write(make_jpeg(seed))
    run_parse(tmp_path / "in", tmp_path / "out")
    assert len(inferred_inputs) == 2
    images, items = read_table(tmp_path / "out", "images"), read_table(tmp_path / "out", "items")
    assert list(images.content_hash) == [hashlib.sha256(make_jpeg(seed)).hexdigest()[:32] for seed in seeds]
    assert images.shot_type.notna().all()
    areas = items.groupby("image_id").area_px.agg(tuple).tolist()
    assert areas[0] == areas[1] == areas[3] != areas[2] == areas[4]


def test_rows_of_another_model_or_other_settings_are_not_reused(
    run_parse, tmp_path, small_models, inferred_inputs
):
    source = write_images(tmp_path / "in", range(2))
    run_parse(source, tmp_path / "out")
    run_parse(source, tmp_path / "out", model=small_models[1])
    run_parse(source, tmp_path / "out", model=small_models[1], precision="fp32")
    assert len(inferred_inputs) == 3 * 2


def test_rows_without_pixel_columns_are_not_reused(run_parse, tmp_path, inferred_inputs):
    source, output = write_images(tmp_path / "in", range(2)), resolve_path(tmp_path / "out")
    run_parse(source, output)
    images, _ = read_shard(output, "images", 0)
    format_1_columns = IMAGES_SCHEMA.names[: IMAGES_SCHEMA.get_field_index("content_hash")]
    migrated_images = conform_rows(images.select(format_1_columns), IMAGES_SCHEMA)
    assert migrated_images["shot_type"].equals(pa.chunked_array([pa.nulls(2, pa.string())]))
    get_shard_path(output, "images", 0).write(serialize_shard(migrated_images, "migration"))

    run_parse(write_images(source, range(2)), output)
    assert len(inferred_inputs) == 2 * 2
    assert read_table(output, "images").shot_type.notna().all()


def test_http_source_needs_no_inference_for_new_etags_and_no_download_after_an_outage(
    run_parse, tmp_path, inferred_inputs
):
    with WebServer() as server:
        server.files = {f"/{seed}.jpg": make_jpeg(seed) for seed in range(4)}
        manifest, output = server.write_manifest(tmp_path / "manifest.csv"), tmp_path / "out"
        run_parse(manifest, output)
        server.etag_prefix = "new-"
        assert run_parse(manifest, output).plan["changed"] == 4
        assert run_parse(manifest, output).plan["unchanged"] == 4
        assert (len(inferred_inputs), server.download_count) == (4, 8)

        server.select_fault = lambda handler: send_html_page
        assert run_parse(manifest, output, max_failure_share=1).failures == {"unreachable": 4}
        server.select_fault = lambda handler: None
        server.files["/0.jpg"] = make_jpeg(9)
        assert run_parse(manifest, output).plan["retried"] == 4
        assert (len(inferred_inputs), server.download_count) == (4 + 1, 8 + 1)

        run_parse(manifest, tmp_path / "expected")
        assert_tables_equal(output, tmp_path / "expected")
