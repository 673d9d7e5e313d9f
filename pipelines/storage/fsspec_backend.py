"""The storage backend for every fsspec protocol that has no backend of its own."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, Self

from egmodel.errors import EgparseError
from egmodel.filesystem import get_filesystem
from pipelines.storage.base import (
    RETRYABLE_STATUS_CODES,
    FileEntry,
    NotFoundError,
    Operation,
    SizeValidator,
    StorageError,
    StoragePath,
    WriteConflictError,
)

# The keys under which fsspec implementations report a file's timestamp, in order of preference.
TIMESTAMP_KEYS = ("mtime", "Last-Modified", "last_modified", "date_time", "created")


def extract_version(metadata: dict[str, Any]) -> str | None:
    """Derive a file's version from its metadata.

    Args:
        metadata: The result of fsspec's `info`, or an S3 response.

    Returns:
        The unquoted ETag if there is one, else "SIZE-TIMESTAMP" if there is a timestamp, else None.
    """
    if etag := metadata.get("ETag") or metadata.get("etag"):
        return str(etag).strip('"')
    for key in TIMESTAMP_KEYS:
        if timestamp := metadata.get(key):
            return f"{metadata.get('size')}-{timestamp}"
    return None


class FsspecPath(StoragePath):
    """An fsspec URL.

    fsspec has no conditional overwrite, so `write_if_match` compares the version and writes in
    separate requests. It does not detect a write that happens between them.
    """

    def __truediv__(self, name: str) -> Self:
        # In a chained URL such as zip://images::s3://bucket/a.zip, the path is in the first segment.
        first_segment, separator, other_segments = self.url.partition("::")
        return type(self)(f"{first_segment.removesuffix('/')}/{name}{separator}{other_segments}")

    def read_with_version(self, validate_size: SizeValidator | None = None) -> tuple[bytes, str | None]:
        filesystem, path = self._get_filesystem()
        # The version is read first. If the file changes between the two requests, the recorded
        # version is outdated and the next run detects the change.
        metadata = self._get_metadata()
        if validate_size is not None:
            validate_size(metadata.get("size") or 0)
        data = self.call_with_retries("read", lambda: filesystem.cat_file(path))
        return data, extract_version(metadata)

    def get_version(self) -> str | None:
        return extract_version(self._get_metadata())

    def write(self, data: bytes) -> None:
        self._write_file(data, mode="overwrite")

    def write_if_match(self, data: bytes, expected_version: str | None) -> str | None:
        stored_version = self.get_version() if self.exists() else None
        if stored_version != expected_version:
            raise self._create_conflict_error()
        self._write_file(data, mode="create" if expected_version is None else "overwrite")
        return self.get_version()

    def delete(self) -> None:
        filesystem, path = self._get_filesystem()
        with suppress(NotFoundError):
            self.call_with_retries("delete", lambda: filesystem.rm_file(path))

    def walk(self, *, recursive: bool = True) -> Iterator[FileEntry]:
        filesystem, path = self._get_filesystem()
        listing = self.call_with_retries("list", lambda: filesystem.ls(path, detail=True))
        for metadata in listing:
            if metadata["name"].strip("/") == path.strip("/"):  # some protocols list the directory itself
                continue
            name = metadata["name"].rstrip("/").rpartition("/")[2]
            if metadata["type"] != "directory":
                yield FileEntry(name, extract_version(metadata))
            elif recursive:
                for entry in (self / name).walk():
                    yield FileEntry(f"{name}/{entry.name}", entry.version)

    def _get_filesystem(self) -> tuple[Any, str]:
        try:
            return get_filesystem(self.url)
        except (ImportError, ValueError) as error:
            raise EgparseError(
                f"Cannot open {self}: {error}. See the install extras in the README."
            ) from None

    def _get_metadata(self) -> dict[str, Any]:
        filesystem, path = self._get_filesystem()
        return self.call_with_retries("read", lambda: filesystem.info(path))

    def _write_file(self, data: bytes, *, mode: Literal["create", "overwrite"]) -> None:
        filesystem, path = self._get_filesystem()
        self.call_with_retries("write", lambda: filesystem.pipe_file(path, data, mode=mode))

    def _is_retryable(self, error: BaseException) -> bool:
        cause = error.__cause__ or error  # fsspec's HTTP client wraps every error in FileNotFoundError
        if status_code := getattr(cause, "status", None) or getattr(cause, "code", None):
            return status_code in RETRYABLE_STATUS_CODES
        is_aiohttp_error = type(cause).__module__.startswith("aiohttp")
        return is_aiohttp_error or isinstance(cause, ConnectionError | TimeoutError)

    def _translate_error(self, operation: Operation, error: Exception) -> StorageError:
        if isinstance(error, FileExistsError):
            return WriteConflictError(f"{self} was created by another writer.")
        # Unwrap the HTTP client's FileNotFoundError unless the file is in fact missing.
        cause = error.__cause__
        has_other_status = getattr(cause, "status", 404) != 404
        if isinstance(cause, Exception) and (has_other_status or self._is_retryable(error)):
            return super()._translate_error(operation, cause)
        return super()._translate_error(operation, error)
