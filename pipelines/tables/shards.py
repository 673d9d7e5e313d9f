"""Reading, serializing and merging shards.

A shard is a pair of Parquet files with the same name, one in `items/` and one in `images/`. All
rows of an image are in one shard, and an image never moves to another shard. The files of `products/`
and `runs/` have the same names and encoding.
"""

import json
import secrets

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from egmodel.errors import EgparseError
from pipelines.storage import NotFoundError, StoragePath
from pipelines.tables.format_1 import get_stored_columns, upgrade_rows
from pipelines.tables.paths import SHARD_FILENAME_PATTERN, get_shard_path
from pipelines.tables.schema import (
    CHANGES_SCHEMA,
    FETCH_ERROR_KINDS,
    FORMAT_VERSION,
    IMAGES_SCHEMA,
    ITEMS_SCHEMA,
    NULLABLE_COLUMNS,
    TABLE_SCHEMAS,
    ImageStatus,
    conform_rows,
    validate_format_version,
)

FORMAT_VERSION_KEY = "egparse.format_version"
GENERATION_KEY = "egparse.generation"
INPUT_HASH_KEY = "egparse.input_hash"
MAX_PADDING_BYTES = 2048
PANDAS_NULLABLE_DTYPES = {"int32": "Int32", "int64": "Int64", "bool": "boolean"}


class ShardFile:
    """One file of a table. The constructor fetches it and decodes only its footer.

    Args:
        output: The output directory.
        table_name: A key of `TABLE_SCHEMAS`.
        shard_index: The index of the shard. A file that does not exist has no rows.

    Attributes:
        version: The storage version of the file, or None if it does not exist.
        format_version: The table format in which it is stored.
        input_hash: The `input_hash` that `serialize_shard` received.

    Raises:
        EgparseError: The file is corrupt, was not written by egparse, or has a newer format.
    """

    def __init__(self, output: StoragePath, table_name: str, shard_index: int) -> None:
        self.table_name = table_name
        self.shard_index = shard_index
        self.path = get_shard_path(output, table_name, shard_index)
        self.version: str | None = None
        self.format_version = FORMAT_VERSION
        self.input_hash = ""
        self._parquet_file: pq.ParquetFile | None = None
        try:
            data, self.version = self.path.read_with_version()
        except NotFoundError:
            return
        try:
            self._parquet_file = pq.ParquetFile(pa.BufferReader(data))
            footer_metadata = self._parquet_file.metadata.metadata or {}
            self.format_version = int(footer_metadata[FORMAT_VERSION_KEY.encode()])
        except (pa.ArrowException, OSError, KeyError):
            raise _create_invalid_file_error(self.path) from None
        validate_format_version(self.format_version, self.path)
        self.input_hash = footer_metadata.get(INPUT_HASH_KEY.encode(), b"").decode()

    def read_rows(self, columns: list[str] | None = None) -> pa.Table:
        """Decode `columns`, or else all columns. Rows of format 1 are returned in the current format."""
        schema = TABLE_SCHEMAS[self.table_name]
        if columns:
            schema = pa.schema(map(schema.field, columns))
        if self._parquet_file is None:
            return schema.empty_table()
        is_format_1 = self.format_version == 1
        stored_columns = get_stored_columns(schema.names) if is_format_1 else columns
        try:
            rows = self._parquet_file.read(stored_columns, use_threads=False)
        except (pa.ArrowException, OSError):
            raise _create_invalid_file_error(self.path) from None
        return upgrade_rows(rows, schema) if is_format_1 else rows.replace_schema_metadata(None)


def list_shards(output: StoragePath, table_name: str) -> list[int]:
    """List the shards of one table.

    Args:
        output: The output directory.
        table_name: A key of `TABLE_SCHEMAS`.

    Returns:
        The shard indices in filename order; empty if the table does not exist.

    Raises:
        EgparseError: The table's directory has another file that Parquet readers would not skip.
    """
    table_directory = output / table_name
    shard_indices = []
    for filename in table_directory.list_files():
        if match := SHARD_FILENAME_PATTERN.fullmatch(filename):
            shard_indices.append(int(match["shard_index"]))
        elif not filename.startswith((".", "_")):
            raise _create_invalid_file_error(table_directory / filename)
    return shard_indices


def read_shard(
    output: StoragePath, table_name: str, shard_index: int, columns: list[str] | None = None
) -> tuple[pa.Table, str | None]:
    """Return the result of `ShardFile.read_rows` for one file, and the file's storage version."""
    shard_file = ShardFile(output, table_name, shard_index)
    return shard_file.read_rows(columns), shard_file.version


