"""Reads the result files that the Ray job stages, and buffers their rows until the next commit."""

from collections.abc import Callable
from itertools import islice

import pyarrow as pa

from pipelines.parsing.summary import RunSummary
from pipelines.storage import StoragePath
from pipelines.storage.arrow_ipc import deserialize_table
from pipelines.storage.concurrency import map_in_threads

# Bounds the memory that one poll can add to the buffer.
MAX_CHUNKS_PER_POLL = 256


class ResultCollector:
    """Collects each staged chunk exactly once.

    Args:
        results_directory: The directory to which the workers write one file per chunk.
        summary: Receives the statistics of the collected chunks.
        previously_failed_ids: Ids of the images whose failure does not count as new.
    """

    def __init__(
        self, results_directory: StoragePath, summary: RunSummary, previously_failed_ids: pa.Array
    ) -> None:
        self.summary = summary
        self._results_directory = results_directory
        self._previously_failed_ids = previously_failed_ids
        # If Ray runs a chunk twice, its file reappears after it was collected.
        self._collected_filenames: set[str] = set()
        self._buffer: list[pa.Table] = []

    @property
    def buffered_row_count(self) -> int:
        """The number of images that have been collected but not flushed."""
        return sum(len(changes) for changes in self._buffer)

    def collect_chunks(self) -> int:
        """Move new result files into the buffer, and return their number."""
        new_filenames = (
            filename
            for filename in self._results_directory.list_files()
            if filename.endswith(".arrow") and filename not in self._collected_filenames
        )
        filenames = list(islice(new_filenames, MAX_CHUNKS_PER_POLL))
        if filenames:
            # Per-array overhead dominates for a chunk of 32 rows and 60 columns, so chunks are merged.
            changes = pa.concat_tables(map_in_threads(self._read_and_delete, filenames)).combine_chunks()
            self.summary.add_results(changes, self._previously_failed_ids)
            self._buffer.append(changes)
        self._collected_filenames.update(filenames)
        return len(filenames)

    def flush_buffer(self, commit: Callable[[pa.Table], None]) -> None:
        """Pass the buffered rows, if any, to `commit`. They stay buffered if it raises."""
        if self._buffer:
            commit(pa.concat_tables(self._buffer))
            self._buffer.clear()

    def _read_and_delete(self, filename: str) -> pa.Table:
        result_file = self._results_directory / filename
        changes = deserialize_table(result_file.read())
        result_file.delete()
        return changes
