"""A self-contained HTML report on the tables of a catalog."""

import base64
import logging
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from egmodel.data.image_io import encode_image
from egmodel.errors import EgparseError
from egmodel.results import ZONES
from pipelines.datasets.palette import PALETTE
from pipelines.exports.base import ImageRow
from pipelines.exports.review import IMAGE_COLUMNS, PRODUCT_COLUMNS, ReviewQueue, build_review_queues
from pipelines.exports.selection import RowSelection, SelectedRows
from pipelines.exports.visualization import load_image, overlay
from pipelines.storage import resolve_path
from pipelines.storage.concurrency import map_in_threads
from pipelines.tables.reader import TableReader, join_items
from pipelines.tables.schema import ImageStatus

logger = logging.getLogger(__name__)

TEMPLATE_PATH = Path(__file__).with_suffix(".html")
STATUS_COLUMNS = ["status", "error", "error_kind", "item_count"]
MAX_SAMPLED_IMAGES = 24_000
MAX_GALLERY_IMAGES = 120
GALLERY_IMAGES_PER_CLASS = 3
THUMBNAIL_LONG_SIDE = 420
QUEUE_THUMBNAIL_LONG_SIDE = 320
VERTICAL_BIN_COUNT = 40
MAX_EXAMPLES_PER_ERROR_KIND = 5


def write_report(output: str, destination: str, selection: RowSelection | None = None) -> None:
    """Write the report as one HTML file with embedded images.

    The review queues, totals and failures cover every selected row. The charts and the gallery use a seeded
    sample of shards, which bounds the time and memory for a large catalog.

    Args:
        output: Path or URL of the directory of the tables.
        destination: Path or URL of the HTML file.
        selection: The products and classes to report on. Defaults to all rows.

    Raises:
        EgparseError: `output` has no tables, `selection` names something that they lack, or a sampled
            shard is being committed.
    """
    reader = TableReader(resolve_path(output))
    selection = selection or RowSelection()
    rows = SelectedRows(reader, selection, filter_images_by_label=True)
    all_images = rows.read_all_images([*IMAGE_COLUMNS, *STATUS_COLUMNS])
    products = rows.read_all_products(PRODUCT_COLUMNS)
    queues = build_review_queues(all_images, products)
    sampled_images, sampled_items = _read_sample(rows, all_images)
    item_frame = sampled_items.drop_columns("mask").to_pandas()
    if rows.labels:
        item_frame = item_frame[item_frame.label.isin(rows.labels)]

    gallery_ids = pa.array(_select_gallery_ids(item_frame), pa.string())
    is_in_gallery = pc.field("image_id").isin(gallery_ids)
    gallery_rows = join_items(sampled_images.filter(is_in_gallery), sampled_items.filter(is_in_gallery))
    cards = map_in_threads(_build_gallery_card, gallery_rows)

    page = _load_template().render(
        source=reader.state.source,
        model_id=reader.state.model_id,
        date=datetime.now(UTC).date(),
        selection=selection.format_description(),
        totals=_compute_totals(all_images, products),
        queues=queues,
        thumbnails=_build_queue_thumbnails(queues, all_images),
        sample_size=len(sampled_images) if len(sampled_images) < len(all_images) else None,
        classes=_summarize_classes(item_frame),
        colors=_summarize_colors(item_frame),
        failures=_summarize_failures(all_images),
        cards=[card for card in cards if card],
        unreadable_count=cards.count(None),
    )
    resolve_path(destination).write(page.encode())


def get_class_color(label_id: int) -> str:
    """Return the palette color of a class as "#rrggbb"."""
    return _format_hex_color(PALETTE[label_id])


def compute_median_color(hex_colors: pd.Series) -> str:
    """Return the per-channel median of "#rrggbb" colors, in the same format."""
    hex_digits = "".join(hex_colors).replace("#", "")
    rgb = np.frombuffer(bytes.fromhex(hex_digits), np.uint8).reshape(-1, 3)
    return _format_hex_color(np.median(rgb, axis=0))


def _format_hex_color(rgb: np.ndarray) -> str:
    return f"#{rgb.astype(np.uint8).tobytes().hex()}"


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["format_count"] = "{:,}".format
    environment.filters["format_percent"] = "{:.0%}".format
    environment.filters["class_color"] = get_class_color
    return environment.from_string(TEMPLATE_PATH.read_text("utf-8"))


