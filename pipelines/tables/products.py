"""Keeps the `products` table consistent with the feed, the vocabulary and the committed items.

`products/part-N` has the rows of the images of shard N, and shard 0 also has the products with no
image. A file is thus computed from one shard, and its footer has a hash of all its inputs. It is
rewritten only if that hash differs, so a run also repairs whatever an interrupted run left outdated.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipelines.products.matching import build_products
from pipelines.products.vocabulary import Vocabulary
from pipelines.tables.schema import ITEMS_SCHEMA, PRODUCTS_SCHEMA, ImageStatus, conform_rows
from pipelines.tables.shards import ShardFile, list_shards
from pipelines.tables.writer import FileContent, TableWriter

MATCHING_COLUMNS = [name for name in ITEMS_SCHEMA.names if name != "mask"]
EMPTY_INPUT_HASH = "empty"
FAILED_ITEMS_VERSION = 0


@dataclass(frozen=True, kw_only=True)
class ShardedFeed:
    """The rows of a product feed, grouped by the shard of their image.

    Attributes:
        rows: The `feed_rows` of the source listing, sorted by shard.
        shard_offsets: The rows of shard N are `rows[shard_offsets[N] : shard_offsets[N + 1]]`.
        vocabulary: Maps the feed's categories to labels.
    """

    rows: pa.Table
    shard_offsets: np.ndarray
    vocabulary: Vocabulary

    @classmethod
    def from_rows(
        cls, feed_rows: pa.Table, image_ids: pa.ChunkedArray, image_shards: np.ndarray, vocabulary: Vocabulary
    ) -> Self:
        """Group `feed_rows`, given the shard index in `image_shards` of each of the source's `image_ids`."""
        image_indices = pc.index_in(feed_rows["image_id"], image_ids.combine_chunks())
        row_shards = pc.take(image_shards, image_indices).fill_null(0).to_numpy()
        return cls(
            rows=feed_rows.take(np.argsort(row_shards, kind="stable")),
            shard_offsets=np.concatenate([[0], np.bincount(row_shards).cumsum()]),
            vocabulary=vocabulary,
        )

    @property
    def shard_count(self) -> int:
        """The highest index of a shard that has rows, plus one."""
        return len(self.shard_offsets) - 1

    def get_shard_rows(self, shard_index: int) -> pa.Table:
        """Return the feed rows of one shard."""
        if shard_index >= self.shard_count:
            return self.rows[:0]
        return self.rows[self.shard_offsets[shard_index] : self.shard_offsets[shard_index + 1]]


@dataclass(frozen=True, kw_only=True)
class ProductCounts:
    """Statistics of the whole `products` table.

    Attributes:
        product_count: The number of distinct products.
        mismatch_count: The number of products that have a `mismatch` row.
        unknown_count: The number of products that have only `unknown` rows.
        is_updated: Whether the last update rewrote a file.
    """

    product_count: int
    mismatch_count: int
    unknown_count: int
    is_updated: bool


def update_product_shards(
    writer: TableWriter, feed: ShardedFeed | None, shard_indices: Iterable[int]
) -> ProductCounts:
    """Bring the `products` files of some shards up to date. Idempotent.

    A feed row whose image is not yet in `images` is omitted.

    Args:
        writer: The writer of the run.
        feed: The feed, or None if the source is no feed, which empties the files.
        shard_indices: The shards to update.

    Returns:
        The statistics of these shards.

    Raises:
        LeaseLostError: Another run has acquired the lease.
    """
    matches_by_shard = {}
    rewritten_shards = set()

    def build_content(file: ShardFile) -> FileContent | None:
        content = _build_changed_content(writer, feed, file)
        columns = ["product_id", "category_match"]
        if content is not None:
            rewritten_shards.add(file.shard_index)
        rows = file.read_rows(columns) if content is None else content.rows.select(columns)
        matches_by_shard[file.shard_index] = rows
        return content

    writer.replace_files("products", shard_indices, build_content)

    matches = pa.concat_tables(matches_by_shard.values())
    product_count = _count_products(matches)
    return ProductCounts(
        product_count=product_count,
        mismatch_count=_count_products(matches, "mismatch"),
        unknown_count=product_count - _count_products(matches, "match", "mismatch"),
        is_updated=bool(rewritten_shards),
    )


def update_products(writer: TableWriter, feed: ShardedFeed | None) -> ProductCounts:
    """Call `update_product_shards` for every shard that has a `products` file or needs one."""
    feed_shards = range(feed.shard_count if feed else 0)
    shard_indices = {0, *feed_shards, *list_shards(writer.output, "products")}
    return update_product_shards(writer, feed, sorted(shard_indices))


def _build_changed_content(
    writer: TableWriter, feed: ShardedFeed | None, file: ShardFile
) -> FileContent | None:
    """Return the content that a `products` file must have, or None if it has that content."""
    inputs = _select_inputs(writer, feed, file.shard_index) if feed else None
    if not feed or not inputs:
        # Shard 0 exists even without rows, to give readers the schema.
        is_unneeded = file.version is None and file.shard_index > 0
        if is_unneeded or file.input_hash == EMPTY_INPUT_HASH:
            return None
        return FileContent(PRODUCTS_SCHEMA.empty_table(), EMPTY_INPUT_HASH)

    # CSV is a canonical encoding, whereas equal Arrow arrays can have different buffers.
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(inputs, sink)
    input_hash = hashlib.sha256(feed.vocabulary.id.encode() + sink.getvalue().to_pybytes()).hexdigest()
    if input_hash == file.input_hash:
        return None
    items = ShardFile(writer.output, "items", file.shard_index).read_rows(MATCHING_COLUMNS)
    is_parsed = pc.not_equal(inputs["items_version"], FAILED_ITEMS_VERSION)
    parsed_image_ids = inputs["image_id"].filter(is_parsed).combine_chunks()
    products = build_products(inputs.drop_columns("items_version"), items, feed.vocabulary, parsed_image_ids)
    return FileContent(conform_rows(products, PRODUCTS_SCHEMA), input_hash)


def _select_inputs(writer: TableWriter, feed: ShardedFeed, shard_index: int) -> pa.Table:
    """Return the feed rows of a shard in a canonical order, with the column `items_version`."""
    feed_rows = feed.get_shard_rows(shard_index)
    images = ShardFile(writer.output, "images", shard_index).read_rows(["image_id", "status", "parsed_at"])
    # `parsed_at` changes whenever the items do. A failed image has none, however often it is retried.
    is_failed = pc.equal(images["status"], ImageStatus.FAILED)
    items_versions = pc.if_else(is_failed, FAILED_ITEMS_VERSION, images["parsed_at"].cast(pa.int64()))
    image_indices = pc.index_in(feed_rows["image_id"], images["image_id"].combine_chunks())
    inputs = feed_rows.append_column("items_version", items_versions.take(image_indices))
    is_included = pc.or_(pc.is_valid(image_indices), pc.is_null(feed_rows["image_id"]))
    return inputs.filter(is_included).sort_by([("product_id", "ascending"), ("position", "ascending")])


def _count_products(matches: pa.Table, *category_matches: str) -> int:
    """Count the products that have a row with one of `category_matches`, or else all products."""
    if category_matches:
        matches = matches.filter(pc.is_in(matches["category_match"], pa.array(category_matches)))
    return pc.count_distinct(matches["product_id"]).as_py()
