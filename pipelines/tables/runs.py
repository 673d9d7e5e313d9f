"""Writes the `runs` table. Its rows are in chronological order, and only its last file changes."""

from typing import Any

import pyarrow as pa

from pipelines.tables.schema import RUNS_SCHEMA, RunOutcome
from pipelines.tables.shards import ShardFile, list_shards
from pipelines.tables.writer import FileContent, TableWriter

RUNS_PER_FILE = 1000


def record_run(writer: TableWriter, run_row: dict[str, Any]) -> None:
    """Add the row of the run that holds the lease, or replace it if it is the last row.

    Another row whose outcome is still `running` belongs to a run that was killed or lost its lease.
    It becomes `interrupted`.

    Args:
        writer: The writer of the run.
        run_row: Values by column of `RUNS_SCHEMA`. Missing columns are null.

    Raises:
        LeaseLostError: Another run has acquired the lease.
    """
    is_recorded = False

    def update_file(file: ShardFile) -> FileContent | None:
        nonlocal is_recorded
        stored_rows = file.read_rows().to_pylist()
        rows = [
            row | {"outcome": RunOutcome.INTERRUPTED} if row["outcome"] == RunOutcome.RUNNING else row
            for row in stored_rows
            if row["run_id"] != run_row["run_id"]
        ]
        is_recorded = len(rows) < RUNS_PER_FILE
        if is_recorded:
            rows.append(run_row)
        return None if rows == stored_rows else FileContent(pa.Table.from_pylist(rows, RUNS_SCHEMA))

    shard_index = max(list_shards(writer.output, "runs"), default=0)
    while not is_recorded:
        writer.replace_files("runs", [shard_index], update_file)
        shard_index += 1
