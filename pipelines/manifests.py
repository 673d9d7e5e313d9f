"""Manifests: tables that list images, one per row, in a `uri` column."""

from urllib.parse import urljoin

import pyarrow as pa
import pyarrow.compute as pc

from egmodel.errors import EgparseError
from pipelines.storage import StoragePath, resolve_path
from pipelines.tabular.files import read_columns

# A relative path that needs no normalization: it has no empty, `.` or `..` segment and no backslash.
NORMALIZED_PATH_PATTERN = r"^[\w-][\w. -]*(/[\w-][\w. -]*)*$"
# An HTTP URL that cannot contain credentials. `?v=` is the version that Shopify appends.
PUBLIC_URL_PATTERN = r"^https?://[^@?&]*(\?v=\d+)?$"


def read_manifest(file: StoragePath, optional_columns: list[str]) -> dict[str, list[str]]:
    """Read the `uri` column of a manifest, and each optional column that the manifest has.

    Headers are matched after normalization, so "Image ID" is `image_id`. Blank rows are skipped.

    Args:
        file: A file that `read_columns` can read.
        optional_columns: The names of the columns to read if they are present.

    Returns:
        The values of each column by column name, as strings without surrounding whitespace.

    Raises:
        EgparseError: The file is malformed or is not UTF-8, `uri` is missing, a requested column
            is duplicated, or a row has an empty value or more cells than the header.
    """
    table = read_columns(file, lambda header: ["uri", *optional_columns] if "uri" in header else None)
    if table is None or len(set(table.column_names)) < table.num_columns:
        raise EgparseError(
            f"{file} needs one column named uri, and may have one each of {', '.join(optional_columns)}."
        )
    columns = table.to_pydict()
    for name, values in columns.items():
        if None in values:
            raise EgparseError(
                f"{file}: data row {values.index(None) + 1} has no {name}. Add the value, or remove the row."
            )
    return columns


def resolve_uri(source_file: StoragePath, uri: str, base_url: str | None = None) -> StoragePath:
    """Resolve an image path of a manifest or a feed.

    Args:
        source_file: The manifest or feed that contains `uri`.
        uri: A URL, an absolute path, or a path relative to the directory of `source_file`.
        base_url: The URL or directory that every path starts from instead, even one with a leading slash.

    Returns:
        The path of the image.
    """
    if "://" in uri:
        return resolve_path(uri)
    if base_url is not None:
        if uri.startswith("//") and base_url.startswith(("http://", "https://")):
            return resolve_path(urljoin(base_url, uri))
        relative_path = uri.replace("\\", "/").removeprefix("./").lstrip("/")
        return resolve_path(f"{base_url.rstrip('/')}/{relative_path}")
    if uri.startswith(("/", "~/")):
        # A file on a web server cannot name a local path.
        is_remote = source_file.url.startswith(("http://", "https://"))
        return resolve_path(urljoin(source_file.url, uri) if is_remote else uri)
    directory_url = source_file.url.rpartition("/")[0]
    return resolve_path(f"{directory_url}/{uri.removeprefix('./')}")


def resolve_uris(source_file: StoragePath, uris: pa.Array, base_url: str | None = None) -> pa.Array:
    """Return the URL that `resolve_uri` gives for each of `uris`.

    Public URLs and normalized relative paths are resolved in Arrow, and only the others one by one.
    """
    paths = uris if base_url is None else pc.replace_substring_regex(uris, "^/", "")
    prefix = resolve_uri(source_file, "_", base_url).url.removesuffix("_")
    is_normalized = pc.match_substring_regex(paths, NORMALIZED_PATH_PATTERN)
    is_http = pc.match_substring_regex(uris, PUBLIC_URL_PATTERN)
    resolved = pc.if_else(is_normalized, pc.binary_join_element_wise(prefix, paths, ""), uris)
    is_other = pc.invert(pc.or_(is_normalized, is_http))
    other_urls = (resolve_uri(source_file, uri.as_py(), base_url).url for uri in uris.filter(is_other))
    return pc.replace_with_mask(resolved, is_other, pa.array(other_urls, pa.string()))
