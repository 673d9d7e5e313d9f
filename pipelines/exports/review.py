"""The review queues of the report. Rows are ranked in NumPy, and only the top ones are converted."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipelines.products.colors import get_color_name
from pipelines.tables.schema import ImageStatus

IMAGE_COLUMNS = [
    "image_id", "uri", "source_version", "status", "error_kind", "width", "height", "content_hash",
    "subject_x_min", "subject_y_min", "subject_x_max", "subject_y_max", "cropped_edges",
    "is_background_uniform", "person_count",
]  # fmt: skip
PRODUCT_COLUMNS = [
    "product_id", "image_id", "position", "title", "category", "feed_color", "label", "confidence",
    "color_name", "color_hex", "category_match", "category_score",
]  # fmt: skip
MAX_QUEUE_ENTRIES = 48
MAX_LISTED_DUPLICATES = 4
MIN_LONG_SIDE_PIXELS = 500
# The subject's box must span this fraction of the image's width or of its height.
MIN_SUBJECT_EXTENT = 0.5
# Lighting or a shop's naming can turn one color of a pair into the other, so these conflicts rank last.
SIMILAR_COLORS = (
    "black gray", "black blue", "black brown", "gray white", "gray blue", "gray beige", "gray green",
    "beige white", "beige brown", "beige yellow", "beige pink", "beige orange", "blue green", "blue purple",
    "brown orange", "brown red", "orange red", "orange yellow", "orange pink", "pink red", "pink purple",
)  # fmt: skip
NO_FEED_SUMMARY = "Not checked: there are no products. Run egparse parse on a product feed."


@dataclass(frozen=True)
class QueueEntry:
    """One thumbnail of a queue. Its strings are user data, which the template escapes."""

    image_id: str | None
    findings: list[str]
    product_id: str | None = None
    title: str | None = None
    color_hex: str | None = None


@dataclass(frozen=True)
class ReviewQueue:
    """The rows that failed one check.

    Attributes:
        key: The anchor of the queue in the page.
        title: The heading.
        summary: What was checked and how the entries are ranked, or why nothing was checked.
        checked_count: The number of products or images to which the check applied.
        count: The length of the whole queue.
        entries: Its first `MAX_QUEUE_ENTRIES` entries.
    """

    key: str
    title: str
    summary: str
    checked_count: int = 0
    count: int = 0
    entries: list[QueueEntry] = field(default_factory=list)


def build_review_queues(images: pa.Table, products: pa.Table) -> list[ReviewQueue]:
    """Return the four queues. `images` has `IMAGE_COLUMNS`, and `products` has `PRODUCT_COLUMNS`."""
    # Only the main image of a product is checked: the others may be close-ups, size charts or other colors.
    main_rows = products.filter(pc.equal(products["position"].fill_null(0), 0))
    return [
        _build_category_queue(main_rows),
        _build_color_queue(main_rows),
        _build_image_check_queue(images, main_rows if len(products) else None),
        _build_duplicate_queue(images, products),
    ]


def _build_category_queue(products: pa.Table) -> ReviewQueue:
    key, title = "wrong-category", "Likely wrong category"
    if not len(products):
        return ReviewQueue(key, title, NO_FEED_SUMMARY)
    checked_count = len(products.filter(pc.field("category_match") != "unknown"))
    mismatches = products.filter(pc.field("category_match") == "mismatch")
    ranks = [mismatches["category_score"].to_numpy(), -_to_floats(mismatches["confidence"].fill_null(0))]
    entries = []
    for row in _take_first_rows(mismatches, ranks):
        found = f"{row['label']} ({row['confidence']:.0%})" if row["label"] else "no garment"
        findings = [f"Feed: {row['category']}", f"Image: {found}"]
        entries.append(QueueEntry(row["image_id"], findings, row["product_id"], row["title"]))
    summary = (
        f"The main image does not show the feed's category in {len(mismatches):,} of {checked_count:,} "
        "products with a known category. Lowest agreement first."
    )
    return ReviewQueue(key, title, summary, checked_count, len(mismatches), entries)


def _build_color_queue(products: pa.Table) -> ReviewQueue:
    key, title = "wrong-color", "Likely wrong color"
    if not len(products):
        return ReviewQueue(key, title, NO_FEED_SUMMARY)
    feed_colors = products["feed_color"].combine_chunks().dictionary_encode()
    names = pa.array([get_color_name(color) for color in feed_colors.dictionary.to_pylist()], pa.string())
    products = products.append_column("feed_color_name", names.take(feed_colors.indices))
    # With a wrong category, the measured item may not be the product.
    is_comparable = pc.field("feed_color_name").is_valid() & pc.field("color_name").is_valid()
    checked = products.filter(is_comparable & (pc.field("category_match") != "mismatch"))
    conflicts = checked.filter(pc.field("feed_color_name") != pc.field("color_name"))

    pairs = pc.binary_join_element_wise(conflicts["feed_color_name"], conflicts["color_name"], " ")
    similar_pairs = [*SIMILAR_COLORS, *(" ".join(reversed(pair.split())) for pair in SIMILAR_COLORS)]
    ranks = [pc.is_in(pairs, pa.array(similar_pairs)).to_numpy(), -_to_floats(conflicts["confidence"])]
    entries = []
    for row in _take_first_rows(conflicts, ranks):
        findings = [f"Feed: {row['feed_color']}", f"Image: {row['color_name']} {row['label']}"]
        entries.append(
            QueueEntry(row["image_id"], findings, row["product_id"], row["title"], row["color_hex"])
        )
    summary = (
        f"The dominant color differs from the feed's in {len(conflicts):,} of {len(checked):,} products with "
        "one known color. Similar colors, such as black and gray, are last."
    )
    return ReviewQueue(key, title, summary, len(checked), len(conflicts), entries)


def _build_image_check_queue(images: pa.Table, main_rows: pa.Table | None) -> ReviewQueue:
    """Check the main image of each product, or every image if `main_rows` is None."""
    rows = images.drop_columns(["uri", "source_version", "content_hash"])
    if main_rows is not None:
        rows = rows.take(pc.index_in(main_rows["image_id"], images["image_id"].combine_chunks()))
        rows = rows.append_column("product_id", main_rows["product_id"])
        rows = rows.append_column("title", main_rows["title"])
    checks = _evaluate_image_checks(rows)
    # The bits of the severity are the failed checks, the most severe one highest.
    severity = sum(has_failed << bit for bit, has_failed in enumerate(reversed(checks.values())))
    rows = rows.append_column("row_index", pa.array(np.arange(len(rows))))
    is_flagged = np.greater(severity, 0)
    entries = []
    for row in _take_first_rows(rows.filter(is_flagged), [-np.compress(is_flagged, severity)]):
        findings = [name for name, has_failed in checks.items() if has_failed[row["row_index"]]]
        if row["error_kind"]:
            findings.append(f"Cause: {row['error_kind'].replace('_', ' ')}")
        entries.append(QueueEntry(row["image_id"], findings, row.get("product_id"), row.get("title")))

    count = int(is_flagged.sum())
    summary = (
        f"{count:,} of {len(rows):,} {'images' if main_rows is None else 'main images'}, most severe first."
    )
    counts = [f"{name}: {has_failed.sum():,}" for name, has_failed in checks.items() if has_failed.any()]
    summary += "".join(f" {text}." for text in counts) + _describe_unmeasured_images(rows, "cropped_edges")
    return ReviewQueue("image-checks", "Failed image checks", summary, len(rows), count, entries)


def _evaluate_image_checks(images: pa.Table) -> dict[str, np.ndarray]:
    """Return which rows fail each check, the most severe check first. A null value fails none."""
    width, height, person_count = (_to_floats(images[name]) for name in ("width", "height", "person_count"))
    x_min, y_min, x_max, y_max = (
        _to_floats(images[f"subject_{name}"]) for name in ("x_min", "y_min", "x_max", "y_max")
    )
    subject_extent = np.maximum((x_max - x_min) / width, (y_max - y_min) / height)
    edges = images["cropped_edges"]
    # A person may extend past the top or the bottom: that is a half-body shot.
    is_side_cropped = _to_floats(pc.match_substring_regex(edges, "left|right")) == 1
    is_cropped = is_side_cropped | ((_to_floats(pc.not_equal(edges, "")) == 1) & (person_count == 0))
    return {
        "No image": images["image_id"].is_null().to_numpy(),
        "Cannot be read": images["error_kind"].is_valid().to_numpy(),
        "No subject": edges.is_valid().to_numpy() & np.isnan(subject_extent),
        "Several people": person_count > 1,
        "Subject is cut off": is_cropped,
        "Subject is small": subject_extent < MIN_SUBJECT_EXTENT,
        "Background is not plain": _to_floats(images["is_background_uniform"]) == 0,
        f"Under {MIN_LONG_SIDE_PIXELS} pixels": np.maximum(width, height) < MIN_LONG_SIDE_PIXELS,
    }


def _build_duplicate_queue(images: pa.Table, products: pa.Table) -> ReviewQueue:
    """Find the content hashes that several image ids have."""
    hashed = images.select(["image_id", "content_hash", "status"]).filter(
        pc.field("content_hash").is_valid() & (pc.field("status") != ImageStatus.FAILED)
    )
    group_indices = hashed["content_hash"].combine_chunks().dictionary_encode().indices.to_numpy()
    group_sizes = np.bincount(group_indices)
    group_count = int((group_sizes > 1).sum())
    first_groups = np.argsort(-group_sizes, kind="stable")[: min(group_count, MAX_QUEUE_ENTRIES)]
    copies = hashed.append_column("group", pa.array(group_indices)).filter(
        np.isin(group_indices, first_groups)
    )
    listed = copies.to_pandas().groupby("group").head(MAX_LISTED_DUPLICATES)
    owners = products.filter(pc.is_in(products["image_id"], pa.array(listed.image_id, pa.string())))
    product_ids: pd.Series = owners.to_pandas().groupby("image_id").product_id.first()

    entries = []
    for group in first_groups:
        image_ids = listed.image_id[listed.group == group].tolist()
        names = [f"{product_ids[name]}: {name}" if name in product_ids else name for name in image_ids]
        entries.append(QueueEntry(image_ids[0], [f"{group_sizes[group]:,} identical files", *names]))
    summary = (
        f"Sets of byte-identical files among {len(hashed):,} images: {group_count:,}. Largest first."
        f"{_describe_unmeasured_images(images, 'content_hash')}"
    )
    return ReviewQueue("duplicates", "Duplicate images", summary, len(hashed), group_count, entries)


def _describe_unmeasured_images(images: pa.Table, column: str) -> str:
    """Return a sentence on the parsed images whose `column` is null, as in table format 1, or ""."""
    is_parsed = pc.field("status") != ImageStatus.FAILED
    count = len(images.select(["status", column]).filter(is_parsed & pc.field(column).is_null()))
    return f" Not measured, because an earlier release parsed them: {count:,} images." if count else ""


def _take_first_rows(rows: pa.Table, ranks: list[np.ndarray]) -> list[dict[str, Any]]:
    """Return the first `MAX_QUEUE_ENTRIES` rows in ascending order of `ranks`, the primary key first."""
    return rows.take(np.lexsort(ranks[::-1])[:MAX_QUEUE_ENTRIES]).to_pylist()


def _to_floats(column: pa.ChunkedArray) -> np.ndarray:
    """Convert a numeric or boolean column to float64, with NaN for null."""
    return column.cast(pa.float64()).to_numpy()
