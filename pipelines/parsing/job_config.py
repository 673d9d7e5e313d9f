"""Configuration and staging files that the coordinator process shares with its Ray job."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from egmodel.checkpoint import Checkpoint
from egmodel.config import Device, Precision, Windows
from pipelines.storage import StoragePath, resolve_path
from pipelines.tables.paths import get_model_path, get_run_directory


@dataclass(frozen=True, kw_only=True)
class ParseJobConfig:
    """Parameters of the Ray job of one parse run. It is written to storage and holds no credentials.

    Attributes:
        output: URL of the directory of the tables.
        run_id: Id of the run that holds the lease on `output`.
        model_id: Id of a checkpoint that has been copied to `output`.
        settings_id: Value for the `settings_id` column.
        windows: See `ParseConfig`.
        precision: See `ParseConfig`.
        device: See `ParseConfig`.
        local_image_directories: Paths on the coordinator's machine that must also exist on the workers.
        reuse_bucket_count: The number of buckets in the index of stored results; 0 if there is no index.
        max_workers: See `ParseConfig`.
    """

    output: str
    run_id: str
    model_id: str
    settings_id: str
    windows: Windows
    precision: Precision
    device: Device
    local_image_directories: list[str] = field(hash=False)
    reuse_bucket_count: int = 0
    max_workers: int | None = None

    @property
    def staging_directory(self) -> StoragePath:
        """The directory of this run's temporary files."""
        return get_run_directory(resolve_path(self.output), self.run_id)

    @property
    def pending_images_file(self) -> StoragePath:
        """The job's input: an Arrow table of the pending images, as `write_reuse_index` returns them."""
        return self.staging_directory / "pending_images.arrow"

    @property
    def results_directory(self) -> StoragePath:
        """The job's output: one Arrow table of `CHANGES_SCHEMA` per chunk."""
        return self.staging_directory / "results"

    @property
    def attempts_directory(self) -> StoragePath:
        """The directory of the `CrashTracker` files."""
        return self.staging_directory / "attempts"

    @property
    def reuse_directory(self) -> StoragePath:
        """The directory of the index and the snapshots of `pipelines.parsing.reuse`."""
        return self.staging_directory / "reuse"

    def load_checkpoint(self) -> Checkpoint:
        """Read the checkpoint `model_id` from the output directory."""
        checkpoint_file = get_model_path(resolve_path(self.output), self.model_id)
        return Checkpoint(checkpoint_file.read())

    def write(self) -> StoragePath:
        """Write this config to the staging directory as JSON, and return the file's path."""
        config_file = self.staging_directory / "job_config.json"
        config_file.write(json.dumps(asdict(self)).encode())
        return config_file

    @classmethod
    def read(cls, config_file: StoragePath) -> Self:
        """Read a config from the file that `write` returned."""
        return cls(**json.loads(config_file.read()))
