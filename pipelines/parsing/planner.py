"""Compares the source listing with the `images` table. Pure functions on Arrow tables."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egmodel.checkpoint import Checkpoint
from egmodel.errors import EgparseError
from pipelines.tables.products import ShardedFeed
from pipelines.tables.schema import FETCH_ERROR_KINDS, ImageStatus

SHARD_CAPACITY = 1000
# A plan is a mass removal if it removes more than both limits, or every existing image.
MIN_MASS_REMOVAL_COUNT = 5
MASS_REMOVAL_FRACTION = 0.2
# The columns of the `images` table that `build_plan` reads.
PLANNING_COLUMNS = ["image_id", "uri", "source_version", "model_id", "settings_id", "error_kind", "status"]
# The categories of a source image; see `build_plan`.
CATEGORIES = ("new", "changed", "outdated", "retried", "unchanged")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The changes that make the tables match the source.

    Attributes:
        pending_images: The images to parse, sorted by shard. Its columns are `image_id`, `uri`,
            `shard` and `failed_before`, which is true if another failure would not be a new one.
            It is false for a `stale` image that was unreachable, so that an outage fails every run.
        removed_images: `image_id` and `shard` of the images that are no longer in the source.
        source_shards: The shard index of each source image, in the order of the listing.
        counts: The number of images in each category: new, changed, outdated, retried, unchanged
            and removed.
    """

    pending_images: pa.Table
    removed_images: pa.Table
    source_shards: np.ndarray
    counts: dict[str, int]

    @property
    def existing_count(self) -> int:
        """The number of images in the tables before the run."""
        return sum(self.counts.values()) - self.counts["new"]

    def is_mass_removal(self) -> bool:
        """Return whether so many images are removed that the source is likely wrong or incomplete."""
        removed_count = len(self.removed_images)
        removes_all = 0 < removed_count == self.existing_count
        threshold = max(MIN_MASS_REMOVAL_COUNT, MASS_REMOVAL_FRACTION * self.existing_count)
        return removes_all or removed_count > threshold


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """A plan with everything else that planning resolved.

    Attributes:
        plan: The images to parse and to remove.
        checkpoint: The model of this run.
        shard_count: The number of shards before the run.
        skipped_count: The number of source files that are not named like images.
        rejection_reason: Why the plan requires `allow_mass_removal`, or None if it does not.
        feed: The rows of the product feed, or None if the source is no feed.
        newer_model_id: The installed bundled model, if `checkpoint` is an earlier bundled model.
    """

    plan: Plan
    checkpoint: Checkpoint
    shard_count: int
    skipped_count: int
    rejection_reason: str | None
    feed: ShardedFeed | None
    newer_model_id: str | None


def build_plan(
    source_images: pa.Table,
    existing_images: Iterable[pa.Table],
    shard_count: int,
    model_id: str,
    settings_id: str,
) -> Plan:
    """Decide which images to parse and which to remove.

    Each source image falls into exactly one category, and all but the last are parsed:

    - new: it has no row in the `images` table.
    - retried: its last fetch failed.
    - changed: its URI or version differs from the stored one, or is unknown.
    - outdated: it was parsed with another model or other settings.
    - unchanged: none of the above.

    Args:
        source_images: `image_id`, `uri` and `source_version` of each image in the source.
        existing_images: `PLANNING_COLUMNS` and `shard` of the rows of the `images` table, in batches.
            One batch is in memory at a time.
        shard_count: Shards 0 to `shard_count - 1` exist.
        model_id: The model of this run.
        settings_id: The settings of this run.

    Returns:
        The plan. An existing image keeps its shard, and a new one is assigned to a shard.
    """
    category_indices = np.full(len(source_images), CATEGORIES.index("new"), np.int8)
    shard_indices = np.zeros(len(source_images), np.int32)
    failed_before = np.zeros(len(source_images), bool)
    removed_batches = []

    for batch in existing_images:
        # For each source image, the index of its row in `batch`, or null if it has none there.
        row_indices = pc.index_in(source_images["image_id"], batch["image_id"].combine_chunks())
        is_in_batch = _to_boolean_array(pc.is_valid(row_indices))
        retained_indices = row_indices.drop_null().to_numpy().astype(np.intp)
        stored_rows = batch.take(retained_indices)
        category_indices[is_in_batch], failed_before[is_in_batch] = _compare_images(
            source_images.filter(is_in_batch), stored_rows, model_id, settings_id
        )
        shard_indices[is_in_batch] = stored_rows["shard"].to_numpy()

        is_removed = np.ones(len(batch), bool)
        is_removed[retained_indices] = False
        removed_batches.append(batch.select(["image_id", "shard"]).filter(is_removed))

    removed_images = pa.concat_tables(removed_batches or [pa.table({"image_id": [], "shard": []})])
    category_counts = np.bincount(category_indices, minlength=len(CATEGORIES)).tolist()
    counts = dict(zip(CATEGORIES, category_counts, strict=True)) | {"removed": len(removed_images)}

    is_new = category_indices == CATEGORIES.index("new")
    shard_sizes = np.bincount(shard_indices[~is_new], minlength=shard_count)
    shard_indices[is_new] = assign_shards(counts["new"], shard_sizes)

    pending_images = (
        source_images.select(["image_id", "uri"])
        .append_column("shard", [shard_indices])
        .append_column("failed_before", [failed_before])
    )
    if not is_new.all():  # New images are already in shard order, and filtering and sorting copy them.
        is_pending = category_indices != CATEGORIES.index("unchanged")
        pending_images = pending_images.filter(is_pending).sort_by("shard")
    return Plan(
        pending_images=pending_images,
        removed_images=removed_images,
        source_shards=shard_indices,
        counts=counts,
    )


