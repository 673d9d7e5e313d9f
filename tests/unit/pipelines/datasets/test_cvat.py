import numpy as np
import pytest
from PIL import Image

from egmodel.errors import EgparseError
from pipelines.datasets.factory import open_dataset
from tests.fixtures.datasets import make_jpeg
from tests.unit.pipelines.datasets.masks import read_masks

LABEL_MAP = "# label:color_rgb:parts:actions\nDress:250,50,83::\nbackground:0,0,0::\nrain coat:51,221,255::\n"
COLORS = np.array([(0, 0, 0), (250, 50, 83), (51, 221, 255)], np.uint8)
EXPECTED_MASK = np.arange(3, dtype=np.uint8).repeat(50)[:, None].repeat(100, axis=1)
MASK_IMAGES = {
    "rgb": Image.fromarray(COLORS[EXPECTED_MASK]),
    "palette": Image.fromarray(COLORS[EXPECTED_MASK]).quantize(),
    "label positions": Image.fromarray(np.array([1, 0, 2], np.uint8)[EXPECTED_MASK]),
}


def write_export(directory, mask_image=MASK_IMAGES["rgb"], label_map=LABEL_MAP):
    for name in ("SegmentationClass", "JPEGImages", "ImageSets/Segmentation"):
        (directory / name).mkdir(parents=True)
    (directory / "labelmap.txt").write_text(label_map)
    (directory / "ImageSets/Segmentation/Validation.txt").write_text('"look 1"\n')
    (directory / "JPEGImages/look 1.JPG").write_bytes(make_jpeg(0))
    mask_image.save(directory / "SegmentationClass/look 1.png")
    return directory


@pytest.mark.parametrize("name", MASK_IMAGES)
def test_mask_is_decoded_by_the_label_map(tmp_path, name):
    np.testing.assert_equal(read_masks(write_export(tmp_path, MASK_IMAGES[name])), {"look 1": EXPECTED_MASK})


def test_export_without_images_needs_the_images_option(tmp_path):
    export = write_export(tmp_path / "export")
    (export / "JPEGImages").rename(tmp_path / "catalog")
    with pytest.raises(EgparseError, match=r"look 1\.png has no image file.*--images"):
        read_masks(export)
    with open_dataset(str(export), str(tmp_path / "catalog")) as dataset:
        assert dataset.classes == ("background", "dress", "rain coat")
        assert [sample.id for sample in dataset.iter_samples(dataset.get_records("val"))] == ["look 1"]


@pytest.mark.parametrize(
    ("label_map", "message"),
    [
        ("dress:250,50,83::", "#33ddff, which 0 labels have"),
        (LABEL_MAP + "hat:250,50,83::", "#fa3253, which 2 labels have"),
        ("dress:red::", "has the line 'dress:red::'"),
    ],
)
def test_missing_or_shared_color_is_rejected(tmp_path, label_map, message):
    with pytest.raises(EgparseError, match=message):
        read_masks(write_export(tmp_path, label_map=label_map))
