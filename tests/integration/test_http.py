"""The HTTP backend, against a web server on loopback."""

import email.utils
import string
import threading
import time

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from egmodel.errors import EgparseError, ImageError
from pipelines.storage import NotFoundError, StorageError, base, resolve_path
from pipelines.storage.concurrency import IO_THREAD_COUNT, map_in_threads
from tests.fixtures import http_server
from tests.fixtures.http_server import WebServer

CONTENT = bytes(range(256)) * 8
URL_CHARACTERS = string.ascii_letters + string.digits + string.punctuation.replace("#", "").replace("@", "")
URL_TOKENS = ["/", "//", "/../", "/./", "::", "?", "&", "/@", "%2F", "%2f", "%3A", "%41", "%25", "%20", "%zz"]
targets = st.lists(st.sampled_from(URL_TOKENS) | st.text(URL_CHARACTERS, max_size=4), max_size=8).map(
    lambda tokens: "/" + "".join(tokens)
)


@pytest.fixture
def server():
    with WebServer() as server:
        server.files["/a.jpg"] = CONTENT
        yield server


@pytest.fixture(scope="module")
def shared_server():
    with WebServer() as server:
        yield server


def inject_faults(server, *faults):
    """Apply one fault to each of the next requests."""
    remaining_faults = iter(faults)
    server.select_fault = lambda handler: next(remaining_faults, None)


def build_redirect(location):
    return lambda handler: handler.send(302, headers={"Location": location})


@given(target=targets)
@example(target="/uuid-1234/")
@example(target="/img?url=https%3A%2F%2Fshop.test%2Fa.jpg&w=640")
@example(target="/fit-in/800x0/filters%3Aquality%2880%29/a%2Cb.jpg")
@example(target="/rs::1/a.jpg")
@example(target="/o/photos%2Fa.jpg?alt=media&token=abc")
@example(target="/a.jpg?")
def test_urls_and_redirects_are_sent_byte_for_byte(shared_server, target):
    server = shared_server
    server.files = {target: CONTENT}
    server.requests.clear()
    file = resolve_path(server.url + target)
    assert file.read_with_version() == (CONTENT, file.get_version())
    assert [request.target for request in server.requests] == [target, target]

    locations = [server.url + target, server.url.removeprefix("http:") + target]
    if not target.startswith("//"):  # which would name another host
        locations.append(target)
    for location in locations:
        inject_faults(server, build_redirect(location))
        assert resolve_path(f"{server.url}/redirect").read() == CONTENT
        assert server.requests[-1].target == target


def test_only_characters_that_a_request_line_cannot_contain_are_encoded(server):
    server.files["/%C3%A9%20%2f%0D%0Aa.jpg?q=%20"] = CONTENT
    assert resolve_path(f"{server.url}/é %2f\r\na.jpg?q= #fragment").read() == CONTENT


def test_relative_redirect_is_resolved_and_invalid_redirects_are_errors(server):
    file = resolve_path(f"{server.url}/old/b.jpg")
    inject_faults(server, build_redirect("../a.jpg"))
    assert file.read() == CONTENT
    for location, message in [("/loop", "redirected more than"), ("data:,a", "not a valid HTTP URL")]:
        inject_faults(server, *[build_redirect(location)] * 20)
        with pytest.raises(StorageError, match=message):
            file.read()


def test_proxy_variables_are_honored(server, monkeypatch):
    url = f"{server.url}/a%2Fb::c/?"
    server.files["/a%2Fb::c/?"] = b"direct"
    monkeypatch.setattr(base, "MAX_ATTEMPTS", 1)
    with WebServer() as proxy:
        proxy.files[url] = b"proxied"
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//user:hunter2@"))
        assert resolve_path(url).read() == b"proxied"

        with pytest.raises(StorageError, match="proxy responded with HTTP status 404") as error_info:
            resolve_path(url.replace("http:", "https:")).read()
        assert "hunter2" not in str(error_info.value)
        assert proxy.requests[-1].method == "CONNECT"
        assert "Proxy-Authorization" in proxy.requests[-1].headers

        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert resolve_path(url).read() == b"direct"


@pytest.mark.parametrize("is_date", [False, True])
def test_no_request_is_sent_before_retry_after(server, is_date):
    resume_time = int(time.time()) + 2 if is_date else time.time() + 1
    headers = {"Retry-After": email.utils.formatdate(resume_time, usegmt=True) if is_date else "1"}
    inject_faults(server, lambda handler: handler.send(429, headers=headers))
    assert resolve_path(f"{server.url}/a.jpg").read() == CONTENT
    assert time.time() >= resume_time
    assert len(server.requests) == 2


