"""Masks as other tools save them. Each is compared with the class ids that it encodes."""

import numpy as np
import pytest
from PIL import Image

from egmodel.errors import EgparseError
from pipelines.datasets.palette import PALETTE
from tests.fixtures.datasets import make_jpeg
from tests.unit.pipelines.datasets.masks import read_masks

BLACK, WHITE, RED = (0, 0, 0), (255, 255, 255), (200, 0, 0)


def make_stripes(*values, dtype=np.uint8):
    """Return a 150x100 array with one horizontal stripe for each value, which may be a tuple."""
    return np.array(values, dtype)[np.arange(150) * len(values) // 150][:, None].repeat(100, axis=1)


def make_image(*values):
    return Image.fromarray(make_stripes(*values))


def make_palette_image(indices, palette, **info):
    image = make_image(*indices)
    image.putpalette(np.array(palette, np.uint8).tobytes())
    image.info.update(info)
    return image


def write_masks(directory, class_count, images):
    for name in ("images", "masks"):
        (directory / name).mkdir()
    (directory / "labels.txt").write_text("\n".join(["background", "hat", "dress", "shoe"][:class_count]))
    for index, image in enumerate(images):
        (directory / f"images/{index}.jpg").write_bytes(make_jpeg(0))
        image.save(directory / f"masks/{index}.png")
    return directory


# The class count, the masks of the dataset, and the expected stripes of the first mask.
VALID_DATASETS = {
    "optimized gray": (4, [make_palette_image([0, 1, 2], [BLACK, (2, 2, 2), (3, 3, 3)])], [0, 2, 3]),
    "optimized gray with ignored": (4, [make_palette_image([0, 1], [WHITE, (2, 2, 2)])], [255, 2]),
    "0/255": (2, [make_image(0, 255), make_image(0)], [0, 1]),
    "0/255 as rgb": (2, [make_image(BLACK, WHITE)], [0, 1]),
    "0/65535": (2, [Image.fromarray(make_stripes(0, 65535, dtype=np.uint16))], [0, 1]),
    "1 bit": (2, [make_image(0, 255).convert("1")], [0, 1]),
    "white index 1": (2, [make_palette_image([0, 1], [BLACK, WHITE])], [0, 1]),
    "white index 1 of 3": (3, [make_palette_image([0, 1], [BLACK, WHITE, RED])], [0, 1]),
    "white background": (3, [make_palette_image([0, 1], [WHITE, BLACK, RED])], [0, 1]),
    "display grays": (3, [make_palette_image([0, 2], [BLACK, (128, 128, 128), WHITE])], [0, 2]),
    "black alpha": (2, [make_image((*BLACK, 0), (*BLACK, 255))], [0, 1]),
    "soft red alpha": (2, [make_image((*BLACK, 0), (*RED, 90), (*RED, 200), (*RED, 255))], [0, 0, 1, 1]),
    "gray and alpha": (2, [make_image((255, 0), (255, 255))], [0, 1]),
    "optimized alpha": (2, [make_palette_image([0, 1], [BLACK, BLACK], transparency=1)], [1, 0]),
    "ids in alpha": (4, [make_image((*BLACK, 0), (*BLACK, 2), (*BLACK, 3))], [0, 2, 3]),
    "erased region": (4, [make_image((*PALETTE[2], 0), (*PALETTE[2], 255))], [0, 2]),
    "255 ignored elsewhere": (2, [make_image(0, 255), make_image(0, 1, 255)], [0, 255]),
    "255 in the export palette": (2, [make_palette_image([0, 255], PALETTE)], [0, 255]),
}
# The class count, the masks of the dataset, and the cause that the error gives for the first mask.
AMBIGUOUS_DATASETS = {
    "0/255 with 4 classes": (4, [make_image(0, 255)], "there are 4 classes"),
    "0/255 beside 0/1": (2, [make_image(0, 255), make_image(0, 1)], r"1\.png has the class id 1"),
    "white index 0": (2, [make_palette_image([0, 1], [WHITE, BLACK])], "either color may be the background"),
    "alpha with 4 classes": (4, [make_image((*BLACK, 0), (*BLACK, 255))], "in the alpha channel"),
    "optimized invalid id": (4, [make_palette_image([0, 1], [BLACK, (99, 99, 99)])], "the class id 99"),
}


@pytest.mark.parametrize("name", VALID_DATASETS)
def test_mask_decodes_to_expected_class_ids(tmp_path, name):
    class_count, images, expected_stripes = VALID_DATASETS[name]
    masks = read_masks(write_masks(tmp_path, class_count, images))
    np.testing.assert_array_equal(masks["0"], make_stripes(*expected_stripes))


@pytest.mark.parametrize("name", AMBIGUOUS_DATASETS)
def test_ambiguous_mask_is_rejected_with_file_and_cause(tmp_path, name):
    class_count, images, cause = AMBIGUOUS_DATASETS[name]
    with pytest.raises(EgparseError, match=rf"masks/0\.png .*{cause}"):
        read_masks(write_masks(tmp_path, class_count, images))
