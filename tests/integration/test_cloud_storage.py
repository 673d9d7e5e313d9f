"""Google Cloud Storage and Azure Blob Storage, against emulators. docs/storage.md says how to get them."""

import uuid
from importlib.util import find_spec

import pytest

from egmodel.filesystem import get_filesystem
from pipelines.storage import NotFoundError, WriteConflictError, resolve_path
from tests.fixtures.cloud_emulators import run_azure_emulator, run_gcs_emulator
from tests.fixtures.datasets import make_jpeg, write_images
from tests.fixtures.processes import run_command
from tests.fixtures.storage import assert_outdated_versions_are_rejected, assert_special_filenames_round_trip
from tests.fixtures.tables import assert_tables_equal

pytestmark = pytest.mark.xdist_group("cloud_emulators")
EMULATORS = {"gcsfs": run_gcs_emulator, "adlfs": run_azure_emulator}


@pytest.fixture(scope="module", params=EMULATORS)
def scheme(request, tmp_path_factory):
    if not find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    with EMULATORS[request.param](tmp_path_factory.mktemp("emulator")) as scheme:
        yield scheme


@pytest.fixture
def bucket(scheme):
    url = f"{scheme}://b{uuid.uuid4().hex}"
    filesystem, path = get_filesystem(url)
    filesystem.mkdir(path)
    return resolve_path(url)


def test_filenames_with_special_characters_round_trip(bucket):
    directory = bucket / "in"
    assert_special_filenames_round_trip(directory)
    directory.delete_recursive()
    with pytest.raises(NotFoundError):
        list(directory.walk())


def test_write_if_match_rejects_outdated_version(bucket):
    file = bucket / "file"
    last_version = assert_outdated_versions_are_rejected(file)
    file.delete()
    with pytest.raises(WriteConflictError):
        file.write_if_match(b"3", last_version)


def test_write_if_match_detects_a_write_just_before_its_upload(bucket, monkeypatch):
    file = bucket / "file"
    version = file.write_if_match(b"1", None)
    filesystem, _ = get_filesystem(bucket.url)
    pipe_file = filesystem.pipe_file

    def write_after_other_writer(path, data, **options):
        pipe_file(path, b"other writer")
        return pipe_file(path, data, **options)

    monkeypatch.setattr(filesystem, "pipe_file", write_after_other_writer)
    with pytest.raises(WriteConflictError):
        file.write_if_match(b"2", version)
    assert file.read() == b"other writer"


def test_incremental_parse_equals_a_local_one(bucket, run_parse, tmp_path):
    source = write_images(f"{bucket}/in", range(3))
    output = f"{bucket}/out"
    assert run_parse(source, output).attempted_count == 3
    (bucket / "in/000.jpg").write(make_jpeg(7))
    (bucket / "in/001.jpg").delete()
    assert run_parse(source, output).attempted_count == 1
    assert run_parse(source, output).attempted_count == 0
    run_parse(source, tmp_path)
    assert_tables_equal(output, tmp_path)


def test_process_prints_no_traceback_at_exit(bucket):
    script = f"""
import weakref
weakref.finalize(weakref, bool)  # as importing torch does
from pipelines.storage import resolve_path
resolve_path("{bucket}/file").write(b"content")
"""
    assert run_command("python", "-c", script).stderr == ""
    assert (bucket / "file").read() == b"content"


def test_azure_default_credential_excludes_the_metadata_service(monkeypatch):
    pytest.importorskip("adlfs")
    for name in ("TOKEN_CREDENTIALS", "STORAGE_CONNECTION_STRING", "STORAGE_ACCOUNT_KEY"):
        monkeypatch.delenv(f"AZURE_{name}", raising=False)
    # Creating the file system sends no request.
    filesystem, _ = get_filesystem("az://container", account_name="account", account_host="127.0.0.1:1")
    credential_types = {type(credential).__name__ for credential in filesystem.credential.credentials}
    assert "AzureCliCredential" in credential_types
    assert "ManagedIdentityCredential" not in credential_types
