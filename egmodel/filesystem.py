"""Creates fsspec file systems that contact only the host that the user configured."""

import atexit
import os
import weakref
from functools import cache
from typing import Any

from fsspec import AbstractFileSystem, config
from fsspec.core import url_to_fs

DEFAULT_ENVIRONMENT = {
    # Without credentials, cloud clients query the instance metadata service. Make that opt-in.
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "true",
    # gcsfs would query Google's Storage Control API for each bucket, whatever the endpoint is.
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    # Google's S3 endpoint rejects the checksum headers that botocore sends by default.
    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
    "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",
}


def get_filesystem(url: str, **options: Any) -> tuple[AbstractFileSystem, str]:
    """Return the file system for `url`, with its directory listing cache disabled.

    Args:
        url: A local path or an fsspec URL.
        **options: Storage options for the file system's constructor.

    Returns:
        The file system and the path of `url` within it.
    """
    if "://" in url:
        for name, value in DEFAULT_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        if "AZURE_TOKEN_CREDENTIALS" not in os.environ:
            # A managed identity is obtained from the instance metadata service.
            config.conf.setdefault("abfs", {}).setdefault("exclude_managed_identity_credential", True)
    filesystem, path = url_to_fs(url, use_listings_cache=False, **options)
    if "abfs" in filesystem.protocol:
        _run_finalizers_before_fsspec_exit()
    return filesystem, path


@cache
def _run_finalizers_before_fsspec_exit() -> None:
    """Prevent a traceback at exit from the finalizers of adlfs, which need fsspec's I/O thread.

    Exit hooks run in reverse order, so fsspec's runs first if `weakref.finalize` was used before its import.
    """
    atexit.register(weakref.finalize._exitfunc)  # type: ignore[attr-defined]
