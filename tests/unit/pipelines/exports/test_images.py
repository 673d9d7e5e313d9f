from pipelines.exports.export import export_tables
from pipelines.exports.selection import RowSelection
from pipelines.progress import NullProgressReporter
from tests.fixtures.datasets import make_jpeg
from tests.fixtures.tables import read_table


def test_cutouts_stay_inside_the_destination_and_skip_a_changed_image(output, tmp_path):
    (tmp_path / "in/000.jpg").write_bytes(make_jpeg(20))
    destination = tmp_path / "parent/cutouts"
    existing_files = set(tmp_path.rglob("*.png"))

    result = export_tables(
        output, str(destination), "cutouts", RowSelection(labels=("skin",)), NullProgressReporter()
    )

    written_files = set(tmp_path.rglob("*.png")) - existing_files
    expected_count = (read_table(output, "items").label == "skin").sum() - 1
    assert len(written_files) == result.image_count == expected_count > 0
    assert all(file.is_relative_to(destination / "skin") for file in written_files)
    assert "000.jpg has changed" in result.skipped_reasons[0]
    assert (destination / "index.csv").read_text().startswith("image_id,name,skipped_because\n")
