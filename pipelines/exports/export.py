"""Entry point of `egparse export`: validates the arguments and dispatches on the format."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

import pyarrow.compute as pc

from egmodel.errors import EgparseError
from pipelines.exports.base import CutoutSubject, ExportResult, ImageRow
from pipelines.exports.coco import write_coco
from pipelines.exports.cutouts import Canvas
from pipelines.exports.images import write_cutouts, write_label_maps
from pipelines.exports.selection import RowSelection, SelectedRows, load_classes
from pipelines.progress import ProgressReporter, track_progress
from pipelines.storage import StoragePath, resolve_path
from pipelines.tables.reader import TableReader, join_items
from pipelines.tables.schema import TABLE_SCHEMAS, ImageStatus

ExportFormat = Literal["coco", "png", "cutouts"]

# Follows the output URL. Matches the output directory itself, the tables and egparse's `_*` entries.
RESERVED_PATH_PATTERN = f"(/({'|'.join(TABLE_SCHEMAS)}|_[^/]*)(/.*)?)?"


def export_tables(
    output: str,
    destination: str,
    export_format: ExportFormat,
    selection: RowSelection,
    reporter: ProgressReporter,
    *,
    subject: CutoutSubject = "item",
    canvas: Canvas | None = None,
) -> ExportResult:
    """Export the masks of the tables, one shard at a time.

    Args:
        output: Path or URL of the directory of the tables.
        destination: Path or URL of the directory to write. For "coco", it may name a `.json` file.
        export_format: COCO JSON, palette PNG label maps with their images, or transparent cutouts.
        selection: The products and classes to export.
        reporter: Receives the progress.
        subject: What one cutout shows.
        canvas: The padding, shape and background of a cutout.

    Returns:
        The number of exported images and the reason for each skipped one.

    Raises:
        EgparseError: `output` has no tables, `destination` is part of them, `selection` names
            something that they lack, or an option does not apply to `export_format`.
    """
    canvas = canvas or Canvas()
    if export_format != "cutouts" and (subject != "item" or canvas != Canvas()):
        raise EgparseError(
            f"subject, padding, square and background apply only to the format cutouts, got {export_format}."
        )
    output_directory = resolve_path(output)
    destination_path = resolve_path(destination)
    reader = TableReader(output_directory)
    _validate_destination(destination_path, output_directory)

    rows = SelectedRows(reader, selection, filter_images_by_label=False)
    if subject == "product":
        rows.validate_has_products()
    images = rows.read_all_images(["status", "model_id"])
    image_count = len(images.filter(pc.field("status") != ImageStatus.FAILED))
    classes = load_classes(reader, images["model_id"].unique().to_pylist())

    image_rows = _iter_image_rows(rows, classes)
    image_rows = track_progress(image_rows, reporter, "Exporting", image_count)
    match export_format:
        case "coco":
            is_file = destination.endswith(".json")
            coco_file = destination_path if is_file else destination_path / "annotations.json"
            return write_coco(image_rows, classes, coco_file)
        case "png":
            return write_label_maps(image_rows, classes, destination_path)
        case "cutouts":
            return write_cutouts(image_rows, destination_path, subject, canvas)


def _validate_destination(destination: StoragePath, output: StoragePath) -> None:
    reserved_urls = re.escape(output.get_canonical_url()) + RESERVED_PATH_PATTERN
    if re.fullmatch(reserved_urls, destination.get_canonical_url()):
        raise EgparseError(f"{destination} belongs to the tables. Export to a separate directory.")


def _iter_image_rows(rows: SelectedRows, classes: tuple[str, ...]) -> Iterator[ImageRow]:
    """Yield each parsed image. The `label_id` of its "selected_items" indexes `classes`."""
    for shard_index in rows.shard_indices:
        products_by_image_id = defaultdict(list)
        for product in rows.read_products(shard_index, ["product_id", "image_id", "item_labels"]).to_pylist():
            products_by_image_id[product["image_id"]].append(product)
        for image_row in join_items(rows.read_images(shard_index), rows.read_items(shard_index)):
            selected_items = [
                item | {"label_id": classes.index(item["label"])}
                for item in image_row["items"]
                if not rows.labels or item["label"] in rows.labels
            ]
            products = products_by_image_id[image_row["image_id"]]
            yield image_row | {"selected_items": selected_items, "products": products}
