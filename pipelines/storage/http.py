"""The read-only storage backend for `http://` and `https://` URLs."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipelines.storage.base import (
    FileEntry,
    NotFoundError,
    Operation,
    SizeValidator,
    StorageError,
    StoragePath,
)
from pipelines.storage.fsspec_backend import FsspecPath, extract_version

if TYPE_CHECKING:
    from pipelines.storage.http_client import HttpResponse

# A failed attempt is not repeated once this much time has passed since the first one started.
RETRY_PERIOD_SECONDS = 90
NOT_FOUND_STATUS_CODES = (404, 410)
# A version that `extract_version` derived from an ETag. Those derived from a date contain spaces.
ETAG_VERSION_PATTERN = re.compile(r'(?P<weak_prefix>W/)?"?(?P<tag>[!#-~]+)')


def is_http_url(url: str) -> bool:
    """Return whether `url` has the scheme `http` or `https`, in any letter case."""
    return url[:8].lower().startswith(("http://", "https://"))


@dataclass(frozen=True, kw_only=True)
class Download:
    """The result of a GET request.

    Attributes:
        data: The body, or None if the server confirmed the cached version.
        version: The file's version.
        may_be_truncated: Whether only the closing of the connection marked the end of the body, in
            which case an interrupted transfer cannot be detected.
    """

    data: bytes | None
    version: str | None
    may_be_truncated: bool = False


class HttpPath(StoragePath):
    """A URL of a web server. Its path and query are sent verbatim."""

    def download(
        self, validate_size: SizeValidator | None = None, cached_version: str | None = None
    ) -> Download:
        """Get the file, unless it still has `cached_version`.

        The request is conditional only for an ETag. `If-Modified-Since` would not detect that a file
        was replaced by an older one.

        Args:
            validate_size: See `read_with_version`.
            cached_version: The version of the content that the caller already has.

        Raises:
            NotFoundError: The status is 404 or 410.
            StorageError: There was no complete and successful response.
        """
        headers = {}
        if match := ETAG_VERSION_PATTERN.fullmatch(cached_version or ""):
            headers["If-None-Match"] = f'{match["weak_prefix"] or ""}"{match["tag"]}"'
        response = self._send_request("GET", headers, validate_size)
        if response.status_code == 304 and headers:
            return Download(data=None, version=cached_version)
        if response.status_code != 200:
            raise StorageError(
                f"Cannot read {self}: the server responded with HTTP status {response.status_code}."
            )
        has_length = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
        return Download(data=response.body, version=_get_version(response), may_be_truncated=not has_length)

    def read_with_version(self, validate_size: SizeValidator | None = None) -> tuple[bytes, str | None]:
        download = self.download(validate_size)
        return download.data or b"", download.version

    def get_version(self) -> str | None:
        try:
            response = self._send_request("HEAD", {})
        except StorageError as error:
            # Servers that do not implement HEAD respond with 400, 403, 404, 405 or 501.
            if getattr(error.__cause__, "status_code", None) not in (400, 403, 404, 405, 501):
                raise
            response = self._send_request("GET", {"Range": "bytes=0-0"})
        return _get_version(response)

    def walk(self, *, recursive: bool = True) -> Iterator[FileEntry]:
        """List the links of an HTML index page."""
        return FsspecPath(self.get_canonical_url()).walk(recursive=recursive)

    def get_canonical_url(self) -> str:
        return self.url if "?" in self.url else self.url.rstrip("/")

    def write(self, data: bytes) -> None:
        raise self._create_read_only_error()

    def write_if_match(self, data: bytes, expected_version: str | None) -> str | None:
        raise self._create_read_only_error()

    def upload(self, local_file: Path) -> None:
        raise self._create_read_only_error()

    def delete(self) -> None:
        raise self._create_read_only_error()

    def _send_request(
        self, method: str, headers: dict[str, str], validate_size: SizeValidator | None = None
    ) -> "HttpResponse":
        from pipelines.storage.http_client import HttpError, send_request  # aiohttp is slow to import

        retry_deadline = time.monotonic() + RETRY_PERIOD_SECONDS

        def send_attempt() -> "HttpResponse":
            try:
                return send_request(method, self.url, headers, validate_size)
            except HttpError as error:
                error.is_retryable &= time.monotonic() < retry_deadline
                raise

        return self.call_with_retries("read", send_attempt)

    def _is_retryable(self, error: BaseException) -> bool:
        return getattr(error, "is_retryable", False)

    def _translate_error(self, operation: Operation, error: Exception) -> StorageError:
        if getattr(error, "status_code", None) in NOT_FOUND_STATUS_CODES:
            return NotFoundError(f"{self} does not exist. Check the URL.")
        return super()._translate_error(operation, error)

    def _create_read_only_error(self) -> StorageError:
        return StorageError(f"Cannot write {self}: HTTP URLs are read-only. Use a path or a storage URL.")


def _get_version(response: "HttpResponse") -> str | None:
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length")
    metadata = {"ETag": headers.get("ETag"), "Last-Modified": headers.get("Last-Modified"), "size": size}
    return extract_version(metadata)
