import numpy as np
import pytest
from PIL import Image

from egmodel.data.synthetic import generate_sample
from egmodel.errors import EgparseError
from tests.fixtures.datasets import write_dataset
from tests.unit.pipelines.datasets.masks import read_masks

MASK_CONVERSIONS = {
    "rgba": lambda mask: mask.convert("RGBA"),
    "reordered palette": lambda mask: mask.convert("RGB").quantize(),
    "grayscale": lambda mask: Image.fromarray(np.asarray(mask)),
    "grayscale as rgb": lambda mask: Image.fromarray(np.asarray(mask)).convert("RGB"),
}


def test_one_error_lists_every_invalid_file(tmp_path):
    write_dataset(tmp_path, 6)
    (tmp_path / "splits").rename(tmp_path / "unused")
    (tmp_path / "images/0.jpg").unlink()
    Image.new("L", (5, 5)).save(tmp_path / "masks/1.jpg.png")
    Image.new("L", (100, 150), 99).save(tmp_path / "masks/2.jpg.png")
    (tmp_path / "masks/3.jpg.png").unlink()
    (tmp_path / "images/4.jpg").write_bytes(b"")
    with pytest.raises(EgparseError) as raised:
        read_masks(tmp_path)
    for expected in (
        "0.jpg.png matches 0",
        "1.jpg.png is 5x5",
        "2.jpg.png has the class id 99",
        "3.jpg has no mask",
        "4.jpg: the file is empty",
    ):
        assert expected in str(raised.value)


@pytest.mark.parametrize("conversion", MASK_CONVERSIONS)
def test_mask_decodes_equally_in_every_png_mode(tmp_path, conversion):
    write_dataset(tmp_path, 3)
    path = tmp_path / "masks/0.jpg.png"
    MASK_CONVERSIONS[conversion](Image.open(path)).save(path)
    _, expected = generate_sample(0, (100, 150))
    np.testing.assert_equal(read_masks(tmp_path)["0.jpg"], expected)


@pytest.mark.parametrize("text", ["", "background\n", "coat\ndress\n", "background\ncoat\ncoat\n"])
def test_invalid_labels_file_is_rejected(tmp_path, text):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(EgparseError, match="must list `background` first"):
        read_masks(tmp_path)
