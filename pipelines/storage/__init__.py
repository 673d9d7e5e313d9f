"""Versioned files with conditional writes, on a local file system, in S3 or at any fsspec URL."""

from pipelines.storage.base import FileEntry, NotFoundError, StorageError, StoragePath, WriteConflictError
from pipelines.storage.local import LocalPath
from pipelines.storage.urls import resolve_path, validate_url

__all__ = [
    "FileEntry",
    "LocalPath",
    "NotFoundError",
    "StorageError",
    "StoragePath",
    "WriteConflictError",
    "resolve_path",
    "validate_url",
]
