"""Parse runs whose images are on a web server that fails."""

import pandas as pd
import pytest

from egmodel.errors import EgparseError
from pipelines.storage import base
from tests.fixtures import http_server
from tests.fixtures.datasets import make_jpeg, write_images
from tests.fixtures.tables import read_comparable_rows, read_table

IMAGE_COUNT = 6


@pytest.fixture
def server():
    with http_server.WebServer() as server:
        server.files = {f"/{seed}.jpg": make_jpeg(seed) for seed in range(IMAGE_COUNT)}
        yield server


@pytest.mark.parametrize(
    "fault",
    [
        http_server.send_html_page,
        http_server.send_json_error,
        http_server.send_empty_body,
        http_server.send_truncated_body_without_length,
        http_server.reset_connection,
    ],
)
def test_outage_keeps_the_items_and_fails_every_run(run_parse, server, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(base, "MAX_ATTEMPTS", 1)
    manifest, output = server.write_manifest(tmp_path / "manifest.csv"), tmp_path / "out"
    run_parse(manifest, output)
    expected_items = read_comparable_rows(output, "items")

    server.select_fault = lambda handler: fault
    for _ in range(2):
        with pytest.raises(EgparseError, match=f"{IMAGE_COUNT} of the .*{IMAGE_COUNT} images"):
            run_parse(manifest, output)
        images = read_table(output, "images")
        assert set(zip(images.status, images.error_kind, strict=True)) == {("stale", "unreachable")}
        pd.testing.assert_frame_equal(read_comparable_rows(output, "items"), expected_items)

    server.select_fault = lambda handler: None
    run_parse(manifest, output)
    assert list(read_table(output, "images").status) == ["ok"] * IMAGE_COUNT
    pd.testing.assert_frame_equal(read_comparable_rows(output, "items"), expected_items)


def test_file_that_was_replaced_by_an_invalid_one_is_failed(run_parse, server, tmp_path):
    write_images(tmp_path, [0])
    manifest, output = tmp_path / "manifest.csv", tmp_path / "out"
    manifest.write_text(f"image_id,uri\ndisk,000.jpg\nweb,{server.url}/1.jpg")
    run_parse(manifest, output)
    (tmp_path / "000.jpg").write_bytes(b"<html>")
    server.files["/1.jpg"] = make_jpeg(1)[:1500]
    run_parse(manifest, output)
    images = read_table(output, "images")
    assert list(images.status) == ["failed", "failed"]
    assert list(images.error_kind) == ["not_an_image", "corrupt"]
    assert read_table(output, "items").empty
