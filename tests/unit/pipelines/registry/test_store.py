import pytest

from egmodel.checkpoint import load_checkpoint
from egmodel.errors import EgparseError
from pipelines.registry.store import ModelRegistry


@pytest.mark.parametrize(
    ("pointer", "expected_message"),
    [('{"format_version": 9}', "registry format 9"), ("{", "corrupt"), ('{"format_version": 1}', "corrupt")],
)
def test_newer_or_corrupt_pointer_is_rejected_and_not_modified(tmp_path, pointer, expected_message):
    (tmp_path / "current.json").write_text(pointer)
    with pytest.raises(EgparseError, match=expected_message):
        load_checkpoint(tmp_path)
    with pytest.raises(EgparseError, match=expected_message):
        ModelRegistry(str(tmp_path)).promote("bundled")
    assert (tmp_path / "current.json").read_text() == pointer
