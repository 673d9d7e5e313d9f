"""The first stage of a worker: reads the file of an image, and looks up a stored result for its content."""

from dataclasses import dataclass, field
from typing import Any

from egmodel.data.image_io import ModelInput, validate_file_size
from egmodel.errors import ImageError
from pipelines.parsing.job_config import ParseJobConfig
from pipelines.parsing.reuse import compute_content_hash, find_stored_result
from pipelines.storage import NotFoundError, StorageError, StoragePath, resolve_path
from pipelines.storage.http import Download, HttpPath, is_http_url
from pipelines.tables.schema import ImageStatus


@dataclass(frozen=True, kw_only=True)
class ImageRecord:
    """The state of one image between two stages.

    Attributes:
        row: The columns of `CHANGES_SCHEMA` that are known so far.
        data: The bytes of the image file. Set only between fetching and decoding.
        may_be_truncated: Whether the transfer of `data` could have been interrupted without an error.
        model_input: The decoded pixels. Set only between decoding and inference.
    """

    row: dict[str, Any]
    data: bytes = field(default=b"", repr=False)
    may_be_truncated: bool = False
    model_input: ModelInput | None = None

    @property
    def is_finished(self) -> bool:
        """Whether the image has a result or an error. Later stages pass such a record through."""
        return "status" in self.row

    def with_result(self, result_columns: dict[str, Any], *, is_reused: bool) -> "ImageRecord":
        """Return a finished copy of this record, without its image data."""
        return ImageRecord(row=self.row | result_columns | {"status": ImageStatus.OK, "is_reused": is_reused})

    def with_error(self, error_kind: str, message: str) -> "ImageRecord":
        """Return a failed copy of this record, without its image data."""
        error_columns = {"status": ImageStatus.FAILED, "error_kind": error_kind, "error": message}
        return ImageRecord(row=self.row | error_columns)

    def with_decoding_error(self, error: ImageError) -> "ImageRecord":
        """Return a failed copy of this record. `error_kind` is "unreachable" if a server fault is likely.

        A web server that is down for maintenance can respond with status 200 and any body. Such a
        response does not show that the image is invalid, so its stored rows are kept and the next run
        fetches it again.
        """
        if is_http_url(self.row["uri"]) and error.kind in ("empty", "not_an_image"):
            message = f"the server's response is not an image: {error.cause}"
        elif self.may_be_truncated and error.kind == "corrupt":
            message = f"the server's response has no length and may be incomplete: {error.cause}"
        else:
            return self.with_error(error.kind, error.cause)
        return ImageRecord(row=self.row | {"content_hash": None}).with_error("unreachable", message)


def fetch_image(job_config: ParseJobConfig, row: dict[str, Any]) -> ImageRecord:
    """Read the file of one image.

    Args:
        job_config: The job's parameters.
        row: The image's row of `ParseJobConfig.pending_images_file`. If it has `stored_version` and
            `stored_hash`, which `write_reuse_index` adds, an HTTP request is conditional on that version.

    Returns:
        A record with `data`, or a finished one if the fetch failed or the content has a stored result.
    """
    image_file = resolve_path(row["uri"])
    try:
        try:
            download = _download_file(image_file, row.get("stored_version"))
        except ImageError as error:
            # The file exceeds the size limit. Storing its version prevents another fetch until it changes.
            record = ImageRecord(row=row | {"source_version": image_file.get_version()})
            return record.with_error(error.kind, error.cause)
    except StorageError as error:
        error_kind = "missing" if isinstance(error, NotFoundError) else "unreachable"
        return ImageRecord(row=row).with_error(error_kind, str(error))

    # `download.data` is None after an HTTP 304 (Not Modified) response.
    content_hash = row["stored_hash"] if download.data is None else compute_content_hash(download.data)
    row = row | {"source_version": download.version, "content_hash": content_hash}
    if result_columns := find_stored_result(job_config, content_hash):
        return ImageRecord(row=row).with_result(result_columns, is_reused=True)
    if download.data is None:
        # The file is unchanged but has no reusable result, so repeat the request unconditionally.
        return fetch_image(job_config, row | {"stored_version": None, "content_hash": None})
    return ImageRecord(row=row, data=download.data, may_be_truncated=download.may_be_truncated)


def _download_file(image_file: StoragePath, stored_version: str | None) -> Download:
    if isinstance(image_file, HttpPath):
        return image_file.download(validate_file_size, stored_version)
    data, version = image_file.read_with_version(validate_file_size)
    return Download(data=data, version=version)
