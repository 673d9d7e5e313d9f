"""The Arrow schemas of the tables, with a description of each column.

A test checks that docs/tables.md has the same descriptions.
"""

from enum import StrEnum

import pyarrow as pa

from egmodel.errors import EgparseError

FORMAT_VERSION = 2
# The error kinds of an image whose bytes could not be read. Every run retries these images. An image
# with any other error kind is retried only when its file, the model or the settings change.
FETCH_ERROR_KINDS = ("missing", "unreachable")


class ImageStatus(StrEnum):
    """The values of the `status` column."""

    OK = "ok"
    FAILED = "failed"
    STALE = "stale"
    REMOVED = "removed"  # only in `CHANGES_SCHEMA`, where it deletes the image from both tables


class RunOutcome(StrEnum):
    """The values of the `outcome` column."""

    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


def _build_schema(*columns: tuple[str, pa.DataType, str]) -> pa.Schema:
    """Build a schema from (name, type, description) tuples."""
    fields = [
        pa.field(name, data_type, metadata={"description": description})
        for name, data_type, description in columns
    ]
    return pa.schema(fields)


_IMAGE_ID_COLUMN = ("image_id", pa.string(), "path relative to the source, or the manifest's id")
_MODEL_ID_COLUMN = ("model_id", pa.string(), "hash of the checkpoint")
_RUN_ID_COLUMN = ("run_id", pa.string(), "the run that wrote the row")
_TIMESTAMP_TYPE = pa.timestamp("us", "UTC")
_MASK_TYPE = pa.struct([("size", pa.list_(pa.int32())), ("counts", pa.string())])

# A format appends its new columns, so that the position of a column never changes.
ITEMS_SCHEMA = _build_schema(
    _IMAGE_ID_COLUMN,
    ("label", pa.string(), "class name; background has no row"),
    ("label_id", pa.int32(), "class index in the model's list"),
    ("is_garment", pa.bool_(), "false for face, hair and skin"),
    ("confidence", pa.float64(), "mean probability of the class, over 256 pixels spread across the mask"),
    ("mask", _MASK_TYPE, "COCO RLE, `{size: [h, w], counts: str}`, as pycocotools reads it"),
    ("area_px", pa.int64(), "pixels in the mask"),
    ("area_frac", pa.float64(), "`area_px` as a fraction of the image"),
    ("area_share", pa.float64(), "`area_px` as a fraction of the foreground (all items together)"),
    ("x_min", pa.int32(), "first column of the box"),
    ("y_min", pa.int32(), "first row of the box"),
    ("x_max", pa.int32(), "last column of the box, plus one"),
    ("y_max", pa.int32(), "last row of the box, plus one"),
    ("y_top", pa.float64(), "`y_min / h`"),
    ("y_center", pa.float64(), "`(mean row + 0.5) / h`"),
    ("y_bottom", pa.float64(), "`y_max / h`"),
    ("y_in_figure", pa.float64(), "the center, from 0 at the top of the foreground to 1 at its bottom"),
    ("zone", pa.string(), "`upper`, `middle` or `lower`: the third of the image with most of its pixels"),
    ("parts", pa.int32(), "number of connected components, with 8-connectivity"),
    ("color_hex", pa.string(), "a representative pixel of the dominant color, as `#rrggbb`"),
    (
        "color_name",
        pa.string(),
        "beige, black, blue, brown, gray, green, orange, pink, purple, red, white or yellow",
    ),
    _MODEL_ID_COLUMN,
    _RUN_ID_COLUMN,
    ("label_group", pa.string(), "the group of `label`; a class outside the groups below is its own group"),
    ("x_center", pa.float64(), "`(mean column + 0.5) / w`"),
    ("alternative_label", pa.string(), "the most probable class other than `label` and the background"),
    ("alternative_confidence", pa.float64(), "mean probability of `alternative_label`"),
    ("secondary_color_name", pa.string(), "name of the second color; null for a plain item"),
    ("secondary_color_hex", pa.string(), "the second color, as `#rrggbb`; null for a plain item"),
    ("secondary_color_frac", pa.float64(), "fraction of the item in the second color; null for a plain item"),
)

IMAGES_SCHEMA = _build_schema(
    _IMAGE_ID_COLUMN,
    ("uri", pa.string(), "where the image was read"),
    (
        "status",
        pa.string(),
        "`ok`, `failed` (no items) or `stale` (could not be fetched again; the earlier items stay)",
    ),
    ("error", pa.string(), "the error message; null when `ok`"),
    (
        "error_kind",
        pa.string(),
        "`missing`, `unreachable`, `empty`, `not_an_image`, `corrupt`, `too_large` or `crashed`",
    ),
    ("width", pa.int32(), "in pixels, after EXIF orientation; null when `failed`"),
    ("height", pa.int32(), "in pixels, after EXIF orientation; null when `failed`"),
    ("item_count", pa.int32(), "number of its rows in `items`"),
    ("source_version", pa.string(), "the ETag, or size and modification time, of the bytes that were parsed"),
    _MODEL_ID_COLUMN,
    ("settings_id", pa.string(), "hash of the requested `windows` and `precision`"),
    _RUN_ID_COLUMN,
    ("parsed_at", _TIMESTAMP_TYPE, "when it was parsed"),
    ("content_hash", pa.string(), "the first 16 bytes of the file's SHA-256, in hexadecimal"),
    ("subject_frac", pa.float64(), "the subject's area as a fraction of the image"),
    ("subject_x_min", pa.int32(), "first column of the subject's box; null without a subject"),
    ("subject_y_min", pa.int32(), "first row of that box"),
    ("subject_x_max", pa.int32(), "last column of that box, plus one"),
    ("subject_y_max", pa.int32(), "last row of that box, plus one"),
    (
        "cropped_edges",
        pa.string(),
        "the image edges that cut the subject, such as `top,bottom`; empty for none",
    ),
    ("background_hex", pa.string(), "the background color, as `#rrggbb`"),
    ("is_background_uniform", pa.bool_(), "whether the background has one color"),
    ("shot_type", pa.string(), "`full_body`, `upper_body`, `lower_body`, `product_only` or `empty`"),
    ("person_count", pa.int32(), "estimated number of people"),
)

