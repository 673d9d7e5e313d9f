"""The storage interface on the local disk, on an S3 server and over HTTP."""

import functools
import http.server
import threading

import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends

from pipelines.storage import NotFoundError, StorageError, base, resolve_path
from tests.fixtures.storage import assert_outdated_versions_are_rejected, assert_special_filenames_round_trip


def test_filenames_with_special_characters_round_trip(storage_root):
    assert_special_filenames_round_trip(resolve_path(storage_root))


def test_write_if_match_rejects_outdated_version(storage_root):
    assert_outdated_versions_are_rejected(resolve_path(storage_root) / "file")


def test_s3_retries_transient_errors(s3):
    directory = resolve_path(s3.create_bucket())
    s3.failure_rate = 0.3
    for index in range(10):
        (directory / f"{index}").write(b"x")
    assert [(directory / filename).read() for filename in directory.list_files()] == [b"x"] * 10


def test_s3_walk_sends_one_request_per_page(s3):
    bucket_url = s3.create_bucket()
    backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    for index in range(1100):
        backend.put_object(bucket_url.removeprefix("s3://"), f"prefix/{index % 7}/{index}.jpg", b"")
    s3.requests.clear()
    assert len(set(resolve_path(f"{bucket_url}/prefix").walk())) == 1100
    assert len(s3.requests) == 2


def test_walk_raises_for_missing_directory(storage_root):
    with pytest.raises(NotFoundError, match="typo"):
        list(resolve_path(f"{storage_root}/typo").walk())


def test_list_files_raises_for_missing_bucket_or_denied_access(s3):
    with pytest.raises(StorageError, match="bucket of s3://no-such/x does not exist"):
        resolve_path("s3://no-such/x").list_files()
    s3.request_hook = lambda method, path: (403, "InvalidAccessKeyId")
    with pytest.raises(StorageError, match="credentials"):
        resolve_path("s3://any/x").list_files()


def test_http_distinguishes_missing_file_from_server_error(tmp_path, monkeypatch):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(503) if "busy" in self.path else super().send_head()

    (tmp_path / "a.jpg").write_bytes(b"content")
    monkeypatch.setattr(base, "MAX_ATTEMPTS", 2)
    create_handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), create_handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        directory = resolve_path(f"http://127.0.0.1:{server.server_port}")
        data, version = (directory / "a.jpg").read_with_version()
        assert data == b"content"
        assert version is not None
        with pytest.raises(NotFoundError):
            (directory / "missing.jpg").read()
        with pytest.raises(StorageError, match="503"):
            (directory / "busy.jpg").read()
        server.shutdown()
