"""Validation of a path or URL, and selection of its storage backend."""

import os
import re

from egmodel.errors import EgparseError
from pipelines.storage.base import StoragePath
from pipelines.storage.cloud import AzurePath, GcsPath
from pipelines.storage.fsspec_backend import FsspecPath
from pipelines.storage.http import HttpPath, is_http_url
from pipelines.storage.local import LocalPath
from pipelines.storage.s3 import S3Path

CREDENTIALS_PATTERN = re.compile(
    r"://[^/]*:[^/]*@"  # scheme://user:password@host
    r"|https?://.*[?&](x-amz-signature|x-goog-signature|signature|sig)="  # a presigned URL
    # A `token` parameter, except with `alt=media`, which is a permanent public URL of Firebase Storage.
    r"|https?://(?!.*[?&]alt=media(&|$)).*[?&]token=",
    re.IGNORECASE,
)


def validate_url(url: str) -> None:
    """Reject a URL that contains credentials, because URLs are written to logs and tables.

    Args:
        url: A path or URL.

    Raises:
        EgparseError: `url` contains a password, signature or token. The message omits `url`.
    """
    if CREDENTIALS_PATTERN.search(url):
        raise EgparseError(
            "A URL contains a password or signature, which would be written to logs and tables. "
            "Remove it, and set the credentials in environment variables."
        )


def resolve_path(url: str | os.PathLike[str]) -> StoragePath:
    """Create the `StoragePath` for a path or URL, without accessing storage.

    Args:
        url: A local path, an `s3://` URL, an HTTP URL or any other fsspec URL.

    Returns:
        A path of the matching backend. A local path is made absolute, with `~` expanded.

    Raises:
        EgparseError: `url` is empty or contains credentials.
    """
    url = os.fspath(url)
    if not url:
        raise EgparseError("A path argument is empty. Pass a local path or a URL.")
    validate_url(url)
    if is_http_url(url):
        return HttpPath(url)
    url = url.removeprefix("file://").removeprefix("local://")
    if "://" not in url:
        return LocalPath(os.path.abspath(os.path.expanduser(url)))
    if url.startswith(("s3://", "s3a://")):
        bucket_and_key = url.partition("://")[2].rstrip("/")
        return S3Path(f"s3://{bucket_and_key}")
    if url.startswith(("gs://", "gcs://")):
        return GcsPath(url.rstrip("/"))
    if url.startswith(("az://", "abfs://", "abfss://")):
        return AzurePath(url.rstrip("/"))
    return FsspecPath(url.rstrip("/"))
