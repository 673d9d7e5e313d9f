"""Stops a job whose run no longer holds its lease."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable

from pipelines.storage import StorageError

logger = logging.getLogger(__name__)

CHECK_INTERVAL_SECONDS = 10


def start_watchdog(is_lease_held: Callable[[], bool]) -> None:
    """Start a daemon thread that sends SIGTERM to this driver when the lease is no longer held.

    A coordinator that is killed cannot stop its job on a remote cluster, but its lease expires.

    Args:
        is_lease_held: Reads the lease from storage. A `StorageError` skips one check.
    """

    def monitor_lease() -> None:
        while True:
            time.sleep(CHECK_INTERVAL_SECONDS)
            try:
                if not is_lease_held():
                    os.kill(os.getpid(), signal.SIGTERM)
            except StorageError as error:
                logger.debug("Cannot check the lease: %s", error)

    threading.Thread(target=monitor_lease, daemon=True).start()
