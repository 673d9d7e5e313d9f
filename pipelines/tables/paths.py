"""The layout of an output directory.

items/part-000000.parquet       one shard of the `items` table
images/part-000000.parquet      the paired shard file, with the same images
products/part-000000.parquet    the products of those images; in shard 0, also those with no image
runs/part-000000.parquet        the history of the runs, oldest first
_state.json                     the lease and `TableState`
_models/MODEL_ID.safetensors    a copy of each checkpoint that wrote rows
_staging/egparse/*.intent       the changes of a pending commit
_staging/egparse/RUN_ID/        the input and the results of a run's Ray job
"""

import re
import uuid

from pipelines.storage import StoragePath

# Only egparse writes under this prefix, so recovery may delete everything in it.
STAGING_PREFIX = "_staging/egparse"
SHARD_FILENAME_PATTERN = re.compile(r"part-(?P<shard_index>\d{6,})\.parquet")


def get_shard_path(output: StoragePath, table_name: str, shard_index: int) -> StoragePath:
    """Return the Parquet file of one shard of the table `table_name`, a key of `TABLE_SCHEMAS`."""
    return output / table_name / f"part-{shard_index:06d}.parquet"


def get_model_path(output: StoragePath, model_id: str) -> StoragePath:
    """Return the output directory's copy of the checkpoint `model_id`."""
    return output / "_models" / f"{model_id}.safetensors"


def get_staging_directory(output: StoragePath) -> StoragePath:
    """Return the directory that contains the temporary files of all runs."""
    return output / STAGING_PREFIX


def get_run_directory(output: StoragePath, run_id: str) -> StoragePath:
    """Return the directory through which the run `run_id` exchanges files with its Ray job."""
    return get_staging_directory(output) / run_id


def generate_commit_filename() -> str:
    """Return a unique path, relative to the output directory, for the changes of one commit."""
    return f"{STAGING_PREFIX}/{uuid.uuid4().hex}.intent"
