import pyarrow as pa
import pytest

from pipelines.storage import LocalPath, StorageError, resolve_path
from pipelines.storage.lease import Lease
from pipelines.tables.paths import get_staging_directory
from pipelines.tables.reader import TableReader, join_items
from pipelines.tables.schema import CHANGES_SCHEMA
from pipelines.tables.state import TableState
from pipelines.tables.writer import TableWriter


def test_recover_finishes_commit_that_failed_between_paired_files(tmp_path, monkeypatch):
    output = resolve_path(tmp_path)
    keys = {"image_id": "a.jpg", "run_id": "first"}
    change = keys | {"status": "ok", "item_count": 1, "shard": 0, "items": [keys | {"label": "hat"}]}
    write_if_match = LocalPath.write_if_match

    def fail_on_images_table(file, data, expected_version):
        if file.url.startswith(f"{output}/images/"):
            raise StorageError("disk full")
        return write_if_match(file, data, expected_version)

    with monkeypatch.context() as patch, Lease(output, "first", TableState) as lease:
        patch.setattr(LocalPath, "write_if_match", fail_on_images_table)
        with pytest.raises(StorageError, match="disk full"):
            TableWriter(lease).commit(pa.Table.from_pylist([change], CHANGES_SCHEMA), model_id="model")
    assert TableState.read(output).pending_commit is not None

    with Lease(output, "second", TableState) as lease:
        TableWriter(lease).recover()
    reader = TableReader(output)
    [image] = join_items(reader.read_images(0), reader.read_items(0))
    assert [item["label"] for item in image["items"]] == ["hat"]
    assert reader.state == TableState(model_id="model")
    assert get_staging_directory(output).list_files() == []
