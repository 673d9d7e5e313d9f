import pyarrow as pa
import pytest

from pipelines.parsing.collector import ResultCollector
from pipelines.parsing.summary import RunSummary
from pipelines.storage import StorageError, resolve_path
from pipelines.storage.arrow_ipc import serialize_table
from pipelines.tables.schema import CHANGES_SCHEMA

CHUNK_DATA = serialize_table(pa.Table.from_pylist([{"image_id": "a", "item_count": 2}], CHANGES_SCHEMA))


@pytest.fixture
def collector(tmp_path):
    (tmp_path / "0.arrow").write_bytes(CHUNK_DATA)
    summary = RunSummary(output="out", model_id="model", plan={})
    return ResultCollector(resolve_path(tmp_path), summary, pa.array([], pa.string()))


def test_chunk_that_is_staged_twice_is_collected_once(collector, tmp_path):
    assert collector.collect_chunks() == 1
    (tmp_path / "0.arrow").write_bytes(CHUNK_DATA)
    assert collector.collect_chunks() == 0
    assert collector.buffered_row_count == 1
    assert collector.summary.item_count == 2


def test_rows_stay_buffered_until_a_commit_succeeds(collector):
    def fail_commit(changes):
        raise StorageError("write failed")

    collector.collect_chunks()
    with pytest.raises(StorageError):
        collector.flush_buffer(fail_commit)
    committed_tables = []
    collector.flush_buffer(committed_tables.append)
    collector.flush_buffer(committed_tables.append)
    assert [table["image_id"].to_pylist() for table in committed_tables] == [["a"]]
