"""Read access to the tables, for planning, reports and exports."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import batched
from typing import Any

import pyarrow as pa

from egmodel.errors import EgparseError
from pipelines.storage import StoragePath
from pipelines.storage.concurrency import map_in_threads
from pipelines.tables.paths import get_shard_path
from pipelines.tables.schema import ImageStatus
from pipelines.tables.shards import list_shards, read_shard
from pipelines.tables.state import TableState

# Bounds the memory of planning, which scans the source listing once for each batch.
SHARDS_PER_BATCH = 500


class TableReader:
    """Reads existing tables one shard at a time. It needs no lease.

    Tables of format 1 are left as they are, and their rows are returned in the current format.

    Args:
        output: The output directory of a parse run.

    Attributes:
        state: The content of `_state.json` when the reader was created.
        shard_indices: The shards that existed when the reader was created.

    Raises:
        EgparseError: `output` has no tables.
    """

    def __init__(self, output: StoragePath) -> None:
        self.output = output
        self.state = TableState.read(output)
        self.shard_indices = list_shards(output, "images")
        if not self.shard_indices:
            raise EgparseError(
                f"There are no egparse tables in {output}. Pass the OUTPUT of `egparse parse`."
            )

    def read_images(self, shard_index: int, columns: list[str] | None = None) -> pa.Table:
        """Return the `images` rows of one shard, with `columns` or else with all columns."""
        rows, _ = read_shard(self.output, "images", shard_index, columns)
        return rows

    def read_items(self, shard_index: int, columns: list[str] | None = None) -> pa.Table:
        """Return the `items` rows of one shard, with `columns` or else with all columns."""
        rows, _ = read_shard(self.output, "items", shard_index, columns)
        return rows

    def read_products(self, shard_index: int, columns: list[str] | None = None) -> pa.Table:
        """Return the `products` rows of one shard's images. Shard 0 also has the products with no image."""
        rows, _ = read_shard(self.output, "products", shard_index, columns)
        return rows

    def read_runs(self) -> pa.Table:
        """Return the whole `runs` table, oldest run first."""
        shard_indices = list_shards(self.output, "runs") or [0]
        return pa.concat_tables(read_shard(self.output, "runs", index)[0] for index in shard_indices)


def join_items(images: pa.Table, items: pa.Table) -> list[dict[str, Any]]:
    """Nest the item rows in the row of their image.

    Args:
        images: Rows of the `images` table.
        items: All rows of the `items` table that belong to those images.

    Returns:
        One dict per image whose status is not `failed`, with its item rows under the key "items".

    Raises:
        EgparseError: The two tables disagree about an image, because a commit is unfinished.
    """
    items_by_image_id = defaultdict(list)
    for item in items.to_pylist():
        items_by_image_id[item["image_id"]].append(item)

    joined_rows = []
    for image in images.to_pylist():
        if image["status"] == ImageStatus.FAILED:
            continue
        image_items = items_by_image_id[image["image_id"]]
        is_same_run = all(item["run_id"] == image["run_id"] for item in image_items)
        if not is_same_run or len(image_items) != image["item_count"]:
            raise EgparseError(
                f"The rows of {image['image_id']} are being replaced. Try again after `egparse parse`."
            )
        joined_rows.append(image | {"items": image_items})
    return joined_rows


def list_paired_shards(output: StoragePath, state: TableState) -> list[int]:
    """List the shards that have both their files, in ascending order. The tables may not exist yet.

    Args:
        output: The output directory.
        state: Its current state. While a commit is pending, a shard may have only one of its files;
            such a shard is skipped.

    Raises:
        EgparseError: A shard has only one of its two files, and no commit is pending.
    """
    item_shards = set(list_shards(output, "items"))
    image_shards = set(list_shards(output, "images"))
    unpaired_shards = item_shards ^ image_shards
    if unpaired_shards and not state.pending_commit:
        shard_index = min(unpaired_shards)
        table_name = "items" if shard_index in item_shards else "images"
        raise EgparseError(
            f"{get_shard_path(output, table_name, shard_index)} has no paired shard file in the other "
            "table. Delete it too, to parse its images again."
        )
    return sorted(item_shards & image_shards)


def iter_image_batches(
    output: StoragePath, shard_indices: list[int], columns: list[str]
) -> Iterator[pa.Table]:
    """Yield `columns` and `shard` of the `images` rows, `SHARDS_PER_BATCH` shards at a time."""

    def read_with_shard_column(shard_index: int) -> pa.Table:
        rows, _ = read_shard(output, "images", shard_index, columns)
        shard_column = pa.repeat(pa.scalar(shard_index, pa.int32()), len(rows))
        return rows.append_column("shard", shard_column)

    for batch_indices in batched(shard_indices, SHARDS_PER_BATCH):
        yield pa.concat_tables(map_in_threads(read_with_shard_column, batch_indices))
