"""The Jobs API client, against mock servers on loopback."""

import http.server
import os
import socket
import threading
from contextlib import contextmanager

import pytest

from egmodel.errors import EgparseError
from pipelines.cluster.job_client import submit_job
from pipelines.storage import resolve_path


@pytest.fixture(autouse=True)
def ray_token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "testing")


@contextmanager
def serve_errors():
    """Yield the URL of a server that answers 500, and the list of the paths that it receives."""
    paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_error(500)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


def submit_to(address, directory):
    with submit_job("module", resolve_path(directory), address=address, run_id="test", on_log_line=print):
        pass


@pytest.mark.parametrize("variable_name", ["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"])
def test_address_argument_overrides_the_environment(variable_name, monkeypatch, tmp_path):
    with serve_errors() as (address, paths), serve_errors() as (other_address, other_paths):
        monkeypatch.setenv(variable_name, other_address)
        with pytest.raises(EgparseError, match="500"):
            submit_to(address, tmp_path)
    assert paths == ["/api/version"]
    assert other_paths == []
    assert os.environ[variable_name] == other_address


def test_request_to_an_unresponsive_cluster_times_out(monkeypatch, tmp_path):
    monkeypatch.setattr("pipelines.cluster.jobs_api.REQUEST_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(EgparseError, match=f"Cannot use the Ray cluster at {address}: .*timed out"):
            submit_to(address, tmp_path)
