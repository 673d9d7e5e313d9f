import numpy as np
import pyarrow as pa

from pipelines.parsing.planner import PLANNING_COLUMNS, SHARD_CAPACITY, assign_shards, build_plan


def test_build_plan_puts_each_image_in_one_category():
    existing_rows = [
        ("unchanged", "uri", "v1", "model", "settings", None, "ok", 0),
        ("changed", "uri", "v0", "model", "settings", "corrupt", "failed", 1),
        ("outdated", "uri", "v1", "old-model", "settings", "corrupt", "failed", 2),
        ("retried", "uri", "v0", "model", "settings", "unreachable", "failed", 3),
        ("removed", "uri", "v1", "model", "settings", None, "ok", 3),
    ]
    existing_images = pa.table(list(zip(*existing_rows, strict=True)), [*PLANNING_COLUMNS, "shard"])
    image_ids = ["retried", "outdated", "changed", "unchanged", "new"]
    source_images = pa.table({"image_id": image_ids, "uri": ["uri"] * 5, "source_version": ["v1"] * 5})

    plan = build_plan(source_images, [existing_images[:2], existing_images[2:]], 4, "model", "settings")

    assert plan.counts == dict.fromkeys([*image_ids, "removed"], 1)
    assert plan.removed_images.to_pylist() == [{"image_id": "removed", "shard": 3}]
    assert plan.pending_images.drop_columns("uri").to_pydict() == {
        "image_id": ["new", "changed", "outdated", "retried"],
        "shard": [0, 1, 2, 3],
        "failed_before": [False, False, True, True],
    }


def test_stale_image_fails_again_only_while_it_is_unreachable():
    existing_rows = [
        (error_kind, "uri", "v1", "model", "settings", error_kind, "stale", 0)
        for error_kind in ("missing", "unreachable")
    ]
    existing_images = pa.table(list(zip(*existing_rows, strict=True)), [*PLANNING_COLUMNS, "shard"])
    plan = build_plan(existing_images, [existing_images], 1, "model", "settings")
    assert plan.pending_images["failed_before"].to_pylist() == [True, False]


def test_assign_shards_leaves_at_most_one_small_shard_after_a_year_of_small_runs():
    rng = np.random.default_rng(0)
    shard_sizes = np.zeros(0, int)
    for _ in range(365):
        added_counts = np.bincount(assign_shards(30, shard_sizes), minlength=len(shard_sizes))
        shard_sizes = np.pad(shard_sizes, (0, len(added_counts) - len(shard_sizes))) + added_counts
        shard_sizes -= rng.binomial(shard_sizes, 0.0005)
    assert (shard_sizes < SHARD_CAPACITY / 3).sum() <= 1


def test_assign_shards_skips_nearly_full_shards():
    shard_sizes = np.full(1000, 990)
    assert assign_shards(10_000, shard_sizes).min() == len(shard_sizes)