def _read_sample(rows: SelectedRows, all_images: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Return the selected `images` and `items` rows of random shards, up to `MAX_SAMPLED_IMAGES` images."""
    shard_sizes = np.bincount(all_images["shard"].to_numpy(), minlength=max(rows.shard_indices) + 1)
    shuffled_indices = np.random.default_rng(0).permutation(rows.shard_indices)
    shard_count = (shard_sizes[shuffled_indices].cumsum() <= MAX_SAMPLED_IMAGES).sum()
    sampled_indices = sorted(shuffled_indices[: max(1, shard_count)].tolist())
    images = pa.concat_tables(map_in_threads(rows.read_images, sampled_indices))
    items = pa.concat_tables(map_in_threads(rows.read_items, sampled_indices))
    return images, items


def _compute_totals(images: pa.Table, products: pa.Table) -> dict[str, int]:
    status_counts = images["status"].to_pandas().value_counts()
    return {
        "products": pc.count_distinct(products["product_id"]).as_py(),
        "images": len(images),
        "parsed": status_counts.get(ImageStatus.OK, 0),
        "items": pc.sum(images["item_count"]).as_py() or 0,
        "failed": status_counts.get(ImageStatus.FAILED, 0),
        "stale": status_counts.get(ImageStatus.STALE, 0),
    }


def _summarize_classes(items: pd.DataFrame) -> list[dict[str, Any]]:
    summaries = [
        {
            "label": label,
            "label_id": class_items.label_id.iloc[0],
            "count": len(class_items),
            "median_y_center": class_items.y_center.median(),
            "vertical_coverage": _compute_vertical_coverage(class_items).round(3).tolist(),
            "zone_fractions": {zone: (class_items.zone == zone).mean() for zone in ZONES},
        }
        for label, class_items in items.groupby("label")
    ]
    return sorted(summaries, key=itemgetter("count"), reverse=True)


def _compute_vertical_coverage(items: pd.DataFrame) -> np.ndarray:
    """Return the fraction of `items` that overlap each horizontal band, shape (VERTICAL_BIN_COUNT,)."""
    half_bin_height = 0.5 / VERTICAL_BIN_COUNT
    bin_centers = (np.arange(VERTICAL_BIN_COUNT) + 0.5)[:, None] / VERTICAL_BIN_COUNT  # (bins, 1)
    padded_tops = items.y_top.to_numpy() - half_bin_height  # (items,)
    padded_bottoms = items.y_bottom.to_numpy() + half_bin_height  # (items,)
    overlaps_bin = (padded_tops <= bin_centers) & (bin_centers < padded_bottoms)  # (bins, items)
    return overlaps_bin.mean(axis=1)


def _summarize_colors(items: pd.DataFrame) -> list[dict[str, Any]]:
    garments = items[items.is_garment]
    summaries = [
        {"name": color_name, "count": len(rows), "hex": compute_median_color(rows.color_hex)}
        for color_name, rows in garments.groupby("color_name")
    ]
    return sorted(summaries, key=itemgetter("count"), reverse=True)


def _summarize_failures(images: pa.Table) -> list[dict[str, Any]]:
    failed_images = images.filter(pc.is_valid(images["error_kind"])).to_pandas()
    return [
        {
            "error_kind": error_kind,
            "count": len(rows),
            "examples": rows.head(MAX_EXAMPLES_PER_ERROR_KIND).to_dict("records"),
        }
        for error_kind, rows in failed_images.groupby("error_kind")
    ]


def _select_gallery_ids(items: pd.DataFrame) -> list[str]:
    """Select random images, starting with some of each class so that every class filter has a match."""
    shuffled_items = items.sample(frac=1, random_state=0)
    class_examples = shuffled_items.groupby("label").head(GALLERY_IMAGES_PER_CLASS)
    image_ids = pd.concat([class_examples, shuffled_items]).image_id.unique()
    return image_ids[:MAX_GALLERY_IMAGES].tolist()


def _build_gallery_card(image_row: ImageRow) -> dict[str, Any] | None:
    """Return the template variables of one gallery image, or None if it has changed or is unreadable."""
    try:
        thumbnail = overlay(image_row, image_row["items"], THUMBNAIL_LONG_SIDE)
    except EgparseError as error:
        logger.debug("Omitting %s from the gallery: %s", image_row["image_id"], error)
        return None
    return {
        "image_id": image_row["image_id"],
        "jpeg_base64": _encode_thumbnail(thumbnail),
        "legend": sorted(image_row["items"], key=itemgetter("y_center")),
    }


def _build_queue_thumbnails(queues: list[ReviewQueue], images: pa.Table) -> dict[str, str | None]:
    """Return the base64 JPEG of each image in `queues`, or None if it has changed or is unreadable."""
    image_ids = pa.array({entry.image_id for queue in queues for entry in queue.entries}, pa.string())
    is_shown = pc.field("image_id").isin(image_ids) & (pc.field("status") != ImageStatus.FAILED)
    image_rows = images.filter(is_shown).to_pylist()

    def build_thumbnail(image_row: ImageRow) -> tuple[str, str | None]:
        try:
            thumbnail = load_image(image_row, [], QUEUE_THUMBNAIL_LONG_SIDE).image
        except EgparseError as error:
            logger.debug("Omitting the thumbnail of %s: %s", image_row["image_id"], error)
            return image_row["image_id"], None
        thumbnail.thumbnail((QUEUE_THUMBNAIL_LONG_SIDE, QUEUE_THUMBNAIL_LONG_SIDE))
        return image_row["image_id"], _encode_thumbnail(thumbnail)

    return dict(map_in_threads(build_thumbnail, image_rows))


def _encode_thumbnail(thumbnail: Image.Image) -> str:
    return base64.b64encode(encode_image(thumbnail, "JPEG", quality=80)).decode()