PRODUCTS_SCHEMA = _build_schema(
    ("product_id", pa.string(), "the feed's SKU or id, as text"),
    ("image_id", pa.string(), "the row of `images`; null if the product has no image"),
    ("position", pa.int32(), "0 for the main image; null if the product has no image"),
    ("title", pa.string(), "as in the feed; null if it has none"),
    ("category", pa.string(), "as in the feed; null if it has none"),
    ("feed_color", pa.string(), "as in the feed; null if it has none"),
    ("label", pa.string(), "class of the item that is the product; null if none was found"),
    ("label_group", pa.string(), "the group of `label`"),
    ("confidence", pa.float64(), "`confidence` of that item"),
    ("item_labels", pa.list_(pa.string()), "the labels of all rows of `items` that make up the product"),
    ("area_frac", pa.float64(), "as in `items`, for those rows together"),
    ("y_top", pa.float64(), "as in `items`, for those rows together"),
    ("y_center", pa.float64(), "as in `items`, for those rows together"),
    ("y_bottom", pa.float64(), "as in `items`, for those rows together"),
    ("color_name", pa.string(), "as in `items`, for those rows together"),
    ("color_hex", pa.string(), "as in `items`, for those rows together"),
    ("category_match", pa.string(), "`match`, `mismatch` or `unknown`: whether the image shows `category`"),
    (
        "category_score",
        pa.float64(),
        "the agreement with `category`, from 0 to 1, for ranking a review queue",
    ),
)

RUNS_SCHEMA = _build_schema(
    ("run_id", pa.string(), "as in the other tables; under Prefect, the id of the flow run"),
    ("outcome", pa.string(), "`succeeded`, `failed`, `interrupted` (cancelled or killed) or `running`"),
    ("error", pa.string(), "the error message of a `failed` run"),
    ("started_at", _TIMESTAMP_TYPE, "when the run started"),
    ("duration_seconds", pa.float64(), "wall-clock time"),
    ("source", pa.string(), "URL of the source"),
    _MODEL_ID_COLUMN,
    ("settings_id", pa.string(), "as in `images`"),
    ("new_count", pa.int64(), "planned images that had no row"),
    ("changed_count", pa.int64(), "planned images whose file changed"),
    ("outdated_count", pa.int64(), "planned images that had another model or other settings"),
    ("retried_count", pa.int64(), "planned images whose last fetch failed"),
    ("unchanged_count", pa.int64(), "images that needed no work"),
    ("removed_count", pa.int64(), "images that were no longer in the source"),
    ("skipped_count", pa.int64(), "source files that are not named like images"),
    ("parsed_count", pa.int64(), "images that the run parsed"),
    ("reused_count", pa.int64(), "those of them that took the rows of identical content, with no inference"),
    ("failed_count", pa.int64(), "images that it could not fetch or parse"),
    ("item_count", pa.int64(), "items that it found"),
    ("product_count", pa.int64(), "distinct products in `products` after the run; null without a feed"),
    ("mismatch_count", pa.int64(), "those of them that have a `mismatch` row"),
)

TABLE_SCHEMAS = {
    "items": ITEMS_SCHEMA,
    "images": IMAGES_SCHEMA,
    "products": PRODUCTS_SCHEMA,
    "runs": RUNS_SCHEMA,
}
# The integer and boolean columns that can be null. pandas would read them as float and object columns.
NULLABLE_COLUMNS = {
    "items": [],
    "images": [
        "width", "height", "subject_x_min", "subject_y_min", "subject_x_max", "subject_y_max",
        "is_background_uniform", "person_count",
    ],
    "products": ["position"],
    "runs": [name for name in RUNS_SCHEMA.names if name.endswith("_count")],
}  # fmt: skip

# The input of a commit. One row replaces one image: its `images` row, its shard index and its items.
# `is_reused` is true if the rows were copied from an image with the same content, with no inference.
CHANGES_SCHEMA = pa.schema(
    [
        *IMAGES_SCHEMA,
        ("shard", pa.int32()),
        ("is_reused", pa.bool_()),
        ("items", pa.list_(pa.struct(ITEMS_SCHEMA))),
    ]
)


def conform_rows(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the columns of `schema`, in its order and types, with null for those that `rows` lacks."""
    columns = [
        rows[field.name] if field.name in rows.column_names else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def validate_format_version(format_version: int, path: object) -> None:
    """Reject data that a newer release wrote.

    Args:
        format_version: The stored table format version.
        path: The file or directory that has this version, for the error message.

    Raises:
        EgparseError: `format_version` is greater than `FORMAT_VERSION`.
    """
    if format_version > FORMAT_VERSION:
        raise EgparseError(
            f"{path} has table format {format_version}, and this egparse reads up to {FORMAT_VERSION}. "
            "Upgrade egparse."
        )
