"""The commit protocol, which keeps the tables consistent after a crash or stall at any point.

Storage replaces one file atomically, but a commit replaces two files per shard. A commit therefore
uses a write-ahead log, under the lease of `pipelines.storage.lease`:

1. Write the changes to a commit file in the staging directory.
2. Read each affected shard file with its version, and merge the changes in memory.
3. Record the commit file as `pending_commit` in `_state.json`. This is the commit point. The write
   fails if the lease is lost.
4. Replace each shard file, conditional on the version from step 2.
5. Reset `pending_commit`, and delete the commit file.

A crash before step 3 leaves the tables unchanged, and the next writer deletes the commit file. After
step 3, the next writer finds `pending_commit` and repeats steps 2 to 5, which is safe because the
merge is idempotent. Until then, a reader may see a shard's new `items` file with its old `images`
file; the `run_id` columns reveal this.

A writer that stalls in step 4 may resume after another has acquired the lease. Step 3 proved that it
read its versions while it held the lease. The new owner rewrites every file of the pending commit
before it commits anything else, and each rewrite produces a new version. A delayed write thus either
arrives before that rewrite, with the same rows, or fails its version check.

`replace_files` is the same protocol without a commit file, for files that are consistent by themselves:
those of `products` and `runs`, and the files of a migration. Step 3 records their names as
`pending_files`, and the next owner rewrites each with the rows that it has, only to change its version.
"""

import logging
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import batched, compress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipelines.storage import StoragePath, WriteConflictError
from pipelines.storage.arrow_ipc import deserialize_table, serialize_table
from pipelines.storage.concurrency import map_in_threads
from pipelines.storage.lease import Lease
from pipelines.storage.local import TEMPORARY_FILE_PREFIX
from pipelines.tables.format_1 import upgrade_changes
from pipelines.tables.paths import generate_commit_filename, get_shard_path, get_staging_directory
from pipelines.tables.schema import FORMAT_VERSION, TABLE_SCHEMAS
from pipelines.tables.shards import ShardFile, apply_changes, list_shards, read_shard, serialize_shard
from pipelines.tables.state import TableState

logger = logging.getLogger(__name__)

MAX_SHARDS_PER_COMMIT = 8  # a commit holds all its shards in memory
MAX_COMMIT_ATTEMPTS = 5


class FileContent(NamedTuple):
    """The new content of one table file: the arguments of `serialize_shard`."""

    rows: pa.Table
    input_hash: str = ""


class _ConditionalWrite(NamedTuple):
    file: StoragePath
    data: bytes
    expected_version: str | None


