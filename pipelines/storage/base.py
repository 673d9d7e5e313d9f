"""The interface of a storage backend, its errors and its retry policy."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

import tenacity

from egmodel.errors import EgparseError
from egmodel.filesystem import get_filesystem
from pipelines.storage.concurrency import map_in_threads

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 8
RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)

Operation = Literal["read", "write", "delete", "list"]
SizeValidator = Callable[[int], None]


class StorageError(EgparseError):
    """A storage operation failed permanently, or on each of its attempts."""


class NotFoundError(StorageError):
    """The file or directory does not exist."""


class WriteConflictError(StorageError):
    """The stored version differs from the version that a conditional write expected."""


class FileEntry(NamedTuple):
    """One file of a directory listing.

    Attributes:
        name: The path relative to the listed directory. An S3 directory marker ends in a slash.
        version: The file's version, or None if it is unknown.
    """

    name: str
    version: str | None


@dataclass(frozen=True)
class StoragePath(ABC):
    """The path of a file or directory in one storage backend. `resolve_path` creates instances.

    Every file has a version: an opaque string, such as an ETag, that changes whenever the content
    changes. None means that the backend reports no version.

    Operations retry transient errors, and raise `StorageError` or a subclass when they fail.

    Attributes:
        url: An absolute local path or a URL.
    """

    url: str

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.url.removesuffix('/')}/{name}")

    def __str__(self) -> str:
        return self.url

    @abstractmethod
    def read_with_version(self, validate_size: SizeValidator | None = None) -> tuple[bytes, str | None]:
        """Read the file's content and its version.

        Args:
            validate_size: Called with the size in bytes before the content is read. It raises an
                `EgparseError` to reject the file.

        Returns:
            The content and the version.

        Raises:
            NotFoundError: The file does not exist.
        """

    @abstractmethod
    def get_version(self) -> str | None:
        """Return the file's version without reading its content.

        Raises:
            NotFoundError: The file does not exist.
        """

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Create or replace the file atomically: a reader gets the old content or the new content.

        Args:
            data: The new file content.
        """

    @abstractmethod
    def write_if_match(self, data: bytes, expected_version: str | None) -> str | None:
        """Write `data` only if the stored version equals `expected_version`.

        Args:
            data: The new file content.
            expected_version: The result of `get_version`, or None to require that the file does
                not exist.

        Returns:
            The version of the written file, or None if the backend reports none.

        Raises:
            WriteConflictError: The stored version differs from `expected_version`. This includes
                the retry of a write that succeeded but whose response was lost.
        """

    @abstractmethod
    def delete(self) -> None:
        """Delete the file. A missing file is not an error."""

    @abstractmethod
    def walk(self, *, recursive: bool = True) -> Iterator[FileEntry]:
        """List the files in the directory. A listing error is raised, never treated as "no files".

        Args:
            recursive: Whether to include the files in subdirectories.

        Yields:
            One entry for each file, in no defined order.

        Raises:
            NotFoundError: The directory does not exist.
        """

    def read(self) -> bytes:
        """Return the file's content.

        Raises:
            NotFoundError: The file does not exist.
        """
        data, _ = self.read_with_version()
        return data

    def upload(self, local_file: Path) -> None:
        """Replace the file with a copy of a local file, without loading that file into memory.

        Args:
            local_file: The file to copy.
        """
        filesystem, path = get_filesystem(self.url)
        self.call_with_retries("write", lambda: filesystem.put_file(str(local_file), path))

    def exists(self) -> bool:
        """Return whether the file exists."""
        try:
            self.get_version()
        except NotFoundError:
            return False
        return True

    def list_files(self) -> list[str]:
        """Return the sorted relative paths of all files under the directory; empty if it is missing."""
        try:
            names = [entry.name for entry in self.walk()]
        except NotFoundError:
            return []
        # The S3 marker of the listed directory has an empty name, and other markers end in a slash.
        return sorted(name for name in names if name and not name.endswith("/"))

    def delete_recursive(self) -> None:
        """Delete every file under the directory. A missing directory is not an error."""
        map_in_threads(lambda name: (self / name).delete(), self.list_files())

    def get_canonical_url(self) -> str:
        """Return a URL that is equal for all paths that refer to the same file or directory."""
        return self.url

    def call_with_retries[T](self, operation: Operation, function: Callable[[], T]) -> T:
        """Call `function`, and retry transient errors with randomized exponential backoff.

        Args:
            operation: What `function` does to this path, for the error message.
            function: The request to the backend.

        Returns:
            The result of `function`.

        Raises:
            StorageError: `function` raised a permanent error, or failed `MAX_ATTEMPTS` times.
        """
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._is_retryable),
            stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=5),
            before_sleep=lambda _: logger.debug("Retrying to %s %s after a transient error", operation, self),
            reraise=True,
        )
        try:
            return retrying(function)
        except (EgparseError, MemoryError):
            raise
        except Exception as error:
            raise self._translate_error(operation, error) from error

    def _is_retryable(self, error: BaseException) -> bool:
        """Return whether the backend error `error` is transient."""
        return False

    def _translate_error(self, operation: Operation, error: Exception) -> StorageError:
        """Convert a backend error to a `StorageError` that names the path and the cause."""
        if isinstance(error, FileNotFoundError) and operation != "write":
            return NotFoundError(f"{self} does not exist. Check the path.")
        os_error_message = getattr(error, "strerror", None)
        cause = str(os_error_message or error) or type(error).__name__
        return StorageError(
            f"Cannot {operation} {self}: {cause.rstrip('.')}. Check the path and your access to it."
        )

    def _create_conflict_error(self) -> WriteConflictError:
        return WriteConflictError(f"{self} was changed by another writer.")
