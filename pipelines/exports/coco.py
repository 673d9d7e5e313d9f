"""Export to COCO JSON, with run-length encoded masks."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from egmodel.classes import BACKGROUND_INDEX
from pipelines.exports.base import ExportResult, ImageRow
from pipelines.storage import StoragePath


def write_coco(image_rows: Iterable[ImageRow], classes: tuple[str, ...], file: StoragePath) -> ExportResult:
    """Write one COCO annotation file.

    The annotations are streamed to a temporary file, so the masks are never all in memory.

    Args:
        image_rows: The images to export, with their items.
        classes: The class names, indexed by `label_id`.
        file: The JSON file to write.

    Returns:
        The number of exported images.
    """
    info = {"description": "Model-labelled by egparse"}
    categories = [
        {"id": label_id, "name": label}
        for label_id, label in enumerate(classes)
        if label_id != BACKGROUND_INDEX
    ]
    image_entries = []
    annotation_count = 0
    with tempfile.NamedTemporaryFile("w") as temporary_file:
        temporary_file.write(f'{{"info": {json.dumps(info)}, "categories": {json.dumps(categories)}, ')
        temporary_file.write('"annotations": [')
        for coco_image_id, image_row in enumerate(image_rows, start=1):
            image_entries.append(json.dumps(_build_image_entry(image_row, coco_image_id)))
            for item in image_row["selected_items"]:
                if annotation_count:
                    temporary_file.write(",")
                annotation_count += 1
                annotation = _build_annotation(item, annotation_count, coco_image_id)
                temporary_file.write(json.dumps(annotation))
        temporary_file.write(f'], "images": [{",".join(image_entries)}]}}')
        temporary_file.flush()
        file.upload(Path(temporary_file.name))
    return ExportResult(image_count=len(image_entries))


def _build_image_entry(image_row: ImageRow, coco_image_id: int) -> dict[str, Any]:
    return {
        "id": coco_image_id,
        "file_name": image_row["image_id"],
        "uri": image_row["uri"],
        "width": image_row["width"],
        "height": image_row["height"],
    }


def _build_annotation(item: dict[str, Any], annotation_id: int, coco_image_id: int) -> dict[str, Any]:
    box_width = item["x_max"] - item["x_min"]
    box_height = item["y_max"] - item["y_min"]
    return {
        "id": annotation_id,
        "image_id": coco_image_id,
        "category_id": item["label_id"],
        "segmentation": item["mask"],
        "area": item["area_px"],
        "bbox": [item["x_min"], item["y_min"], box_width, box_height],
        "iscrowd": 0,
        "score": item["confidence"],
    }
