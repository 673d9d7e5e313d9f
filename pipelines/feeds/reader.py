"""Reads a product feed into one row for each pair of a product and one of its images."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egmodel.errors import EgparseError
from pipelines.feeds.columns import (
    get_column,
    get_first_indices,
    lookup_first_values,
    select_or_null,
    split_image_cells,
)
from pipelines.feeds.layouts import LAYOUTS, PLAIN_LAYOUT, FeedColumns, Layout
from pipelines.manifests import resolve_uris
from pipelines.products.vocabulary import Vocabulary, load_vocabulary
from pipelines.storage import StoragePath
from pipelines.tabular.files import normalize_column_name, read_columns

COLUMN_OPTIONS = ("id_column", "image_column", "title_column", "category_column", "color_column")
# A long numeric id that a spreadsheet rounded to scientific notation, such as 4.00638E+12.
ROUNDED_ID_PATTERN = r"^\d([.,]\d+)?E\+\d\d$"


@dataclass(frozen=True, kw_only=True)
class FeedOptions:
    """The options that affect how a feed is read. `ParseConfig` describes them."""

    base_url: str | None = None
    vocabulary: str | None = None
    id_column: str | None = None
    image_column: str | None = None
    title_column: str | None = None
    category_column: str | None = None
    color_column: str | None = None


@dataclass(frozen=True)
class Feed:
    """The content of a feed.

    Attributes:
        rows: `product_id`, `image_id`, `position`, `title`, `category` and `feed_color`.
        images: The `image_id` and `uri` of each distinct image. `image_id` is the path as in the feed.
    """

    rows: pa.Table
    images: pa.Table


def read_feed(file: StoragePath, options: FeedOptions) -> Feed | None:
    """Read `file` as a product feed.

    Args:
        file: A file for which `is_table_file` is true.
        options: The base URL, the vocabulary and the column names.

    Returns:
        The feed, or None if `file` is a manifest: it has a `uri` column, and no column option is set.

    Raises:
        EgparseError: The file is malformed, has no known layout or lacks a column or a product id.
    """
    option_columns = {
        option: [normalize_column_name(name) for name in getattr(options, option).split(",")]
        for option in COLUMN_OPTIONS
        if getattr(options, option)
    }
    layout_and_table = _read_table(file, option_columns)
    if layout_and_table is None:
        return None
    layout, table = layout_and_table
    columns = _apply_column_options(layout.convert(table), table, option_columns)
    del layout_and_table, table

    row_ids = _validate_ids(columns, file).combine_chunks().dictionary_encode()
    product_ids = row_ids.dictionary
    row_products = row_ids.indices.to_numpy()
    parents = np.full(len(product_ids), -1)
    if columns.parent_ids is not None:
        parent_ids = lookup_first_values(product_ids, columns.ids, columns.parent_ids)
        parents = pc.index_in(parent_ids, product_ids).fill_null(-1).to_numpy()

    row_indices, paths = _list_row_images(columns)
    if (
        layout.needs_base_url
        and options.base_url is None
        and any("://" not in path for path in paths[:100].to_pylist())
    ):
        raise EgparseError(
            f"The image paths of {file} are relative to Magento's media directory. Pass --base-url, "
            "such as https://shop.example/media/catalog/product or pub/media/catalog/product."
        )
    images, image_indices = _resolve_images(paths, file, options.base_url)
    products, image_indices, positions = _pair_images(row_products[row_indices], image_indices, parents)

    def get_product_values(values: pa.ChunkedArray, *, inherit: bool = True) -> pa.ChunkedArray:
        """Return for each pair the first value among the rows of its product, or else of the parent."""
        valid_rows = np.flatnonzero(pc.is_valid(values))
        valid_rows = valid_rows[get_first_indices(row_products[valid_rows])]
        source_rows = np.full(len(product_ids) + 1, -1)
        source_rows[row_products[valid_rows]] = valid_rows
        own_rows = source_rows[:-1]
        product_rows = np.where(own_rows < 0, source_rows[parents], own_rows) if inherit else own_rows
        return values.take(_mask_negative(product_rows[products]))

    categories = [get_product_values(column) for column in columns.categories]
    rows = pa.table(
        {
            "product_id": product_ids.take(products),
            "image_id": images["image_id"].take(_mask_negative(image_indices)),
            "position": pa.array(positions.astype(np.int32), mask=image_indices < 0),
            "title": get_product_values(columns.titles),
            "category": _select_categories(categories, load_vocabulary(options.vocabulary)),
        }
    )
    colors = get_product_values(columns.colors, inherit=False)
    if columns.variant_colors is not None:
        keys = pc.binary_join_element_wise(rows["product_id"], rows["image_id"], "\n")
        variant_keys = pc.binary_join_element_wise(columns.ids, columns.images[-1], "\n")
        colors = pc.coalesce(lookup_first_values(keys, variant_keys, columns.variant_colors), colors)
    return Feed(rows.append_column("feed_color", colors), images)


def _read_table(file: StoragePath, option_columns: dict[str, list[str]]) -> tuple[Layout, pa.Table] | None:
    """Detect the layout and read its columns, or return None for a manifest."""
    option_names = [name for names in option_columns.values() for name in names]
    # An option replaces the plain layout's requirement for the id or for the images.
    plain_requirements = zip(COLUMN_OPTIONS, PLAIN_LAYOUT.required_patterns, strict=False)
    patterns = [option_columns.get(option, [pattern])[0] for option, pattern in plain_requirements]
    custom_layout = replace(PLAIN_LAYOUT, required_patterns=tuple(patterns))
    layout: Layout | None = None

    def select_columns(header: list[str]) -> list[str] | None:
        nonlocal layout
        if "uri" in header and not option_columns:
            raise _ManifestFound
        layout = next(
            (candidate for candidate in (*LAYOUTS, custom_layout) if candidate.matches_header(header)), None
        )
        if layout is None:
            return None
        for name in option_names:
            if name not in header:
                raise EgparseError(f"{file} has no column {name!r}. Its columns are {', '.join(header)}.")
        return [*layout.select_columns(header), *option_names]

    try:
        table = read_columns(file, select_columns)
    except _ManifestFound:
        return None
    if table is None or layout is None:
        id_name = option_columns.get("id_column", ["id"])[0]
        image_name = option_columns.get("image_column", ["image"])[0]
        raise EgparseError(
            f"{file} is not a Shopify, WooCommerce, Magento or Google Merchant feed, and has neither the "
            f"columns {id_name} and {image_name} nor a column named uri. Name its columns with --id-column "
            "and --image-column."
        )
    table = _merge_repeated_columns(table, file)
    return layout, pa.table(list(map(_restore_integers, table.columns)), names=table.column_names)


class _ManifestFound(Exception):
    """Ends the reading of a file whose header has a `uri` column."""


def _merge_repeated_columns(table: pa.Table, file: StoragePath) -> pa.Table:
    """Join the image columns that share a name, as Google's `additional_image_link` can."""
    columns: dict[str, pa.ChunkedArray] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name not in columns:
            columns[name] = column
        elif "image" in name:
            columns[name] = pc.binary_join_element_wise(columns[name], column, "\n", null_handling="replace")
        else:
            raise EgparseError(f"{file} has several columns named {name}. Rename or remove all but one.")
    return pa.table(columns)


