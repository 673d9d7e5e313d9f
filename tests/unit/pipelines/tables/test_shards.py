import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from pipelines.tables.schema import CHANGES_SCHEMA, IMAGES_SCHEMA, ITEMS_SCHEMA
from pipelines.tables.shards import apply_changes

# Each run maps image ids to an outcome: "ok", "removed" or an error kind.
OUTCOMES = st.sampled_from(["ok", "removed", "missing", "corrupt"])
RUNS = st.lists(st.dictionaries(st.sampled_from("abc"), OUTCOMES, min_size=1), min_size=1, max_size=4)


def make_change(image_id, outcome, run_id):
    row = {"image_id": image_id, "run_id": run_id, "status": outcome}
    if outcome == "ok":
        return row | {"items": [{"image_id": image_id, "label_id": 1, "run_id": run_id}]}
    if outcome == "removed":
        return row
    return row | {"status": "failed", "error_kind": outcome, "items": []}


@given(RUNS)
def test_apply_changes_is_idempotent_and_keeps_results_after_fetch_error(runs):
    items = ITEMS_SCHEMA.empty_table()
    images = IMAGES_SCHEMA.empty_table()
    expected_images = {}  # image_id -> (status, run_id)
    for run_index, outcomes in enumerate(runs):
        run_id = str(run_index)
        rows = [make_change(image_id, outcome, run_id) for image_id, outcome in outcomes.items()]
        changes = pa.Table.from_pylist(rows, CHANGES_SCHEMA)
        items, images = apply_changes(items, images, changes)
        assert apply_changes(items, images, changes) == (items, images)

        for image_id, outcome in outcomes.items():
            previous_status, previous_run_id = expected_images.pop(image_id, ("failed", None))
            if outcome == "missing" and previous_status != "failed":
                expected_images[image_id] = ("stale", previous_run_id)
            elif outcome != "removed":
                expected_images[image_id] = ("ok" if outcome == "ok" else "failed", run_id)

    expected_rows = sorted((image_id, *values) for image_id, values in expected_images.items())
    assert [(row["image_id"], row["status"], row["run_id"]) for row in images.to_pylist()] == expected_rows
    expected_items = [(image_id, run_id) for image_id, status, run_id in expected_rows if status != "failed"]
    assert [(row["image_id"], row["run_id"]) for row in items.to_pylist()] == expected_items
