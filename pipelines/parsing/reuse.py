"""Finds the stored rows of an image by its content hash, so that a known file needs no inference.

Before the job starts, the coordinator writes an index from content hashes to shards. The index is split
into buckets by hash, and a worker reads only the buckets and shards that it needs.

The rows of removed images stay in their shard until the job has ended. The rows of pending images are
replaced while it runs, although another image may need them, as when two files swap their names. The
coordinator therefore copies those to a snapshot in the staging directory.
"""

import hashlib
import math
from contextlib import suppress
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egmodel.errors import EgparseError
from egmodel.results import ImageChecks
from pipelines.parsing.job_config import ParseJobConfig
from pipelines.storage import StoragePath, resolve_path
from pipelines.storage.arrow_ipc import deserialize_table, serialize_table
from pipelines.storage.concurrency import map_in_threads
from pipelines.tables.reader import join_items
from pipelines.tables.schema import ImageStatus
from pipelines.tables.shards import read_shard

HASH_BYTES = 16
ENTRIES_PER_BUCKET = 16_384
# `key` is the first 8 bytes of a content hash. The full hash is compared in the shard.
ENTRY_DTYPE = np.dtype([("key", "<u8"), ("shard", "<i4"), ("is_snapshot", "?")])
# A bucket takes 0.2 MB of a worker's memory, and a shard about 10 MB.
MAX_CACHED_BUCKETS = 256
MAX_CACHED_SHARDS = 8
# The columns of the `images` table that depend only on the file's content, the model and the settings.
RESULT_COLUMNS = ["width", "height", *(field.name for field in fields(ImageChecks))]
INDEXED_COLUMNS = ["image_id", "uri", "source_version", "content_hash", "status", "model_id", "settings_id"]
# The columns that `write_reuse_index` adds to the pending images.
STORED_COLUMNS = {"source_version": "stored_version", "content_hash": "stored_hash"}


def compute_content_hash(data: bytes) -> str:
    """Return the value of the `content_hash` column for the file content `data`."""
    return hashlib.sha256(data).digest()[:HASH_BYTES].hex()


def write_reuse_index(
    job_config: ParseJobConfig, pending_images: pa.Table, shard_count: int
) -> tuple[ParseJobConfig, pa.Table]:
    """Index the stored images that have this job's model and settings, before any of its commits.

    Args:
        job_config: The job's parameters.
        pending_images: The images to parse, with `image_id`, `uri` and `shard`, sorted by `shard`.
        shard_count: The number of shards before the run.

    Returns:
        `job_config` with `reuse_bucket_count`, and `pending_images` with `stored_version` and
        `stored_hash`. These are null unless the image has reusable rows that came from the same URI.
    """
    output = resolve_path(job_config.output)
    shard_offsets = np.searchsorted(pending_images["shard"].to_numpy(), np.arange(shard_count + 1))

    def index_shard(shard_index: int) -> tuple[np.ndarray, pa.Table]:
        images, _ = read_shard(output, "images", shard_index, INDEXED_COLUMNS)
        images = _filter_reusable(images, job_config)
        shard_pending_images = pending_images[shard_offsets[shard_index] : shard_offsets[shard_index + 1]]
        is_pending = pc.is_in(images["image_id"], shard_pending_images["image_id"].combine_chunks())
        if pc.any(is_pending).as_py():
            _write_snapshot(job_config, shard_index, images["image_id"].filter(is_pending).combine_chunks())

        entries = np.empty(len(images), ENTRY_DTYPE)
        entries["key"] = _get_keys(images["content_hash"].to_pylist())
        entries["shard"] = shard_index
        entries["is_snapshot"] = is_pending.to_numpy()
        return entries, _append_stored_columns(shard_pending_images, images)

    results = map_in_threads(index_shard, range(shard_count))
    entries = np.concatenate([np.empty(0, ENTRY_DTYPE), *(entries for entries, _ in results)])
    bucket_count = _write_buckets(job_config, entries)
    new_shard_images = pending_images[shard_offsets[-1] :]
    for column in STORED_COLUMNS.values():
        new_shard_images = new_shard_images.append_column(
            column, pa.nulls(len(new_shard_images), pa.string())
        )
    pending_images = pa.concat_tables([*(images for _, images in results), new_shard_images])
    return replace(job_config, reuse_bucket_count=bucket_count), pending_images.combine_chunks()


