"""Incremental parsing of a manifest whose images are on the local disk or in S3."""

import pandas as pd

from pipelines.storage import resolve_path
from tests.fixtures.datasets import make_jpeg, write_images
from tests.fixtures.tables import read_table


def test_manifest_run_records_missing_image_and_detects_replaced_image(run_parse, storage_root, tmp_path, s3):
    write_images(storage_root, range(11))
    manifest_file = tmp_path / "manifest.parquet"
    output = tmp_path / "out"
    uris = [f"{storage_root}/{index:03d}.jpg" for index in range(12)]
    pd.DataFrame({"image_id": range(12), "uri": uris}).to_parquet(manifest_file)
    assert run_parse(manifest_file, output).failures == {"missing": 1}

    (resolve_path(storage_root) / "003.jpg").write(make_jpeg(3, (90, 150)))
    s3.requests.clear()
    summary = run_parse(manifest_file, output)
    assert summary.plan["changed"] == 1
    assert summary.plan["unchanged"] == 10
    assert summary.new_failure_count == 0
    assert read_table(output, "images").set_index("image_id").width["3"] == 90
    assert len(s3.requests) < 6
