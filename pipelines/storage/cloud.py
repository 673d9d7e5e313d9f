"""The storage backends for Google Cloud Storage and Azure Blob Storage, with atomic conditional writes."""

from typing import Any, Self

from pipelines.storage.base import NotFoundError, Operation, StorageError
from pipelines.storage.fsspec_backend import FsspecPath, extract_version


class ObjectStorePath(FsspecPath):
    """The URL of an object, whose name is literal text: "::" does not start a chained URL."""

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.url.removesuffix('/')}/{name}")

    def _get_filesystem(self) -> tuple[Any, str]:
        protocol, _, path = self.url.partition("://")
        authority, separator, key = path.partition("/")
        filesystem, bucket = FsspecPath(f"{protocol}://{authority}")._get_filesystem()
        return filesystem, f"{bucket.rstrip('/')}{separator}{key}"


class GcsPath(ObjectStorePath):
    """A `gs://bucket/key` URL. The version is the ETag, and writes are conditional on the generation."""

    def write_if_match(self, data: bytes, expected_version: str | None) -> str | None:
        filesystem, path = self._get_filesystem()
        generation = 0  # requires that the object does not exist
        if expected_version is not None:
            try:
                metadata = self._get_metadata()
            except NotFoundError:
                raise self._create_conflict_error() from None
            if extract_version(metadata) != expected_version:
                raise self._create_conflict_error()
            generation = int(metadata["generation"])
        # A chunk size above the data size selects the upload whose response has the object's metadata.
        response = self.call_with_retries(
            "write",
            lambda: filesystem.pipe_file(path, data, if_generation_match=generation, chunksize=len(data) + 1),
        )
        return extract_version(response)

    def _is_retryable(self, error: BaseException) -> bool:
        return False  # gcsfs has already retried a transient error

    def _translate_error(self, operation: Operation, error: Exception) -> StorageError:
        from gcsfs.retry import GenerationMismatchError

        if isinstance(error, GenerationMismatchError):
            return self._create_conflict_error()
        return super()._translate_error(operation, error)


class AzurePath(ObjectStorePath):
    """An `az://container/name` or `abfs://` URL. The version is the ETag, which writes are conditional on."""

    def write_if_match(self, data: bytes, expected_version: str | None) -> str | None:
        filesystem, path = self._get_filesystem()
        from azure.core import MatchConditions

        condition: dict[str, Any] = {"mode": "create"}
        if expected_version is not None:
            condition = {"etag": f'"{expected_version}"', "match_condition": MatchConditions.IfNotModified}
        response = self.call_with_retries("write", lambda: filesystem.pipe_file(path, data, **condition))
        return extract_version(response)

    def _is_retryable(self, error: BaseException) -> bool:
        return False  # the Azure SDK has already retried a transient error

    def _translate_error(self, operation: Operation, error: Exception) -> StorageError:
        is_deleted = operation == "write" and getattr(error, "error_code", None) == "BlobNotFound"
        if getattr(error, "status_code", None) == 412 or is_deleted:
            return self._create_conflict_error()
        return super()._translate_error(operation, error)
