import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egmodel.errors import EgparseError
from pipelines.manifests import resolve_uri, resolve_uris
from pipelines.parsing.listing import list_source_images
from pipelines.storage import resolve_path


def list_manifest_images(directory, data):
    """Write `data` as a CSV manifest, and return the (image_id, uri) pairs that a run would get."""
    manifest_file = resolve_path(directory / "manifest.csv")
    manifest_file.write(data)
    images = list_source_images(manifest_file, resolve_path(directory / "out")).images
    return [(row["image_id"], row["uri"]) for row in images.to_pylist()]


@pytest.mark.parametrize(
    "text",
    [
        "image_id,uri\n007,é.jpg\nNA,b c.jpg\n",
        "\ufeffImage ID;URI;note\r\n007;é.jpg;x\r\n;;\r\nNA;b c.jpg\r\n\r\n",
        'Spring export\n\nuri\timage_id\n"./é.jpg"\t"007"\n b c.jpg \t NA',
    ],
)
def test_csv_dialects_give_same_images(tmp_path, text):
    expected = [("007", f"{tmp_path}/é.jpg"), ("NA", f"{tmp_path}/b c.jpg")]
    assert list_manifest_images(tmp_path, text.encode()) == expected


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"image_id,uri\n7,a.jpg\n7,b.jpg", "repeats the image_id '7'"),
        (b"url\na.jpg", "column named uri"),
        (b"image_id,uri\n7,", "has no uri"),
        (b"uri\na,b.jpg", "more cells"),
        (b'uri\n"a.jpg\nb.jpg', "unexpected end"),
        ("uri\né.jpg".encode("cp1252"), "UTF-8"),
    ],
)
def test_invalid_manifest_raises_error_with_cause(tmp_path, data, expected_message):
    with pytest.raises(EgparseError, match=expected_message):
        list_manifest_images(tmp_path, data)


PATH_PARTS = ["a", "b c", "é", ".jpg", "/", "/", "..", "./", "\\", "~", "?v=1"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    start=st.sampled_from(["a", "/a", "./a", "//a", "https://shop.test/a", "s3://shop/a"]),
    parts=st.lists(st.sampled_from(PATH_PARTS), max_size=4),
    source=st.sampled_from(["/data/feed.csv", "s3://shop/feed.csv", "https://shop.test/x/feed.csv"]),
    base_url=st.sampled_from([None, "media", "https://cdn.shop.test/media/", "s3://shop/media"]),
)
def test_resolve_uris_equals_resolve_uri(start, parts, source, base_url):
    uris = ["first.jpg", start + "".join(parts)]
    expected = [resolve_uri(resolve_path(source), uri, base_url).url for uri in uris]
    assert resolve_uris(resolve_path(source), pa.array(uris), base_url).to_pylist() == expected


def test_versions_are_requested_only_if_needed(tmp_path):
    for name, content in {"a.jpg": "a", "b.jpg": "b", "manifest.csv": "uri\na.jpg\nb.jpg"}.items():
        (tmp_path / name).write_text(content)
    source, output = resolve_path(tmp_path / "manifest.csv"), resolve_path(tmp_path / "out")
    assert list_source_images(source, output).images["source_version"].null_count == 0
    assert list_source_images(source, output, request_versions=False).images["source_version"].null_count == 2
