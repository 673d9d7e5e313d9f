"""Runs a Prefect server on loopback, as a subprocess."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from egmodel.errors import EgparseError

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 180
HEALTH_CHECK_INTERVAL_SECONDS = 0.2
HEALTH_CHECK_TIMEOUT_SECONDS = 5


def find_free_port(port: int = 0) -> int:
    """Return `port` if it can be bound on loopback, or any free port if `port` is 0.

    Raises:
        EgparseError: `port` is in use, privileged or out of range.
    """
    try:
        with socket.create_server((HOST, port)) as listener:
            return listener.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise EgparseError(
            f"Port {port} is in use or not allowed ({error.args[-1]}). Choose another with --port, or set "
            "PREFECT_API_URL to use a running Prefect server."
        ) from None


@contextmanager
def run_local_server(port: int, *server_options: str) -> Iterator[str]:
    """Run a Prefect server for the duration of the context, and set `PREFECT_API_URL` to it.

    Prefect reads `PREFECT_API_URL` at import, so enter the context before importing it.

    Args:
        port: The port to listen on, or 0 for any free port.
        *server_options: Additional options of `prefect server start`.

    Yields:
        The server's origin, such as `http://127.0.0.1:4200`.

    Raises:
        EgparseError: `port` is unavailable, or the server failed to start.
    """
    port = find_free_port(port)
    origin = f"http://{HOST}:{port}"
    os.environ["PREFECT_API_URL"] = f"{origin}/api"
    # The server has no authentication, so it must reject cross-origin requests from a browser.
    security_settings = {
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"{origin},http://localhost:{port}",
        "PREFECT_SERVER_CSRF_PROTECTION_ENABLED": "true",
    }
    # -P keeps the working directory off `sys.path`.
    command = [sys.executable, "-P", "-m", "prefect", "server", "start", "--host", HOST, "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log_file,
        subprocess.Popen(
            [*command, *server_options],
            env=os.environ | security_settings,
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
        ) as process,
    ):
        try:
            _wait_until_healthy(process, origin, log_file)
            logger.info("Started a Prefect server at %s (pid %d)", origin, process.pid)
            yield origin
        finally:
            process.terminate()


def _wait_until_healthy(process: subprocess.Popen[bytes], origin: str, log_file: IO[bytes]) -> None:
    """Poll the health endpoint, and raise `EgparseError` if the server exits or the start times out."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not _is_healthy(origin):
        if process.poll() is not None or time.monotonic() > deadline:
            log_file.seek(0)
            log_text = log_file.read().decode(errors="replace")
            last_line = log_text.strip().rpartition("\n")[2]
            raise EgparseError(f"The Prefect server at {origin} did not start. Last log line: {last_line}")
        time.sleep(HEALTH_CHECK_INTERVAL_SECONDS)


def _is_healthy(origin: str) -> bool:
    opener_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener_without_proxy.open(f"{origin}/api/health", timeout=HEALTH_CHECK_TIMEOUT_SECONDS):
            return True
    except OSError:
        return False
