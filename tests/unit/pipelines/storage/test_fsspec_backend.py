import zipfile

from pipelines.storage import resolve_path


def test_chained_url_lists_and_reads_zip_members(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("images/b.jpg", b"content")
    directory = resolve_path(f"zip://::{tmp_path}/a.zip")
    assert directory.list_files() == ["images/b.jpg"]
    assert (directory / "images/b.jpg").read() == b"content"
