import pytest

from egmodel.errors import EgparseError
from pipelines.exports.export import export_tables
from pipelines.exports.selection import RowSelection
from pipelines.progress import NullProgressReporter


def test_export_rejects_an_unknown_label(empty_output, tmp_path):
    with pytest.raises(EgparseError, match="no class 'drss'"):
        export_tables(
            empty_output,
            str(tmp_path / "export"),
            "cutouts",
            RowSelection(labels=("drss",)),
            NullProgressReporter(),
        )


def test_export_rejects_a_destination_that_is_part_of_the_tables(empty_output):
    for suffix in ("", "/items", "/images/export", "/_models"):
        with pytest.raises(EgparseError, match="belongs to the tables"):
            export_tables(empty_output, empty_output + suffix, "png", RowSelection(), NullProgressReporter())
