"""The storage backend for S3 and compatible object stores."""

import base64
import hashlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import fsspec
from fsspec.asyn import sync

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
from pipelines.storage.concurrency import IO_THREAD_COUNT
from pipelines.storage.fsspec_backend import extract_version
from pipelines.storage.probe import NotSupportedError

# Transient errors with a 4xx status code. A bucket that is encrypted with KMS reports throttling as a 400.
RETRYABLE_ERROR_CODES = (
    "RequestTimeout",
    "ConditionalRequestConflict",
    "Throttling",
    "ThrottlingException",
    "KMS.ThrottlingException",
)

# The buckets that have rejected a quoted ETag in If-Match and accepted it unquoted, as Ceph does.
_buckets_with_unquoted_etags: set[str] = set()


class S3Path(StoragePath):
    """An `s3://bucket/key` URL. The version of an object is its ETag.

    The methods call the S3 API directly through the s3fs client. A read is therefore one request,
    a listing is one request per page, and `write_if_match` is an atomic conditional PUT.
    """

    def read_with_version(self, validate_size: SizeValidator | None = None) -> tuple[bytes, str | None]:
        filesystem = _get_s3_filesystem()

        async def get_object() -> tuple[bytes, str | None]:
            response = await filesystem._call_s3("get_object", **self._get_object_address())
            try:
                if validate_size is not None:
                    validate_size(response["ContentLength"])
                data = await response["Body"].read()
                return data, extract_version(response)
            finally:
                response["Body"].close()

        return self.call_with_retries("read", lambda: sync(filesystem.loop, get_object))

    def get_version(self) -> str | None:
        response = self._send_request("read", "head_object", **self._get_object_address())
        return extract_version(response)

    def write(self, data: bytes) -> None:
        self._put_object(data)

    def write_if_match(self, data: bytes, expected_version: str | None) -> str | None:
        if expected_version is None:
            return self._put_object(data, IfNoneMatch="*")
        bucket = self._get_object_address()["Bucket"]
        if bucket not in _buckets_with_unquoted_etags:
            try:
                return self._put_object(data, IfMatch=f'"{expected_version}"')
            except WriteConflictError:
                if not self.exists() or self.get_version() != expected_version:
                    raise
        # The object has the expected version, so the service has compared the quotes too.
        version = self._put_object(data, IfMatch=expected_version)
        _buckets_with_unquoted_etags.add(bucket)
        return version

    def delete(self) -> None:
        self._send_request("delete", "delete_object", **self._get_object_address())

    def walk(self, *, recursive: bool = True) -> Iterator[FileEntry]:
        address = self._get_object_address()
        prefix = f"{address['Key']}/" if address["Key"] else ""
        query = {"Bucket": address["Bucket"], "Prefix": prefix}
        if not recursive:
            query["Delimiter"] = "/"

        page = self._send_request("list", "list_objects_v2", **query)
        has_objects = page.get("Contents") or page.get("CommonPrefixes") or page["IsTruncated"]
        if prefix and not has_objects:
            raise NotFoundError(f"{self} contains no objects. Check the prefix.")
        while True:
            for metadata in page.get("Contents", ()):
                yield FileEntry(metadata["Key"][len(prefix) :], extract_version(metadata))
            if not page["IsTruncated"]:
                return
            token = page.get("NextContinuationToken")
            if not token or token == query.get("ContinuationToken"):
                raise StorageError(
                    f"Cannot list {self}: the service truncated the listing without a new continuation "
                    "token. It must support ListObjectsV2."
                )
            query["ContinuationToken"] = token
            page = self._send_request("list", "list_objects_v2", **query)

    def _put_object(self, data: bytes, **condition: str) -> str | None:
        """Send one PUT, and return the new version."""
        # Content-MD5 is the checksum that every service verifies. A bucket with Object Lock requires one.
        checksum = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        response = self._send_request(
            "write", "put_object", **self._get_object_address(), **condition, Body=data, ContentMD5=checksum
        )
        return extract_version(response)

    def _get_object_address(self) -> dict[str, str]:
        """Return the `Bucket` and `Key` parameters of a request for this object."""
        bucket, _, key = self.url.removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}

    def _send_request(self, operation: Operation, method: str, **parameters: Any) -> dict[str, Any]:
        """Call the botocore client method `method` with retries, and return its response."""
        filesystem = _get_s3_filesystem()
        return self.call_with_retries(operation, lambda: filesystem.call_s3(method, **parameters))

    def _is_retryable(self, error: BaseException) -> bool:
        # Imported on first use, so that commands on local paths start without them.
        import aiohttp
        from botocore import exceptions

        network_errors = (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            aiohttp.ClientError,
            ConnectionError,
            TimeoutError,
        )
        status_code, error_code = _get_error_response(error)
        return (
            status_code in RETRYABLE_STATUS_CODES
            or error_code in RETRYABLE_ERROR_CODES
            or isinstance(error, network_errors)
        )

    def _translate_error(self, operation: Operation, error: Exception) -> StorageError:
        status_code, error_code = _get_error_response(error)
        if error_code == "NoSuchBucket":
            return StorageError(f"The bucket of {self} does not exist. Check its name and the endpoint.")
        # An If-Match write fails with 412 if the object has changed, and with NoSuchKey if it is deleted.
        if status_code == 412 or (operation == "write" and error_code == "NoSuchKey"):
            return self._create_conflict_error()
        if status_code == 501:
            return NotSupportedError(f"Cannot {operation} {self}: the service answers 501 {error_code}.")
        if status_code in (401, 403):
            return StorageError(
                f"Cannot {operation} {self}: access denied ({error_code}). Check your credentials."
            )
        if type(error).__name__ == "NoCredentialsError":
            return StorageError(
                f"No credentials for {self}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or "
                "AWS_PROFILE; for an instance role, set AWS_EC2_METADATA_DISABLED=false."
            )
        return super()._translate_error(operation, error)


@cache
def _get_s3_filesystem() -> Any:
    """Return this process's s3fs client.

    The retries of botocore and s3fs are disabled, because they would multiply those of
    `StoragePath.call_with_retries`.
    """
    default_config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 2 * IO_THREAD_COUNT}
    user_config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    filesystem, _ = get_filesystem(
        "s3://", config_kwargs=default_config | user_config, skip_instance_cache=True
    )
    filesystem.retries = 1
    return filesystem


def _get_error_response(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status code and S3 error code of an s3fs error; (0, "") without a response."""
    response = getattr(error.__cause__ or error, "response", None) or {}
    status_code = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    error_code = response.get("Error", {}).get("Code", "")
    return status_code, error_code
