"""The column layouts that shop systems export, and their conversion to one set of columns."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.feeds.columns import get_column, lookup_first_values, select_or_null

COLOR_ATTRIBUTE_PATTERN = r"(?i)^(pa_)?colou?rs?$"
# The apparel branches of Google's product taxonomy, which a feed may give by number.
GOOGLE_CATEGORY_NAMES = {
    "100": "Backpacks", "169": "Belts", "173": "Hats", "177": "Scarves & Shawls", "178": "Sunglasses",
    "187": "Shoes", "188": "Jewelry", "201": "Watches", "203": "Outerwear", "204": "Pants", "207": "Shorts",
    "209": "Socks", "212": "Shirts & Tops", "1581": "Skirts", "2271": "Dresses", "3032": "Handbags",
    "5598": "Coats & Jackets",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class FeedColumns:
    """The content of a feed, with one entry for each row. A product can have several rows.

    Attributes:
        ids: The product id.
        images: Columns whose cells list images. The main image is the product's first in the first column.
        titles: The title.
        categories: Alternative category columns, in order of preference.
        colors: The color of the product.
        variant_colors: The color of the variant that the last column of `images` shows.
        parent_ids: The product that supplies the title, category and images that this one lacks.
        image_order: Sorts the rows of a product.
    """

    ids: pa.ChunkedArray
    images: list[pa.ChunkedArray]
    titles: pa.ChunkedArray
    categories: list[pa.ChunkedArray]
    colors: pa.ChunkedArray
    variant_colors: pa.ChunkedArray | None = None
    parent_ids: pa.ChunkedArray | None = None
    image_order: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """One export format. The patterns match whole normalized column names.

    Attributes:
        required_patterns: A header has this layout if each of these matches one of its columns.
        optional_pattern: The other columns that `convert` reads.
        convert: Converts the columns that were read.
        needs_base_url: Whether image paths are relative to a media directory that the feed does not name.
    """

    required_patterns: tuple[str, ...]
    optional_pattern: str
    convert: Callable[[pa.Table], FeedColumns]
    needs_base_url: bool = False

    def matches_header(self, header: list[str]) -> bool:
        """Return whether `header` has the required columns."""
        return all(_match_names(pattern, header) for pattern in self.required_patterns)

    def select_columns(self, header: list[str]) -> list[str]:
        """Return the names in `header` that `convert` reads."""
        return _match_names("|".join([*self.required_patterns, self.optional_pattern]), header)


def _match_names(pattern: str, names: list[str]) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, name)]


def _get_color_attribute(table: pa.Table, value_suffix: str) -> pa.ChunkedArray:
    """Return the value of the numbered option or attribute that is named "Color"."""
    colors = get_column(table)
    for name_column in _match_names(r"(option|attribute_)\d+_name", table.column_names):
        names = table[name_column]
        if name_column.startswith("option"):  # Shopify names the options only on a product's first row.
            handles = pc.fill_null_forward(get_column(table, "handle", "url_handle"))
            names = lookup_first_values(handles, handles, names)
        values = get_column(table, name_column.removesuffix("name") + value_suffix)
        colors = pc.coalesce(
            colors, select_or_null(pc.match_substring_regex(names, COLOR_ATTRIBUTE_PATTERN), values)
        )
    return colors


def _convert_shopify(table: pa.Table) -> FeedColumns:
    handles = get_column(table, "handle", "url_handle")
    variant_colors = _get_color_attribute(table, "value")
    first_colors = lookup_first_values(handles, handles, variant_colors)
    other_colors = lookup_first_values(
        handles, handles, select_or_null(pc.not_equal(variant_colors, first_colors), handles)
    )
    positions = pc.struct_field(
        pc.extract_regex(get_column(table, "image_position"), r"^(?P<n>\d{1,9})"), "n"
    )
    return FeedColumns(
        ids=handles,
        images=[
            get_column(table, "image_src", "product_image_url"),
            get_column(table, "variant_image", "variant_image_url"),
        ],
        titles=get_column(table, "title"),
        categories=[
            get_column(table, "type", "custom_product_type"),
            get_column(table, "product_category", "standardized_product_type"),
        ],
        # A product in several colors has a color only for the images that belong to a variant.
        colors=select_or_null(pc.is_null(other_colors), first_colors),
        variant_colors=variant_colors,
        image_order=positions.cast(pa.int64()).fill_null(2**31).to_numpy(),
    )


def _convert_woocommerce(table: pa.Table) -> FeedColumns:
    ids = get_column(table, "sku", "id")
    parents = get_column(table, "parent")
    # A parent is given by its SKU or as "id:44".
    numbered_parents = lookup_first_values(
        pc.replace_substring_regex(parents, "^id:", ""), get_column(table, "id"), ids
    )
    return FeedColumns(
        ids=ids,
        images=[table["images"]],
        titles=get_column(table, "name"),
        categories=[get_column(table, "categories")],
        colors=_get_color_attribute(table, "value_s"),
        parent_ids=pc.if_else(pc.starts_with(parents, "id:"), numbered_parents, parents),
    )


def _convert_magento(table: pa.Table) -> FeedColumns:
    skus = table["sku"]
    # A store-view row overrides values for one language. It counts only for a SKU without a default row.
    store_views = get_column(table, "store_view_code")
    is_default = pc.is_in(store_views, pa.array([None, "admin"], pa.string()))
    is_used = pc.or_(is_default, pc.invert(pc.is_in(skus, skus.filter(is_default))))

    def get_used(*names: str) -> pa.ChunkedArray:
        values = get_column(table, *names)
        return select_or_null(pc.and_(is_used, pc.not_equal(values, "no_selection")), values)

    colors = pc.extract_regex(get_used("additional_attributes"), r'(?i)(?:^|,)colou?r="?(?P<color>[^,"]+)')
    # configurable_variations is "sku=A-S,size=S|sku=A-M,size=M".
    variations = pc.split_pattern(get_used("configurable_variations"), "|").combine_chunks()
    child_skus = pc.struct_field(pc.extract_regex(variations.flatten(), r"(?:^|,)sku=(?P<sku>[^,]+)"), "sku")
    image_names = ("base_image", "additional_images", "small_image", "thumbnail_image")
    return FeedColumns(
        ids=skus,
        images=[get_used(name) for name in image_names],
        titles=get_used("name"),
        categories=[get_used("categories")],
        colors=pc.coalesce(get_used("color"), pc.struct_field(colors, "color")),
        parent_ids=lookup_first_values(skus, child_skus, skus.take(pc.list_parent_indices(variations))),
    )


def _convert_google(table: pa.Table) -> FeedColumns:
    categories = get_column(table, "google_product_category")
    category_ids, names = (pa.array(values) for values in zip(*GOOGLE_CATEGORY_NAMES.items(), strict=True))
    image_names = ["image_link", *_match_names(r"additional_image_link(_?\d+)?", table.column_names)]
    return FeedColumns(
        ids=table["id"],
        images=[table[name] for name in image_names],
        titles=get_column(table, "title"),
        categories=[
            get_column(table, "product_type"),
            pc.coalesce(lookup_first_values(categories, category_ids, names), categories),
        ],
        colors=get_column(table, "color", "colour"),
    )


PLAIN_ID_NAMES = ("product_id", "sku", "id", "item_id", "product_code")
PLAIN_TITLE_NAMES = ("title", "name", "product_name", "product_title")
PLAIN_CATEGORY_NAMES = ("category", "categories", "product_type", "product_category", "type")
PLAIN_COLOR_NAMES = ("color", "colour")
PLAIN_IMAGE_PATTERN = (
    r"(main_|product_|additional_)?(image|photo)s?(_?\d+)?(_?(url|path|link|file)s?)?(_?\d+)?"
)


def _convert_plain(table: pa.Table) -> FeedColumns:
    image_names = _match_names(PLAIN_IMAGE_PATTERN, table.column_names)
    image_names.sort(key=lambda name: (not name.startswith("main"), name.startswith("additional")))
    id_names = [name for name in PLAIN_ID_NAMES if name in table.column_names]
    category_names = [name for name in PLAIN_CATEGORY_NAMES if name in table.column_names]
    return FeedColumns(
        ids=get_column(table, *id_names[:1]),
        images=[table[name] for name in image_names],
        titles=get_column(table, *PLAIN_TITLE_NAMES),
        categories=[get_column(table, name) for name in category_names or ["category"]],
        colors=get_column(table, *PLAIN_COLOR_NAMES),
    )


SHOPIFY_LAYOUT = Layout(
    required_patterns=("(url_)?handle", "image_src|product_image_url"),
    optional_pattern=r"title|((custom|standardized)_product_)?type|product_category|image_position"
    r"|variant_image(_url)?|option\d+_(name|value)",
    convert=_convert_shopify,
)
MAGENTO_LAYOUT = Layout(
    required_patterns=("sku", "base_image"),
    optional_pattern="store_view_code|name|categories|color|additional_attributes|configurable_variations"
    "|additional_images|small_image|thumbnail_image",
    convert=_convert_magento,
    needs_base_url=True,
)
WOOCOMMERCE_LAYOUT = Layout(
    required_patterns=("sku|id", "images", "name", "categories", r"parent|regular_price|attribute_\d+_name"),
    optional_pattern=r"attribute_\d+_value_s",
    convert=_convert_woocommerce,
)
GOOGLE_LAYOUT = Layout(
    required_patterns=("id", "image_link", r"link|product_type|google_product_category"),
    optional_pattern=r"title|colou?r|additional_image_link(_?\d+)?",
    convert=_convert_google,
)
PLAIN_LAYOUT = Layout(
    required_patterns=("|".join(PLAIN_ID_NAMES), PLAIN_IMAGE_PATTERN),
    optional_pattern="|".join(PLAIN_TITLE_NAMES + PLAIN_CATEGORY_NAMES + PLAIN_COLOR_NAMES),
    convert=_convert_plain,
)
# A header has the first layout that it matches.
LAYOUTS = (SHOPIFY_LAYOUT, MAGENTO_LAYOUT, WOOCOMMERCE_LAYOUT, GOOGLE_LAYOUT, PLAIN_LAYOUT)
