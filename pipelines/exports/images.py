"""Export formats that read the source images and write image files: label maps and cutouts."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

from egmodel.data.image_io import encode_image
from egmodel.errors import EgparseError
from egmodel.prefetch import map_with_prefetch
from pipelines.datasets.directory import DatasetWriter
from pipelines.exports.base import CutoutSubject, ExportResult, ImageRow
from pipelines.exports.cutouts import Canvas, CutoutExtractor
from pipelines.exports.visualization import label_map, read_source_image
from pipelines.storage import NotFoundError, StorageError, StoragePath
from pipelines.storage.filenames import DEFAULT_EXTENSION, UniqueFilenameAllocator

logger = logging.getLogger(__name__)

# Kept low because each thread may hold a decoded full-size image.
EXPORT_THREAD_COUNT = 4


class IndexRow(NamedTuple):
    """A row of `index.csv`. Exactly one of `name` and `skipped_because` is not empty."""

    image_id: str
    name: str = ""
    skipped_because: str = ""


def write_label_maps(
    image_rows: Iterable[ImageRow], classes: tuple[str, ...], destination: StoragePath
) -> ExportResult:
    """Write each image with a palette PNG of class ids, as a dataset that `egparse train` reads.

    Args:
        image_rows: The images to export, with their items.
        classes: The class names, indexed by `label_id`.
        destination: The root directory of the dataset.

    Returns:
        The number of exported images and the reason for each skipped one.

    Raises:
        EgparseError: `destination` already contains a dataset.
    """
    dataset_writer = DatasetWriter(destination, classes)

    def write_sample(filename: str, image_row: ImageRow, image_data: bytes) -> None:
        mask = label_map(image_row["selected_items"], (image_row["height"], image_row["width"]))
        dataset_writer.add_sample(filename, image_data, mask)

    return _export_images(image_rows, destination, write_sample)


def write_cutouts(
    image_rows: Iterable[ImageRow], destination: StoragePath, subject: CutoutSubject, canvas: Canvas
) -> ExportResult:
    """Write cutouts as PNG files, in one subdirectory per class or per product.

    Args:
        image_rows: The images to export. Those that do not show `subject` are ignored.
        destination: The directory to write.
        subject: One cutout for each selected item, for each product, or for all items of an image.
        canvas: The padding, shape and background of each cutout.

    Returns:
        The number of exported images and the reason for each skipped one.
    """
    allocator = UniqueFilenameAllocator()

    @cache
    def get_product_directory(product_id: str) -> str:
        filename = allocator.allocate(product_id.replace("/", "_") + DEFAULT_EXTENSION)
        return filename.removesuffix(DEFAULT_EXTENSION)

    def add_cutout_labels(image_row: ImageRow) -> ImageRow:
        """Add "cutout_labels", which maps a subdirectory to the labels that form one cutout."""
        selected_labels = [item["label"] for item in image_row["selected_items"]]
        if subject == "item":
            cutout_labels = {re.sub(r"[^\w -]", "_", label): [label] for label in selected_labels}
        elif subject == "product":
            cutout_labels = {
                get_product_directory(product["product_id"]): product["item_labels"]
                for product in image_row["products"]
                if product["item_labels"]
            }
        else:
            all_labels = [item["label"] for item in image_row["items"]]
            cutout_labels = {"figure": all_labels} if selected_labels else {}
        return image_row | {"cutout_labels": cutout_labels}

    def write_image_cutouts(filename: str, image_row: ImageRow, image_data: bytes) -> None:
        extractor = CutoutExtractor(image_data, image_row["items"])
        for directory, labels in image_row["cutout_labels"].items():
            png_data = encode_image(
                canvas.composite_image(extractor.extract_cropped(labels)), "PNG", compress_level=2
            )
            (destination / directory / f"{filename}.png").write(png_data)

    rows_with_cutouts = (row for row in map(add_cutout_labels, image_rows) if row["cutout_labels"])
    return _export_images(rows_with_cutouts, destination, write_image_cutouts)


def _export_images(
    image_rows: Iterable[ImageRow],
    destination: StoragePath,
    write_image: Callable[[str, ImageRow, bytes], None],
) -> ExportResult:
    """Call `write_image(filename, image_row, image_data)` in threads, and then write `index.csv`.

    An image whose source file has changed or is missing is skipped. Other storage errors propagate.
    """

    def export_image(filename_and_row: tuple[str, ImageRow]) -> IndexRow:
        filename, image_row = filename_and_row
        try:
            image_data = read_source_image(image_row)
        except EgparseError as error:
            if isinstance(error, StorageError) and not isinstance(error, NotFoundError):
                raise
            logger.debug("Skipping %s: %s", image_row["image_id"], error)
            return IndexRow(image_row["image_id"], skipped_because=str(error))
        write_image(filename, image_row, image_data)
        return IndexRow(image_row["image_id"], name=filename)

    # Filenames are allocated in the calling thread, so they do not depend on thread scheduling.
    allocator = UniqueFilenameAllocator()
    filenames_and_rows = ((allocator.allocate(row["image_id"], row["uri"]), row) for row in image_rows)

    result = ExportResult()
    index_text = io.StringIO()
    index_writer = csv.writer(index_text)
    index_writer.writerow(IndexRow._fields)
    with ThreadPoolExecutor(EXPORT_THREAD_COUNT) as executor:
        for index_row in map_with_prefetch(executor, export_image, filenames_and_rows, EXPORT_THREAD_COUNT):
            index_writer.writerow(index_row)
            if index_row.skipped_because:
                result.skipped_reasons.append(index_row.skipped_because)
            else:
                result.image_count += 1
    (destination / "index.csv").write(index_text.getvalue().encode())
    return result
