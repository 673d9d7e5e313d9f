"""Immutable model versions in storage, and a pointer file that selects the current one."""

import json
import logging
import re
from contextlib import suppress

from egmodel.checkpoint import (
    REGISTRY_FORMAT_VERSION,
    REGISTRY_POINTER_FILENAME,
    Checkpoint,
    load_checkpoint,
    parse_registry_pointer,
)
from egmodel.errors import EgparseError
from pipelines.storage import NotFoundError, StoragePath, WriteConflictError, resolve_path

logger = logging.getLogger(__name__)

BUNDLED_VERSION = "bundled"
CHECKPOINT_FILENAME = "model.safetensors"


def load_model(model: str) -> Checkpoint:
    """Call `load_checkpoint` with the retry policy and the error messages of `pipelines.storage`.

    Args:
        model: A checkpoint file or a registry, as a path or an fsspec URL, or `bundled`.

    Returns:
        The checkpoint; for a registry, that of its current version.
    """
    if model == BUNDLED_VERSION:
        return load_checkpoint()
    path = resolve_path(model)
    return path.call_with_retries("read", lambda: load_checkpoint(path.url))


class ModelRegistry:
    """A directory with `versions/vN/model.safetensors` and the pointer `current.json`.

    Checkpoints and the pointer are written conditionally, so concurrent runs need no lock.

    Args:
        url: The registry directory, as a path or an fsspec URL. The first `register` creates it.
    """

    def __init__(self, url: str) -> None:
        self.root = resolve_path(url)
        self._pointer_path = self.root / REGISTRY_POINTER_FILENAME

    def get_version_directory(self, version: str) -> StoragePath:
        """Return the directory with the checkpoint and the model card of a registered version."""
        return self.root / "versions" / version

    def list_versions(self) -> list[str]:
        """Return the registered versions, oldest first. `bundled` is not among them."""
        filenames = (self.root / "versions").list_files()
        matches = (re.fullmatch(rf"(v\d+)/{CHECKPOINT_FILENAME}", name) for name in filenames)
        return sorted((match[1] for match in matches if match), key=_parse_version_number)

    def get_current_version(self) -> str:
        """Return the current version, which is `bundled` until the first promotion."""
        version, _ = self._read_pointer()
        return version

    def load_version(self, version: str) -> Checkpoint:
        """Return the checkpoint of a registered version, or of `bundled`."""
        if version == BUNDLED_VERSION:
            return load_model(version)
        return load_model((self.get_version_directory(version) / CHECKPOINT_FILENAME).url)

    def describe_versions(self) -> list[dict[str, object]]:
        """Return the rows of `egparse models list`: `bundled`, then each registered version."""
        current_version, _ = self._read_existing_pointer()
        rows = []
        for version in [BUNDLED_VERSION, *self.list_versions()]:
            checkpoint = self.load_version(version)
            metrics_by_split = checkpoint.card.get("scores", {})
            row = {
                "version": version,
                "current": "*" if version == current_version else "",
                "model_id": checkpoint.id,
                "date": checkpoint.card.get("date"),
                "val mIoU": metrics_by_split.get("val", {}).get("miou"),
                "test mIoU": metrics_by_split.get("test", {}).get("miou"),
            }
            rows.append(row)
        return rows

    def register(self, checkpoint: Checkpoint, files: dict[str, str]) -> str:
        """Store a checkpoint as a new version, without promoting it.

        Args:
            checkpoint: The model to store.
            files: Text files to store beside it, by filename.

        Returns:
            The new version, such as `v3`.
        """
        with suppress(WriteConflictError):  # the registry already exists
            self._pointer_path.write_if_match(_serialize_pointer(BUNDLED_VERSION), None)
        number = max(map(_parse_version_number, self.list_versions()), default=0) + 1
        while not self._try_create_version(f"v{number}", checkpoint):
            number += 1
        version = f"v{number}"
        for filename, text in files.items():
            (self.get_version_directory(version) / filename).write(text.encode())
        logger.info("Registered model %s as %s in %s", checkpoint.id, version, self.root)
        return version

    def promote(self, version: str, *, expected_version: str | None = None) -> None:
        """Make `version` current, with one atomic write.

        Args:
            version: A registered version, or `bundled`.
            expected_version: If given, promote only while this is the current version.

        Raises:
            WriteConflictError: The current version is not `expected_version`, or changed during the call.
            EgparseError: The registry or `version` does not exist, or the checkpoint is invalid.
        """
        current_version, pointer_version = self._read_existing_pointer()
        known_versions = [BUNDLED_VERSION, *self.list_versions()]
        if version not in known_versions:
            raise EgparseError(f"{self.root} has no version {version!r}. It has {', '.join(known_versions)}.")
        if expected_version not in (None, current_version):
            raise WriteConflictError(f"{current_version} was promoted concurrently")
        self.load_version(version)  # validates the checkpoint
        self._pointer_path.write_if_match(_serialize_pointer(version), pointer_version)
        logger.info("Promoted %s over %s in %s", version, current_version, self.root)

    def _try_create_version(self, version: str, checkpoint: Checkpoint) -> bool:
        """Write `checkpoint` as `version`. Return False if another checkpoint has that version."""
        path = self.get_version_directory(version) / CHECKPOINT_FILENAME
        try:
            path.write_if_match(checkpoint.data, None)
        except WriteConflictError:
            # A write whose response was lost conflicts with itself when it is retried.
            return path.read() == checkpoint.data
        return True

    def _read_pointer(self) -> tuple[str, str | None]:
        """Return the current model version, and the storage version of the pointer (None if missing)."""
        try:
            data, pointer_version = self._pointer_path.read_with_version()
        except NotFoundError:
            return BUNDLED_VERSION, None
        return parse_registry_pointer(data, self.root.url)["version"], pointer_version

    def _read_existing_pointer(self) -> tuple[str, str]:
        version, pointer_version = self._read_pointer()
        if pointer_version is None:
            raise EgparseError(f"There is no registry at {self.root}. `egparse train` creates one.")
        return version, pointer_version


def _parse_version_number(version: str) -> int:
    return int(version.removeprefix("v"))


def _serialize_pointer(version: str) -> bytes:
    checkpoint = version if version == BUNDLED_VERSION else f"versions/{version}/{CHECKPOINT_FILENAME}"
    pointer = {"format_version": REGISTRY_FORMAT_VERSION, "version": version, "checkpoint": checkpoint}
    return json.dumps(pointer).encode()
