import pytest

from tests.fixtures.datasets import write_images
from tests.fixtures.parsed_catalog import build_chunk_stages


def test_load_chunk_marks_image_crashed_after_max_crashes(tmp_path, small_model):
    stages = build_chunk_stages(tmp_path, small_model)
    source = write_images(tmp_path / "in", range(3))
    rows = [{"uri": f"{source}/{seed:03d}.jpg"} for seed in range(3)]

    def load_with_crash_at(crash_index):
        def transform(record):
            if record.row["uri"] == rows[crash_index]["uri"]:
                raise SystemExit
            return record

        return stages.load_chunk(0, rows, transform)

    # Only image 1 crashes three times after the first attempt at the chunk, which is not tracked.
    for crash_index in [0, 0, 2, 1, 1, 1]:
        with pytest.raises(SystemExit):
            load_with_crash_at(crash_index)
    records = load_with_crash_at(1)
    assert [record.row.get("error_kind") for record in records] == [None, "crashed", None]
