"""Verifies that a storage service enforces conditional writes, on which the lease depends."""

import uuid
from contextlib import suppress

from egmodel.errors import EgparseError
from pipelines.storage.base import StorageError, StoragePath, WriteConflictError

# The name starts with an underscore, because Parquet readers skip such files.
PROBE_FILE_PREFIX = "_probe-"


class NotSupportedError(StorageError):
    """The storage service does not implement a request."""


def verify_conditional_writes(directory: StoragePath) -> None:
    """Check with a temporary file that a write succeeds if its condition holds, and fails otherwise.

    Some S3-compatible services ignore the conditions. Two runs could then both acquire the lease.

    Args:
        directory: The directory for the temporary file.

    Raises:
        EgparseError: The service does not support conditional writes, or the directory is not writable.
    """
    probe_file = directory / f"{PROBE_FILE_PREFIX}{uuid.uuid4().hex}"
    try:
        defect = _find_defect(probe_file)
    except NotSupportedError:
        defect = "does not implement conditional writes (501 NotImplemented)"
    finally:
        with suppress(StorageError):
            probe_file.delete()
    if defect:
        raise EgparseError(
            f"Cannot lock {directory}: its storage service {defect}, so concurrent runs could corrupt the "
            "output. Write to a local disk, or to a service with conditional writes (on Google Cloud, gs://)."
        )


def _find_defect(probe_file: StoragePath) -> str | None:
    # Each write has another size, because the version of some backends is a size and a coarse timestamp.
    versions: list[str | None] = [None]
    for data in (b"1", b"22"):
        try:
            versions.append(probe_file.write_if_match(data, versions[-1]))
        except WriteConflictError:
            # The retry of a write whose response was lost conflicts with that write.
            stored_data, stored_version = (
                probe_file.read_with_version() if probe_file.exists() else (b"", None)
            )
            if stored_data != data:
                return "rejects a conditional write whose condition holds"
            versions.append(stored_version)
        if versions[-1] is None:
            return "reports no file versions"

    for outdated_version in versions[:-1]:
        with suppress(WriteConflictError):
            probe_file.write_if_match(b"333", outdated_version)
            header = "If-None-Match" if outdated_version is None else "If-Match"
            return f"ignores the condition of a conditional write ({header})"
    return None