def find_stored_result(job_config: ParseJobConfig, content_hash: str) -> dict[str, Any] | None:
    """Look up the result of a file that was parsed with this job's model and settings.

    Args:
        job_config: The result of `write_reuse_index`.
        content_hash: The result of `compute_content_hash`.

    Returns:
        `RESULT_COLUMNS` and "items", the list of item rows. None if the file is unknown.
    """
    if not job_config.reuse_bucket_count:
        return None
    (key,) = _get_keys([content_hash])
    bucket = _read_bucket(job_config, int(key) % job_config.reuse_bucket_count)
    for entry in bucket[bucket["key"] == key][:1]:
        images, items = _read_rows(job_config, int(entry["shard"]), bool(entry["is_snapshot"]))
        matches = _filter_reusable(images.filter(pc.equal(images["content_hash"], content_hash)), job_config)
        for row_index, image_id in enumerate(matches["image_id"]):
            # The error means that a commit replaced this image between the reads of the two tables.
            with suppress(EgparseError):
                image_items = items.filter(pc.equal(items["image_id"], image_id))
                (row,) = join_items(matches.slice(row_index, 1), image_items)
                return {column: row[column] for column in [*RESULT_COLUMNS, "items"]}
    return None


def _filter_reusable(images: pa.Table, job_config: ParseJobConfig) -> pa.Table:
    """Keep the complete results of this job's model. Rows of format 1 have no hash and no image checks."""
    has_result = pc.and_(
        pc.is_valid(images["content_hash"]), pc.not_equal(images["status"], ImageStatus.FAILED)
    )
    has_model = pc.equal(images["model_id"], job_config.model_id)
    has_settings = pc.equal(images["settings_id"], job_config.settings_id)
    return images.filter(pc.and_(has_result, pc.and_(has_model, has_settings)))


def _get_keys(content_hashes: list[str]) -> np.ndarray:
    words = np.frombuffer(bytes.fromhex("".join(content_hashes)), ENTRY_DTYPE["key"])
    return words[:: HASH_BYTES // words.itemsize]


def _append_stored_columns(pending_images: pa.Table, stored_images: pa.Table) -> pa.Table:
    row_indices = pc.index_in(pending_images["image_id"], stored_images["image_id"].combine_chunks())
    # An ETag identifies content only within one URL.
    is_same_uri = pc.equal(stored_images["uri"].take(row_indices), pending_images["uri"])
    row_indices = pc.if_else(is_same_uri, row_indices, None)
    for table_column, column in STORED_COLUMNS.items():
        pending_images = pending_images.append_column(column, stored_images[table_column].take(row_indices))
    return pending_images


def _write_buckets(job_config: ParseJobConfig, entries: np.ndarray) -> int:
    """Write one file of `ENTRY_DTYPE` records per bucket, and return the number of buckets."""
    bucket_count = math.ceil(len(entries) / ENTRIES_PER_BUCKET)
    if not bucket_count:
        return 0
    bucket_indices = (entries["key"] % bucket_count).astype(np.int32)
    offsets = np.cumsum(np.bincount(bucket_indices, minlength=bucket_count))
    buckets = np.split(entries[np.argsort(bucket_indices, kind="stable")], offsets[:-1])
    map_in_threads(
        lambda index: _get_bucket_file(job_config, index).write(buckets[index].tobytes()), range(bucket_count)
    )
    return bucket_count


def _write_snapshot(job_config: ParseJobConfig, shard_index: int, image_ids: pa.Array) -> None:
    for table_name in ("images", "items"):
        rows, _ = read_shard(resolve_path(job_config.output), table_name, shard_index)
        snapshot = rows.filter(pc.is_in(rows["image_id"], image_ids))
        _get_snapshot_file(job_config, table_name, shard_index).write(serialize_table(snapshot))


@lru_cache(MAX_CACHED_BUCKETS)
def _read_bucket(job_config: ParseJobConfig, bucket_index: int) -> np.ndarray:
    return np.frombuffer(_get_bucket_file(job_config, bucket_index).read(), ENTRY_DTYPE)


@lru_cache(MAX_CACHED_SHARDS)
def _read_rows(job_config: ParseJobConfig, shard_index: int, is_snapshot: bool) -> tuple[pa.Table, pa.Table]:
    """Return the `images` rows and the `items` rows of a shard or of its snapshot."""

    def read_table(table_name: str) -> pa.Table:
        if is_snapshot:
            return deserialize_table(_get_snapshot_file(job_config, table_name, shard_index).read())
        rows, _ = read_shard(resolve_path(job_config.output), table_name, shard_index)
        return rows

    return read_table("images"), read_table("items")


def _get_bucket_file(job_config: ParseJobConfig, bucket_index: int) -> StoragePath:
    return job_config.reuse_directory / f"bucket-{bucket_index}"


def _get_snapshot_file(job_config: ParseJobConfig, table_name: str, shard_index: int) -> StoragePath:
    return job_config.reuse_directory / f"{table_name}-{shard_index}.arrow"