class TableWriter:
    """Commits changes to the tables.

    Args:
        lease: The lease on the output directory. It must be held during every method call.
    """

    def __init__(self, lease: Lease[TableState]) -> None:
        self.lease = lease
        self.output = lease.directory

    def recover(self) -> None:
        """Migrate the tables, finish the pending writes of an earlier run, and delete its temporary files.

        Raises:
            LeaseLostError: Another run has acquired the lease.
        """
        self._fence_pending_files()
        self._migrate_tables()
        self._finish_pending_commit()
        orphaned_files = self._list_temporary_files()
        # Still owning the lease after the listing proves that no listed file belongs to a later run.
        self.lease.renew()
        map_in_threads(lambda file: file.delete(), orphaned_files)

    def commit(self, changes: pa.Table, **state_updates: str) -> None:
        """Apply changes to the tables, in one commit per `MAX_SHARDS_PER_COMMIT` shards.

        Args:
            changes: Rows with `CHANGES_SCHEMA`, at most one per image. If it is empty, `state_updates`
                is not recorded.
            **state_updates: `TableState` fields (`source`, `model_id`) to record atomically with
                the first commit.

        Raises:
            LeaseLostError: Another run has acquired the lease.
        """
        self._finish_pending_commit()
        shard_indices = _get_shard_indices(changes)
        for start in range(0, len(shard_indices), MAX_SHARDS_PER_COMMIT):
            batch_indices = shard_indices[start : start + MAX_SHARDS_PER_COMMIT]
            is_in_batch = pc.is_in(changes["shard"], pa.array(batch_indices, pa.int32()))
            batch_changes = changes.filter(is_in_batch)
            commit_filename = generate_commit_filename()
            (self.output / commit_filename).write(serialize_table(batch_changes))
            self._apply_commit(commit_filename, batch_changes, state_updates)

    def replace_files(
        self,
        table_name: str,
        shard_indices: Iterable[int],
        build_content: Callable[[ShardFile], FileContent | None],
    ) -> None:
        """Replace files of one table, each atomically, in batches of `MAX_SHARDS_PER_COMMIT`.

        Args:
            table_name: A key of `TABLE_SCHEMAS`.
            shard_indices: The files to consider. A batch is complete before the next one starts.
            build_content: Receives the stored file, and returns its new content or None to keep it.
                It is called from several threads, and again after a write conflict.

        Raises:
            LeaseLostError: Another run has acquired the lease.
        """

        def prepare_write(shard_index: int) -> list[_ConditionalWrite]:
            shard_file = ShardFile(self.output, table_name, shard_index)
            content = build_content(shard_file)
            if content is None:
                return []
            data = serialize_shard(content.rows, uuid.uuid4().hex, content.input_hash)
            return [_ConditionalWrite(shard_file.path, data, shard_file.version)]

        def record_files(indices: list[int]) -> None:
            batch_files = tuple((table_name, shard_index) for shard_index in indices)
            self.lease.update(pending_files=earlier_files + batch_files)

        # The files of an earlier call that raised stay recorded, because its writes may still arrive.
        earlier_files = self.lease.state.pending_files
        for batch_indices in batched(shard_indices, MAX_SHARDS_PER_COMMIT):
            if self._write_with_retries(batch_indices, prepare_write, record_files):
                self.lease.update(pending_files=earlier_files)

    def _fence_pending_files(self) -> None:
        """Rewrite each pending file, so that the previous owner's delayed writes fail the version check."""
        pending_files = self.lease.state.pending_files
        if not pending_files:
            return
        for table_name, shard_index in dict.fromkeys(pending_files):
            self.replace_files(table_name, [shard_index], lambda file: FileContent(file.read_rows()))
        self.lease.update(pending_files=())

    def _migrate_tables(self) -> None:
        """Rewrite the files of format 1 in the current format. A later call resumes after a crash.

        pandas, PyArrow and DuckDB take the schema of a directory from its first file, which is
        therefore rewritten last. Until then, they see the complete table of format 1, and never a new
        column that is null in some files. The first file also tells whether a table is migrated.
        """

        def upgrade_file(file: ShardFile) -> FileContent | None:
            return FileContent(file.read_rows()) if file.format_version < FORMAT_VERSION else None

        if self.lease.state.format_version < FORMAT_VERSION:
            # From here on, a release that writes the older format rejects the directory.
            self.lease.update(format_version=FORMAT_VERSION)
        for table_name in ("items", "images"):
            first_index, *other_indices = list_shards(self.output, table_name) or [0]
            if ShardFile(self.output, table_name, first_index).format_version < FORMAT_VERSION:
                logger.info("Migrating %s to table format %d", self.output / table_name, FORMAT_VERSION)
                self.replace_files(table_name, other_indices, upgrade_file)
                self.replace_files(table_name, [first_index], upgrade_file)

    def _finish_pending_commit(self) -> None:
        commit_filename = self.lease.state.pending_commit
        if not commit_filename:
            return
        logger.info("Finishing an interrupted commit in %s", self.output)
        changes = upgrade_changes(deserialize_table((self.output / commit_filename).read()))
        self._apply_commit(commit_filename, changes, state_updates={})

    def _apply_commit(self, commit_filename: str, changes: pa.Table, state_updates: dict[str, str]) -> None:
        """Run steps 2 to 5 of the protocol. The order of the steps provides the fencing."""
        shard_indices = _get_shard_indices(changes)
        self._write_with_retries(
            shard_indices,
            partial(self._prepare_writes, changes=changes),
            lambda _: self.lease.update(pending_commit=commit_filename, **state_updates),
        )
        self.lease.update(pending_commit=None)
        (self.output / commit_filename).delete()
        logger.debug("Committed %d changes to shards %s of %s", len(changes), shard_indices, self.output)

    def _write_with_retries(
        self,
        shard_indices: Sequence[int],
        prepare_writes: Callable[[int], list[_ConditionalWrite]],
        record_writes: Callable[[list[int]], None],
    ) -> bool:
        """Run steps 2 to 4 of the protocol, and return whether there was anything to write.

        Args:
            shard_indices: The shards to write.
            prepare_writes: Step 2 for one shard.
            record_writes: Step 3. It receives the indices of the shards that have writes.
        """
        for attempt in range(1, MAX_COMMIT_ATTEMPTS + 1):
            writes_by_shard = map_in_threads(prepare_writes, shard_indices)
            if not any(writes_by_shard):
                return attempt > 1
            record_writes(list(compress(shard_indices, writes_by_shard)))
            try:
                map_in_threads(_execute_writes, writes_by_shard)
                break
            except WriteConflictError:
                # The cause is a lost response, a delayed write of the previous owner, or a lost lease.
                # In the last case, the next update of the lease raises LeaseLostError.
                if attempt == MAX_COMMIT_ATTEMPTS:
                    raise
        return True

    def _prepare_writes(self, shard_index: int, *, changes: pa.Table) -> list[_ConditionalWrite]:
        """Merge `changes` into one shard in memory, and return the writes of its two files."""
        items, items_version = read_shard(self.output, "items", shard_index)
        images, images_version = read_shard(self.output, "images", shard_index)
        shard_changes = changes.filter(pc.equal(changes["shard"], shard_index))
        new_items, new_images = apply_changes(items, images, shard_changes)
        generation = uuid.uuid4().hex
        items_file = get_shard_path(self.output, "items", shard_index)
        images_file = get_shard_path(self.output, "images", shard_index)
        return [
            _ConditionalWrite(items_file, serialize_shard(new_items, generation), items_version),
            _ConditionalWrite(images_file, serialize_shard(new_images, generation), images_version),
        ]

    def _list_temporary_files(self) -> list[StoragePath]:
        """List the files of interrupted local writes, and everything in the staging directory."""
        files = []
        for table_name in TABLE_SCHEMAS:
            table_directory = self.output / table_name
            for filename in table_directory.list_files():
                if filename.startswith(TEMPORARY_FILE_PREFIX):
                    files.append(table_directory / filename)
        staging_directory = get_staging_directory(self.output)
        files += [staging_directory / filename for filename in staging_directory.list_files()]
        return files


def _execute_writes(writes: list[_ConditionalWrite]) -> None:
    for write in writes:
        write.file.write_if_match(write.data, write.expected_version)


def _get_shard_indices(changes: pa.Table) -> list[int]:
    return sorted(pc.unique(changes["shard"]).to_pylist())
