"""Vectorized operations on the string columns of a feed."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.storage.filenames import IMAGE_EXTENSIONS

_EXTENSION_PATTERN = "|".join(sorted(extension.lstrip(".") for extension in IMAGE_EXTENSIONS))
# A comma can be part of a URL ("/w_400,h_600/a.jpg"), so it separates only after an image extension or
# before a URL scheme.
_SEPARATOR_AFTER_IMAGE_PATTERN = rf"(?i)(\.(?:{_EXTENSION_PATTERN})(?:\?[^\s,;]*)?)\s*[,;]"
_SEPARATOR_BEFORE_URL_PATTERN = r"[,;\s]+([a-z][a-z0-9]*://)"


def get_column(table: pa.Table, *names: str) -> pa.ChunkedArray:
    """Return each row's first value among the columns `names`. An absent column counts as null."""
    columns = [table[name] for name in names if name in table.column_names]
    if not columns:
        return pa.chunked_array([pa.nulls(len(table), pa.string())])
    return columns[0] if len(columns) == 1 else pc.coalesce(*columns)


def select_or_null(condition: pa.ChunkedArray, values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `values`, with null where `condition` is false or null."""
    return pc.if_else(condition, values, None)


def lookup_first_values(
    keys: pa.ChunkedArray, table_keys: pa.ChunkedArray, values: pa.ChunkedArray
) -> pa.ChunkedArray:
    """Return for each of `keys` the first non-null of `values` whose entry in `table_keys` equals it."""
    has_value = pc.is_valid(values)
    indices = pc.index_in(keys, table_keys.filter(has_value), skip_nulls=True)
    return values.filter(has_value).take(indices)


def get_first_indices(keys: np.ndarray) -> np.ndarray:
    """Return the index of the first occurrence of each distinct key, in ascending order."""
    return np.sort(np.unique(keys, return_index=True)[1])


def split_image_cells(cells: pa.ChunkedArray) -> tuple[np.ndarray, pa.DictionaryArray]:
    """Split cells that list images, separated by commas, semicolons, pipes or line breaks.

    Returns:
        The row index and the path of each image, in order.
    """
    encoded = cells.dictionary_encode().combine_chunks()
    text = pc.replace_substring_regex(encoded.dictionary, _SEPARATOR_AFTER_IMAGE_PATTERN, "\\1\n")
    text = pc.replace_substring_regex(text, _SEPARATOR_BEFORE_URL_PATTERN, "\n\\1")
    path_lists = pc.split_pattern(pc.replace_substring(text, "|", "\n"), "\n")
    paths = pc.utf8_trim_whitespace(path_lists.values)
    index_lists = pa.ListArray.from_arrays(path_lists.offsets, np.arange(len(paths), dtype=np.int32))
    row_lists = index_lists.take(encoded.indices)
    path_indices = row_lists.flatten()
    is_present = pc.not_equal(paths, "").take(path_indices)
    row_indices = pc.list_parent_indices(row_lists).filter(is_present).to_numpy()
    return row_indices, pa.DictionaryArray.from_arrays(path_indices.filter(is_present), paths)
