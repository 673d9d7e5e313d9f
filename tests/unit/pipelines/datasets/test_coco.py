import json
import shutil

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from egmodel.classes import CFPD_CLASSES
from egmodel.errors import EgparseError
from pipelines import label_map
from pipelines.datasets.factory import open_dataset
from pipelines.exports.export import export_tables
from pipelines.exports.selection import RowSelection
from pipelines.progress import NullProgressReporter
from tests.fixtures.datasets import make_jpeg, write_images
from tests.fixtures.tables import read_table
from tests.unit.pipelines.datasets.masks import read_masks

DRESS_POLYGON = [[10, 20, 90, 20, 90, 120, 10, 120]]
# Rows 60 to 69 of the columns 30 and 31.
BELT_RLE = {"size": [150, 100], "counts": [30 * 150 + 60, 10, 140, 10, 80 + 68 * 150]}
EXPECTED_MASK = np.zeros((150, 100), np.uint8)
EXPECTED_MASK[20:120, 10:90] = 1
EXPECTED_MASK[60:70, 30:32] = 2


def write_coco(path, file_name="a.jpg", segmentations=(BELT_RLE, DRESS_POLYGON), first_id=1, **overrides):
    """Write a file with one image, whose annotations are a belt and then a dress."""
    document = {
        "images": [{"id": first_id, "file_name": file_name, "width": 100, "height": 150}],
        "categories": [{"id": first_id, "name": "Dress"}, {"id": first_id + 1, "name": "Belt"}],
        "annotations": [
            {"image_id": first_id, "category_id": first_id + 1 - index, "segmentation": segmentation}
            for index, segmentation in enumerate(segmentations)
        ],
    }
    write_file(path, json.dumps(document | overrides).encode())


def write_file(path, data=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data or make_jpeg(0))


def test_own_export_round_trips(tmp_path, run_parse):
    write_images(tmp_path / "catalog", [0, 1])
    (tmp_path / "manifest.csv").write_text("image_id,uri\nsku-0,catalog/000.jpg\nsku-1,catalog/001.jpg\n")
    output = str(tmp_path / "tables")
    run_parse(str(tmp_path / "manifest.csv"), output)
    export_tables(output, str(tmp_path / "export"), "coco", RowSelection(), NullProgressReporter())
    items = read_table(output, "items")
    expected = {image_id: label_map(rows) for image_id, rows in items.groupby("image_id")}
    assert len(expected) == 2
    np.testing.assert_equal(read_masks(tmp_path / "export"), expected)


def test_cvat_archive_has_subsets_as_splits_and_small_shapes_on_top(tmp_path):
    for subset in ("Train", "Validation"):
        write_coco(tmp_path / f"task/annotations/instances_{subset}.json")
        write_file(tmp_path / f"task/images/{subset}/a.jpg")
    archive = shutil.make_archive(tmp_path / "task", "zip", tmp_path / "task")
    with open_dataset(archive) as dataset:
        assert dataset.classes == ("background", "dress", "belt")
        assert dataset.splits == {"Train/a.jpg": "train", "Validation/a.jpg": "val"}
    np.testing.assert_equal(read_masks(archive)["Train/a.jpg"], EXPECTED_MASK)
    np.testing.assert_equal(
        read_masks(tmp_path / "task/annotations/instances_Train.json"), {"a.jpg": EXPECTED_MASK}
    )


@pytest.mark.parametrize(
    "file_name", ["images/1f-a.jpg", r"images\1f-a.jpg", r"..\..\media\upload\1f-a.jpg", "/data/1f-a.jpg"]
)
def test_label_studio_export_has_ids_from_zero_and_foreign_paths(tmp_path, file_name):
    write_coco(tmp_path / "result.json", file_name, first_id=0)
    write_file(tmp_path / "images/1f-a.jpg")
    np.testing.assert_equal(read_masks(tmp_path), {"1f-a.jpg": EXPECTED_MASK})


def test_images_option_supplies_missing_images_and_split_files_apply(tmp_path):
    categories = [{"id": index, "name": name} for index, name in enumerate(sorted(CFPD_CLASSES))]
    write_coco(tmp_path / "export/labels.json", "men/a.jpg", categories=categories)
    write_file(tmp_path / "catalog/men/a.jpg")
    write_file(tmp_path / "export/splits/val.txt", b"men/a\n")
    with pytest.raises(EgparseError, match=r"men/a\.jpg\) has no image file.*--images"):
        read_masks(tmp_path / "export")
    with open_dataset(str(tmp_path / "export"), str(tmp_path / "catalog")) as dataset:
        assert dataset.classes == CFPD_CLASSES
        assert [sample.id for sample in dataset.iter_samples(dataset.get_records("val"))] == ["men/a.jpg"]


@pytest.mark.parametrize("seed", range(5))
def test_compressed_rle_of_random_mask_round_trips(tmp_path, seed):
    rng = np.random.default_rng(seed)
    mask = (np.cumsum(rng.random(15_000) < 0.4**seed / 2) % 2).astype(np.uint8).reshape(100, 150).T
    rle = coco_mask.encode(np.asfortranarray(mask))
    write_coco(tmp_path / "result.json", segmentations=[rle | {"counts": rle["counts"].decode()}])
    write_file(tmp_path / "a.jpg")
    np.testing.assert_array_equal(read_masks(tmp_path)["a.jpg"], mask * 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"segmentations": [[]]}, "no segmentation"),
        ({"segmentations": [BELT_RLE | {"counts": [5, 5]}]}, "does not cover the 100x150 image"),
        ({"segmentations": [BELT_RLE | {"counts": "55"}]}, "does not cover the 100x150 image"),
        ({"segmentations": [[[0, 0, 1e9, 0, 5, 5]]]}, "far outside"),
        ({"categories": [{"id": 7, "name": "hat"}]}, "category_id=2"),
        ({"images": [{"id": 1, "file_name": "a.jpg", "width": 10**6, "height": 10**6}]}, "is not within"),
        ({"categories": [{"id": 1, "name": None}]}, "whose name is None"),
        ({"images": [{"id": 1, "width": 100}]}, "invalid COCO field"),
    ],
)
def test_invalid_file_is_rejected_with_the_cause(tmp_path, overrides, message):
    write_coco(tmp_path / "result.json", **overrides)
    write_file(tmp_path / "a.jpg")
    with pytest.raises(EgparseError, match=rf"result\.json.*{message}"):
        read_masks(tmp_path)
