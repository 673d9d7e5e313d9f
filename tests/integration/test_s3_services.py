"""The differences between S3-compatible services, simulated by hooks of the S3 server."""

import pytest

from egmodel.errors import EgparseError
from pipelines.storage import StorageError, WriteConflictError, resolve_path
from pipelines.storage.lease import Lease, LeaseLostError, LeaseOwner, LeaseState
from pipelines.storage.s3 import S3Path
from tests.fixtures.datasets import write_images
from tests.fixtures.tables import read_table

CONDITION_HEADERS = ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH")
PRECONDITION_FAILED = (412, "PreconditionFailed")


@pytest.fixture
def directory(s3):
    """An empty directory. The server denies requests after the 300th, which ends an unbounded loop."""
    directory = resolve_path(f"{s3.create_bucket()}/out")
    s3.requests.clear()
    s3.request_hook = lambda method, path: (403, "TooManyTestRequests") if len(s3.requests) > 300 else None
    return directory


def reject_quoted_if_match(environ):
    """Ceph and DigitalOcean Spaces."""
    if etag := environ.get("HTTP_IF_MATCH"):
        if etag.startswith('"'):
            return PRECONDITION_FAILED
        environ["HTTP_IF_MATCH"] = f'"{etag}"'


def reject_conditions(environ):
    """Backblaze B2."""
    if any(header in environ for header in CONDITION_HEADERS):
        return 501, "NotImplemented"


def reject_if_match(environ):
    if "HTTP_IF_MATCH" in environ:
        return PRECONDITION_FAILED


def ignore_header(header):
    return lambda environ: environ.pop(header, None) and None


def reject_quoted_and_ignore_unquoted_if_match(environ):
    if environ.pop("HTTP_IF_MATCH", "").startswith('"'):
        return PRECONDITION_FAILED


def reject_checksums(environ):
    """Google's S3 endpoint."""
    if any("X_AMZ" in header and "CHECKSUM" in header for header in environ):
        return 400, "InvalidArgument"


def test_lease_fences_a_stalled_owner_if_the_service_needs_unquoted_etags(s3, directory, monkeypatch):
    s3.environ_hook = reject_quoted_if_match
    with Lease(directory, "stalled", LeaseState) as stalled_lease:
        stalled_lease.renew()
        monkeypatch.setattr(LeaseOwner, "is_alive", lambda owner: False)
        with Lease(directory, "new", LeaseState):
            with pytest.raises(LeaseLostError):
                stalled_lease.renew()
            assert LeaseState.read(directory).owner.run_id == "new"
    assert directory.list_files() == ["_state.json"]


@pytest.mark.parametrize(
    ("environ_hook", "expected_cause"),
    [
        (reject_conditions, "does not implement conditional writes"),
        (reject_if_match, "rejects a conditional write whose condition holds"),
        (ignore_header("HTTP_IF_MATCH"), r"ignores the condition .*\(If-Match\)"),
        (ignore_header("HTTP_IF_NONE_MATCH"), r"ignores the condition .*\(If-None-Match\)"),
        (reject_quoted_and_ignore_unquoted_if_match, r"ignores the condition .*\(If-Match\)"),
    ],
)
def test_service_without_conditional_writes_is_rejected(s3, directory, environ_hook, expected_cause):
    s3.environ_hook = environ_hook
    with pytest.raises(EgparseError, match=expected_cause), Lease(directory, "run", LeaseState):
        pass
    assert len(s3.requests) < 20
    assert directory.list_files() == []


def test_service_without_conditional_writes_can_be_the_source(s3, directory, run_parse, tmp_path):
    s3.environ_hook = reject_conditions
    run_parse(write_images(directory.url, [0]), tmp_path)
    assert read_table(tmp_path, "images").status.tolist() == ["ok"]


@pytest.mark.parametrize("is_acquired", [False, True])
def test_lease_stops_after_repeated_conflicts(directory, monkeypatch, is_acquired):
    write_if_match = S3Path.write_if_match

    def reject_state_write(path, data, expected_version):
        if path.url.endswith("_state.json"):
            raise WriteConflictError("rejected")
        return write_if_match(path, data, expected_version)

    with Lease(directory, "run", LeaseState) as lease:
        if not is_acquired:
            (directory / "_state.json").delete()
        monkeypatch.setattr(S3Path, "write_if_match", reject_state_write)
        with pytest.raises(StorageError, match="rejected 8 consecutive conditional writes"):
            lease.renew() if is_acquired else Lease(directory, "other", LeaseState).__enter__()


def test_requests_have_no_checksum_that_google_rejects(s3, directory, tmp_path):
    s3.environ_hook = reject_checksums
    (tmp_path / "file").write_bytes(b"uploaded")
    (directory / "a").write(b"written")
    (directory / "b").upload(tmp_path / "file")
    assert [(directory / name).read() for name in directory.list_files()] == [b"written", b"uploaded"]


@pytest.mark.parametrize("error_code", ["ThrottlingException", "KMS.ThrottlingException"])
def test_kms_throttling_is_retried(s3, directory, error_code):
    s3.environ_hook = lambda environ: (400, error_code) if len(s3.requests) % 2 else None
    (directory / "a").write(b"content")
    assert (directory / "a").read() == b"content"
    assert len(s3.requests) == 4


def test_listing_that_repeats_its_first_page_is_an_error(s3, directory):
    def return_first_page(environ):
        environ["QUERY_STRING"] = "list-type=2&prefix=out/&max-keys=1"
        environ["RAW_URI"] = environ["REQUEST_URI"] = f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}"

    for name in "ab":
        (directory / name).write(b"")
    s3.environ_hook = return_first_page
    with pytest.raises(StorageError, match="without a new continuation token"):
        directory.list_files()