def serialize_shard(rows: pa.Table, generation: str, input_hash: str = "") -> bytes:
    """Encode one shard of one table as a Parquet file.

    Args:
        rows: The rows, with one of `TABLE_SCHEMAS`.
        generation: A unique id of this write, stored in the footer. It gives the file a new ETag
            even if `rows` is unchanged, which the commit protocol requires.
        input_hash: For a derived table, a hash of the inputs from which `rows` was computed.

    Returns:
        The file content.
    """
    footer_metadata = {FORMAT_VERSION_KEY: str(FORMAT_VERSION), GENERATION_KEY: generation}
    if input_hash:
        footer_metadata[INPUT_HASH_KEY] = input_hash
    for table_name, table_schema in TABLE_SCHEMAS.items():
        if NULLABLE_COLUMNS[table_name] and rows.column_names == table_schema.names:
            footer_metadata["pandas"] = _format_pandas_metadata(table_name)
    schema = rows.schema.with_metadata(footer_metadata)
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        # A reader that uses range requests may get the footer of one generation and the pages of the
        # next. Padding of random length shifts every page offset, so that such a read raises an
        # error instead of returning rows from both generations.
        padding = bytes(secrets.randbelow(MAX_PADDING_BYTES))
        sink.write(padding)
        writer.write_table(rows)
    return sink.getvalue().to_pybytes()


def build_removals(images: pa.Table) -> pa.Table:
    """Build the changes that delete images from the tables.

    Args:
        images: The `image_id` and `shard` of each image to delete.

    Returns:
        A table with `CHANGES_SCHEMA`, the status `removed`, and null in the other columns.
    """
    statuses = pa.repeat(ImageStatus.REMOVED, len(images))
    removals = images.select(["image_id", "shard"]).append_column("status", statuses)
    return conform_rows(removals, CHANGES_SCHEMA)


def apply_changes(items: pa.Table, images: pa.Table, changes: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Merge changes into one shard. The merge is idempotent, so recovery can repeat it.

    A change replaces all rows of its image, with two exceptions. The status `removed` deletes them.
    A fetch error on an image that has results keeps those results and marks the image `stale`.

    Args:
        items: The shard's current `items` rows.
        images: The shard's current `images` rows.
        changes: Rows with `CHANGES_SCHEMA`, at most one per image.

    Returns:
        The new `items` rows, sorted by `image_id` and `label_id`, and the new `images` rows, sorted
        by `image_id`.
    """
    stale_images = _build_stale_rows(images, changes)
    replacements = _exclude_images(changes, stale_images)

    unchanged_items = _exclude_images(items, replacements)
    new_item_structs = pc.list_flatten(replacements["items"].combine_chunks())
    new_items = pa.Table.from_struct_array(new_item_structs)
    merged_items = pa.concat_tables([unchanged_items.cast(ITEMS_SCHEMA), new_items.cast(ITEMS_SCHEMA)])
    sorted_items = merged_items.sort_by([("image_id", "ascending"), ("label_id", "ascending")])

    unchanged_images = _exclude_images(images, changes)
    is_upsert = pc.not_equal(replacements["status"], ImageStatus.REMOVED)
    new_images = replacements.filter(is_upsert).select(IMAGES_SCHEMA.names)
    merged_images = pa.concat_tables([unchanged_images, stale_images, new_images])
    return sorted_items, merged_images.sort_by("image_id")


def _format_pandas_metadata(table_name: str) -> str:
    """Return the footer entry that makes pandas use nullable dtypes for `NULLABLE_COLUMNS`."""
    columns = []
    for name in NULLABLE_COLUMNS[table_name]:
        arrow_type = str(TABLE_SCHEMAS[table_name].field(name).type)
        dtypes = {"pandas_type": arrow_type, "numpy_type": PANDAS_NULLABLE_DTYPES[arrow_type]}
        columns.append({"name": name, "field_name": name, "metadata": None} | dtypes)
    return json.dumps({"index_columns": [], "column_indexes": [], "columns": columns})


def _build_stale_rows(images: pa.Table, changes: pa.Table) -> pa.Table:
    """Return the rows of `images` that have results and a new fetch error, marked `stale`."""
    is_fetch_error = pc.is_in(changes["error_kind"], pa.array(FETCH_ERROR_KINDS))
    fetch_errors = changes.filter(is_fetch_error)
    fetch_error_ids = fetch_errors["image_id"].combine_chunks()

    has_fetch_error = pc.is_in(images["image_id"], fetch_error_ids)
    has_results = pc.not_equal(images["status"], ImageStatus.FAILED)
    stale_images = images.filter(pc.and_(has_fetch_error, has_results))
    error_indices = pc.index_in(stale_images["image_id"], fetch_error_ids)

    columns = {name: stale_images[name] for name in IMAGES_SCHEMA.names}
    columns["status"] = pa.repeat(ImageStatus.STALE, len(stale_images))
    columns["error"] = fetch_errors["error"].take(error_indices)
    columns["error_kind"] = fetch_errors["error_kind"].take(error_indices)
    return pa.table(columns, schema=IMAGES_SCHEMA)


def _exclude_images(rows: pa.Table, excluded_rows: pa.Table) -> pa.Table:
    """Return the rows whose `image_id` is not in `excluded_rows`."""
    is_excluded = pc.is_in(rows["image_id"], excluded_rows["image_id"].combine_chunks())
    return rows.filter(pc.invert(is_excluded))


def _create_invalid_file_error(file: StoragePath) -> EgparseError:
    return EgparseError(
        f"{file} is not an egparse table file, or is corrupt. Move it, or use another output directory."
    )
