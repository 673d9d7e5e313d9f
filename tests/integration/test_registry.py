"""Registries on a local disk and on S3, together with the parse pipeline and the CLI."""

import pytest

from egmodel.checkpoint import load_checkpoint
from egmodel.errors import EgparseError
from pipelines.registry.store import ModelRegistry
from pipelines.storage import WriteConflictError
from tests.fixtures.datasets import write_images
from tests.fixtures.processes import run_command
from tests.fixtures.tables import read_table


def test_parse_run_follows_promotion_and_rollback(storage_root, small_models, run_parse, tmp_path):
    registry = ModelRegistry(f"{storage_root}/registry")
    checkpoints = [load_checkpoint(path) for path in small_models]
    assert [registry.register(checkpoint, {}) for checkpoint in checkpoints] == ["v1", "v2"]
    assert load_checkpoint(registry.root.url).id == load_checkpoint().id

    source = write_images(tmp_path / "in", [0])
    for version, checkpoint in (("v2", checkpoints[1]), ("v1", checkpoints[0])):
        registry.promote(version)
        run_parse(source, tmp_path / "out", model=registry.root.url)
        assert read_table(tmp_path / "out", "images").model_id.tolist() == [checkpoint.id]

    with pytest.raises(WriteConflictError):
        registry.promote("v2", expected_version="bundled")
    with pytest.raises(EgparseError, match="no version 'v3'"):
        registry.promote("v3")
    assert "v2 is now current" in run_command("egparse", "models", "promote", registry.root).stdout
    assert f"| v2 | * | {checkpoints[1].id}" in run_command("egparse", "models", "list", registry.root).stdout
