from hypothesis import example, given
from hypothesis import strategies as st

from pipelines.storage.filenames import UniqueFilenameAllocator, is_image_filename


@given(st.lists(st.text("aA./\\\0é~2", max_size=6), min_size=1, max_size=8))
@example(["../../x.jpg", "/etc/x.jpg", "..", "c:\\x", "é" * 300, "", "a\0.jpg"])
@example(["a.jpg", "A.JPG", "a", "a.png"])
def test_allocated_paths_are_unique_and_stay_in_their_directory(image_ids):
    allocator = UniqueFilenameAllocator()
    paths = [allocator.allocate(image_id) for image_id in image_ids]
    assert len({path.casefold() for path in paths}) == len(image_ids)
    assert all(is_image_filename(path) for path in paths)
    for component in "/".join(paths).split("/"):
        assert component
        assert not component.startswith(".")
        assert len(component.encode()) < 240