def test_long_retry_after_fails_the_requests_to_that_host_without_sending_them(server):
    inject_faults(server, lambda handler: handler.send(503, headers={"Retry-After": "86400"}))
    for filename in ("a.jpg", "b.jpg"):
        with pytest.raises(StorageError, match="Retry-After"):
            resolve_path(f"{server.url}/{filename}").read()
    assert len(server.requests) == 1


def test_concurrent_requests_to_one_host_are_limited(server, monkeypatch):
    monkeypatch.setenv("EGPARSE_HTTP_MAX_REQUESTS_PER_HOST", "4")
    barrier = threading.Barrier(4, timeout=30)
    active_handlers = set()
    active_counts = []

    def track_concurrency(handler):
        active_handlers.add(handler)
        barrier.wait()
        time.sleep(0.05)  # Lets any request beyond the limit arrive.
        active_counts.append(len(active_handlers))
        active_handlers.remove(handler)

    server.select_fault = track_concurrency
    map_in_threads(lambda _: resolve_path(f"{server.url}/a.jpg").read(), range(IO_THREAD_COUNT))
    assert max(active_counts) == 4


def test_invalid_setting_is_named(server, monkeypatch):
    monkeypatch.setenv("EGPARSE_HTTP_TIMEOUT_SECONDS", "1m")
    with pytest.raises(EgparseError, match=r"EGPARSE_HTTP_TIMEOUT_SECONDS must be .* got '1m'"):
        resolve_path(f"{server.url}/a.jpg").read()


@pytest.mark.parametrize(
    "fault",
    [
        http_server.send_unavailable,
        http_server.send_truncated_body,
        http_server.send_truncated_chunks,
        http_server.reset_connection,
        http_server.send_slow_body,
    ],
)
def test_interrupted_response_is_retried(server, monkeypatch, fault):
    monkeypatch.setenv("EGPARSE_HTTP_TIMEOUT_SECONDS", "1")
    inject_faults(server, fault)
    assert resolve_path(f"{server.url}/a.jpg").read() == CONTENT
    assert [request.method for request in server.requests] == ["GET", "GET"]


def test_requests_are_not_retried_during_an_outage(server, monkeypatch):
    monkeypatch.setattr("pipelines.storage.http_client.OUTAGE_FAILURE_COUNT", 3)
    file = resolve_path(f"{server.url}/a.jpg")
    server.select_fault = lambda handler: http_server.send_unavailable
    monkeypatch.setattr(base, "MAX_ATTEMPTS", 3)
    for index in range(5):
        with pytest.raises(StorageError, match="503"):
            resolve_path(f"{server.url}/{index}.jpg").read()
    assert [request.target for request in server.requests] == [f"/{index}.jpg" for index in "000111234"]
    inject_faults(server, None, http_server.send_unavailable)
    assert [file.read(), file.read()] == [CONTENT, CONTENT]


def test_size_is_validated_without_content_length(server):
    def validate_size(byte_count):
        if byte_count > 100:
            raise ImageError("too_large", "over 100 bytes")

    inject_faults(server, http_server.send_truncated_body_without_length)
    with pytest.raises(ImageError):
        resolve_path(f"{server.url}/a.jpg").read_with_version(validate_size)


@pytest.mark.parametrize(
    ("headers", "stored_version", "expected_condition"),
    [
        ({"ETag": '"abc"'}, "abc", '"abc"'),
        ({"ETag": 'W/"abc"'}, 'W/"abc', 'W/"abc"'),
        ({"Last-Modified": "Fri, 01 Jan 2027 00:00:00 GMT"}, "2048-Fri, 01 Jan 2027 00:00:00 GMT", None),
        ({}, None, None),
    ],
)
def test_versions_equal_those_in_format_1_tables(server, headers, stored_version, expected_condition):
    server.select_fault = lambda _: lambda handler: handler.send(200, CONTENT, headers)
    file = resolve_path(f"{server.url}/a.jpg")
    assert file.get_version() == file.download(cached_version=stored_version).version == stored_version
    assert server.requests[-1].headers.get("If-None-Match") == expected_condition


def test_get_version_works_without_head_support(server):
    file = resolve_path(f"{server.url}/a.jpg")
    _, expected_version = file.read_with_version()
    server.select_fault = lambda handler: handler.command == "HEAD" and (lambda _: handler.send(405))
    assert file.get_version() == expected_version
    with pytest.raises(NotFoundError):
        resolve_path(f"{server.url}/b.jpg").get_version()


def test_index_page_is_listed(server):
    server.files["/photos"] = b'<a href="a%20b.jpg">a b.jpg</a>'
    server.files["/photos/a%20b.jpg"] = CONTENT
    directory = resolve_path(f"{server.url}/photos/")
    assert [(directory / filename).read() for filename in directory.list_files()] == [CONTENT]
