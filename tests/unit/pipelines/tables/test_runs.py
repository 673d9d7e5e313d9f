"""The `runs` table."""

import pandas as pd
import pytest

from egmodel.errors import EgparseError
from pipelines.parsing import pipeline
from pipelines.storage import resolve_path
from pipelines.storage.lease import Lease
from pipelines.tables.runs import record_run
from pipelines.tables.state import TableState
from pipelines.tables.writer import TableWriter
from tests.fixtures.datasets import write_images
from tests.fixtures.tables import read_table


def test_runs_share_files_and_a_killed_run_becomes_interrupted(tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.tables.runs.RUNS_PER_FILE", 3)
    expected_outcomes = [
        "succeeded",
        "interrupted",
        "interrupted",
        "failed",
        "succeeded",
        "failed",
        "succeeded",
    ]
    for index, outcome in enumerate(expected_outcomes):
        with Lease(resolve_path(tmp_path), str(index), TableState) as lease:
            record_run(TableWriter(lease), {"run_id": str(index), "outcome": "running"})
            if outcome != "interrupted":
                record_run(TableWriter(lease), {"run_id": str(index), "outcome": outcome})
    runs = pd.read_parquet(tmp_path / "runs")
    assert runs.run_id.tolist() == list("0123456")
    assert runs.outcome.tolist() == expected_outcomes
    assert len(list(tmp_path.glob("runs/part-*"))) == 3


def test_every_run_but_a_dry_run_has_a_row_with_its_outcome(run_parse, tmp_path, monkeypatch):
    def interrupt_run(*arguments):
        raise KeyboardInterrupt

    source = write_images(tmp_path / "in", range(2))
    output = tmp_path / "out"
    summary = run_parse(source, output)
    run_parse(source, output, dry_run=True)
    (tmp_path / "in/empty.jpg").touch()
    with pytest.raises(EgparseError, match="1 of the 1 images"):
        run_parse(source, output, max_failure_share=0)
    with pytest.raises(EgparseError, match="does not exist"):
        run_parse(tmp_path / "typo", output)
    monkeypatch.setattr(pipeline, "finalize_run", interrupt_run)
    with pytest.raises(KeyboardInterrupt):
        run_parse(source, output)

    runs = read_table(output, "runs")
    assert runs.outcome.tolist() == ["succeeded", "failed", "failed", "interrupted"]
    assert runs.error.isna().tolist() == [True, False, False, True]
    assert "typo does not exist" in runs.error[2]
    assert runs.new_count.tolist() == [2, 1, pd.NA, 0]
    assert runs.parsed_count.tolist() == [2, 0, pd.NA, 0]
    assert runs.failed_count.tolist() == [0, 1, pd.NA, 0]
    assert runs.new_count.dtype == "Int64"
    assert (runs.duration_seconds > 0).all()
    items = read_table(output, "items")
    assert runs.loc[0, ["run_id", "model_id", "item_count"]].tolist() == [
        items.run_id[0],
        summary.model_id,
        len(items),
    ]