def _compare_images(
    source_images: pa.Table, stored_rows: pa.Table, model_id: str, settings_id: str
) -> tuple[np.ndarray, np.ndarray]:
    """Compare source images with their rows, and return their `CATEGORIES` indices and `failed_before`."""

    def equals_stored(column: str, value: pa.ChunkedArray | str) -> np.ndarray:
        return _to_boolean_array(pc.equal(stored_rows[column], value))

    is_same_uri = equals_stored("uri", source_images["uri"])
    is_same_file = is_same_uri & equals_stored("source_version", source_images["source_version"])
    is_same_config = equals_stored("model_id", model_id) & equals_stored("settings_id", settings_id)
    has_error = _to_boolean_array(pc.is_valid(stored_rows["error_kind"]))
    has_fetch_error = _to_boolean_array(pc.is_in(stored_rows["error_kind"], pa.array(FETCH_ERROR_KINDS)))
    is_in_outage = equals_stored("status", ImageStatus.STALE) & equals_stored("error_kind", "unreachable")

    # The first condition that holds selects the category.
    conditions = {"retried": has_fetch_error, "changed": ~is_same_file, "outdated": ~is_same_config}
    category_indices = np.select(
        list(conditions.values()), list(map(CATEGORIES.index, conditions)), CATEGORIES.index("unchanged")
    )
    return category_indices, has_error & (has_fetch_error | is_same_file) & ~is_in_outage


def assign_shards(image_count: int, shard_sizes: np.ndarray) -> np.ndarray:
    """Assign new images to the shards that are less than half full, and then to new shards.

    Fuller shards are skipped: filling every gap left by removals would rewrite the whole table to
    add a few images.

    Args:
        image_count: The number of new images.
        shard_sizes: The number of images in each existing shard, shape (shard_count,).

    Returns:
        Shard indices in ascending order, shape (image_count,).
    """
    accepts_images = shard_sizes < SHARD_CAPACITY / 2
    free_capacity = np.where(accepts_images, SHARD_CAPACITY - shard_sizes, 0)
    new_shard_capacity = np.full(image_count // SHARD_CAPACITY + 1, SHARD_CAPACITY)
    cumulative_capacity = np.cumsum(np.concatenate([free_capacity, new_shard_capacity]))
    return np.searchsorted(cumulative_capacity, np.arange(image_count), side="right")


def validate_plan(run_plan: RunPlan, *, allow_mass_removal: bool) -> None:
    """Reject a plan that a wrong or incomplete source is likely to have caused.

    Args:
        run_plan: The plan to validate.
        allow_mass_removal: Accept any plan.

    Raises:
        EgparseError: The plan is a mass removal, or the tables were built from another source.
    """
    if run_plan.rejection_reason and not allow_mass_removal:
        raise EgparseError(
            f"{run_plan.rejection_reason}. Nothing was changed. "
            "Check the source, or pass --allow-mass-removal."
        )


def _to_boolean_array(values: pa.ChunkedArray) -> np.ndarray:
    """Convert an Arrow boolean column to NumPy, with false for null."""
    return pc.fill_null(values, False).to_numpy().astype(bool)