def _restore_integers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a column whose values are all like "1528.0" to "1528". pandas writes such ids as floats."""
    for values in (column[:100], column):  # The sample rejects most columns at no cost.
        if not pc.all(pc.match_substring_regex(values, r"^\d+[.,]0+$"), min_count=0).as_py():
            return column
    return pc.replace_substring_regex(column, r"[.,]0+$", "")


def _apply_column_options(
    columns: FeedColumns, table: pa.Table, option_columns: dict[str, list[str]]
) -> FeedColumns:
    if names := option_columns.get("id_column"):
        # With other ids, each product keeps its own rows, and its former id names its parent.
        ids = get_column(table, *names)
        former_ids = columns.ids if columns.parent_ids is None else columns.parent_ids
        columns = replace(columns, ids=ids, parent_ids=lookup_first_values(former_ids, columns.ids, ids))
    if names := option_columns.get("image_column"):
        columns = replace(columns, images=[table[name] for name in names], variant_colors=None)
    if names := option_columns.get("title_column"):
        columns = replace(columns, titles=get_column(table, *names))
    if names := option_columns.get("category_column"):
        columns = replace(columns, categories=[table[name] for name in names])
    if names := option_columns.get("color_column"):
        columns = replace(columns, colors=get_column(table, *names), variant_colors=None)
    return columns


def _validate_ids(columns: FeedColumns, file: StoragePath) -> pa.ChunkedArray:
    """Return the id of each row. A row with neither id nor title continues the product above it."""
    ids = pc.fill_null_forward(columns.ids)
    is_missing = pc.or_(pc.is_null(ids), pc.and_(pc.is_null(columns.ids), pc.is_valid(columns.titles)))
    if (index := pc.index(is_missing, True).as_py()) >= 0:
        raise EgparseError(
            f"{file}: data row {index + 1} (title {columns.titles[index].as_py()!r}) has no product id. "
            "Add the id, or name another column with --id-column."
        )
    if (index := pc.index(pc.match_substring_regex(ids, ROUNDED_ID_PATTERN), True).as_py()) >= 0:
        raise EgparseError(
            f"{file}: a spreadsheet rounded the product id {ids[index].as_py()!r} in data row {index + 1}. "
            "Export the feed again, or format the column as text."
        )
    return ids


def _list_row_images(columns: FeedColumns) -> tuple[np.ndarray, pa.DictionaryArray]:
    """Return the row index and the path of each image, column by column."""
    all_row_indices, all_paths = [], []
    for cells in columns.images:
        row_indices, paths = split_image_cells(cells)
        if columns.image_order is not None:
            order = np.argsort(columns.image_order[row_indices], kind="stable")
            row_indices, paths = row_indices[order], paths.take(order)
        all_row_indices.append(row_indices)
        # The dictionaries must have no duplicates to be merged.
        distinct_paths = paths.dictionary.dictionary_encode()
        all_paths.append(distinct_paths.take(paths.indices))
    return np.concatenate(all_row_indices), pa.chunked_array(all_paths).unify_dictionaries().combine_chunks()


def _resolve_images(
    paths: pa.DictionaryArray, file: StoragePath, base_url: str | None
) -> tuple[pa.Table, np.ndarray]:
    """Return the distinct images, and the image index of each path. Two paths can name one image."""
    used_indices = pc.unique(paths.indices).to_numpy()
    distinct_paths = paths.dictionary.take(used_indices)
    encoded_uris = resolve_uris(file, distinct_paths, base_url).dictionary_encode()
    image_indices = np.zeros(len(paths.dictionary), np.int64)
    image_indices[used_indices] = encoded_uris.indices.to_numpy()
    image_ids = distinct_paths.take(get_first_indices(encoded_uris.indices.to_numpy()))
    images = pa.table({"image_id": image_ids, "uri": encoded_uris.dictionary})
    return images, image_indices[paths.indices.to_numpy()]


def _pair_images(
    products: np.ndarray, images: np.ndarray, parents: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group (product, image) index pairs by product, without repeats.

    A product without an image gets the main image of its parent, or else one pair with the image -1.

    Returns:
        The product index, the image index and the position of each pair.
    """
    distinct = get_first_indices(products.astype(np.int64) << 32 | images)
    products, images = products[distinct], images[distinct]
    main_images = np.full(len(parents) + 1, -1)
    first_pairs = get_first_indices(products)
    main_images[products[first_pairs]] = images[first_pairs]
    products_without_image = np.flatnonzero(main_images[:-1] < 0)
    products = np.concatenate([products, products_without_image])
    images = np.concatenate([images, main_images[parents[products_without_image]]])
    order = np.argsort(products, kind="stable")
    products = products[order]
    return products, images[order], np.arange(len(products)) - np.searchsorted(products, products)


def _select_categories(alternatives: list[pa.ChunkedArray], vocabulary: Vocabulary) -> pa.ChunkedArray:
    """Return each row's first category that `vocabulary` knows, or else its first category."""
    if len(alternatives) == 1:
        return alternatives[0]
    known_categories = []
    for categories in alternatives:
        names = pc.unique(categories).to_pylist()
        known_names = [name for name in names if vocabulary.get_category_labels(name) is not None]
        known_categories.append(
            select_or_null(pc.is_in(categories, pa.array(known_names, pa.string())), categories)
        )
    return pc.coalesce(*known_categories, *alternatives)


def _mask_negative(indices: np.ndarray) -> pa.Array:
    return pa.array(indices, mask=indices < 0)
