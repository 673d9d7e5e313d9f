from pipelines.storage import resolve_path


def test_list_files_follows_symbolic_links_without_cycles(tmp_path):
    directory = resolve_path(tmp_path)
    (directory / "real/a.jpg").write(b"")
    (tmp_path / "real/parent").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(tmp_path / "real")
    assert directory.list_files() == ["linked/a.jpg", "real/a.jpg"]
