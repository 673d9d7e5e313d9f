"""The `_state.json` of an output directory."""

from dataclasses import dataclass, replace
from typing import Any, Self

from pipelines.storage import StoragePath
from pipelines.storage.lease import LeaseState
from pipelines.tables.schema import FORMAT_VERSION, validate_format_version


@dataclass(frozen=True, kw_only=True)
class TableState(LeaseState):
    """The lease on an output directory, and the metadata of its tables.

    Attributes:
        format_version: The table format version.
        source: The URL of the source of the last commit, or None before the first commit.
        model_id: The model of the last commit, or None before the first commit.
        pending_commit: The file that has the changes of an unfinished commit, relative to the
            output directory, or None.
        pending_files: The (table name, shard index) of each file that `TableWriter.replace_files`
            is replacing.
    """

    format_version: int = FORMAT_VERSION
    source: str | None = None
    model_id: str | None = None
    pending_commit: str | None = None
    pending_files: tuple[tuple[str, int], ...] = ()

    @classmethod
    def from_dict(cls, stored: dict[str, Any], directory: StoragePath) -> Self:
        # The version is checked first, because a newer format may have other keys.
        validate_format_version(stored["format_version"], directory)
        return replace(
            super().from_dict(stored, directory),
            format_version=stored["format_version"],
            source=stored["source"],
            model_id=stored["model_id"],
            pending_commit=stored["intent"],
            pending_files=tuple(map(tuple, stored.get("pending_files", ()))),  # absent in format 1
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": self.format_version,
            "source": self.source,
            "model_id": self.model_id,
            **super().to_dict(),
            "intent": self.pending_commit,
            "pending_files": self.pending_files,
        }
