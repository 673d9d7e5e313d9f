import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from scipy import ndimage
from scipy.special import softmax

from egmodel.config import PRESETS
from egmodel.data.rle import RunLengthMap
from egmodel.postprocessing.measurements import extract_items
from tests.fixtures.datasets import make_jpeg
from tests.unit.egmodel.postprocessing.references import seeds, side_lengths, upsample_logits

CONFIG = PRESETS["compact"]
batch_image_sizes = st.lists(st.tuples(side_lengths, side_lengths), min_size=1, max_size=3)


def make_random_batch(sizes, seed):
    """Return the `logits`, `pixels`, `sizes` and `opaque_masks` arguments of `extract_items`."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 8, (len(sizes), *rng.integers(1, 7, 2), len(CONFIG.classes))).astype(np.float32)
    is_all_background = rng.random(len(sizes)) < 0.2
    logits[is_all_background, ..., 0] = 99
    pixels = rng.integers(0, 256, (len(sizes), 8, 8, 3), np.uint8)
    opaque_masks = [
        RunLengthMap.from_array(rng.random(size) < 0.8) if rng.random() < 0.3 else None for size in sizes
    ]
    return torch.from_numpy(logits), torch.from_numpy(pixels), sizes, opaque_masks


def assert_items_match_label_map(result):
    height = len(result.label_map)
    foreground = result.label_map > 0
    foreground_rows = np.nonzero(foreground)[0]
    assert [item.label_id for item in result.items] == np.unique(result.label_map[foreground]).tolist()
    for item in result.items:
        mask = result.label_map == item.label_id
        expected_rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
        assert item.mask == {"size": expected_rle["size"], "counts": expected_rle["counts"].decode()}
        assert item.area_px == coco_mask.area(item.mask)
        box = [item.x_min, item.y_min, item.x_max - item.x_min, item.y_max - item.y_min]
        assert box == coco_mask.toBbox(item.mask).tolist()

        rows = np.nonzero(mask)[0]
        centroid_y = rows.mean() + 0.5
        assert item.area_frac == pytest.approx(mask.mean())
        assert item.area_share == pytest.approx(mask.sum() / foreground.sum())
        assert item.x_center == pytest.approx((np.nonzero(mask)[1].mean() + 0.5) / mask.shape[1])
        assert item.y_top == pytest.approx(rows.min() / height)
        assert item.y_center == pytest.approx(centroid_y / height)
        assert item.y_bottom == pytest.approx((rows.max() + 1) / height)
        foreground_height = np.ptp(foreground_rows) + 1
        assert item.y_in_figure == pytest.approx((centroid_y - foreground_rows.min()) / foreground_height)
        assert item.zone == ("upper", "middle", "lower")[np.bincount(3 * rows // height).argmax()]
        assert item.parts == ndimage.label(mask, np.ones((3, 3)))[1]


@given(batch_image_sizes, seeds)
def test_measurements_match_dense_reference(sizes, seed):
    logits, pixels, sizes, opaque_masks = make_random_batch(sizes, seed)
    results = extract_items(logits, pixels, sizes, opaque_masks, CONFIG)
    for result, image_logits, size, opaque_mask in zip(results, logits, sizes, opaque_masks, strict=True):
        assert_items_match_label_map(result)
        if opaque_mask is not None:
            assert not result.label_map[opaque_mask.to_array() == 0].any()
        probabilities = softmax(upsample_logits(image_logits, size), axis=2)
        for item in result.items:
            expected_confidence = probabilities[result.label_map == item.label_id, item.label_id].mean()
            assert item.confidence == pytest.approx(expected_confidence, abs=0.06)
            class_probabilities = probabilities[result.label_map == item.label_id].mean(axis=0)
            alternative_id = CONFIG.classes.index(item.alternative_label)
            assert alternative_id not in (0, item.label_id)
            highest_other = np.delete(class_probabilities, [0, item.label_id]).max()
            assert item.alternative_confidence == pytest.approx(highest_other, abs=0.06)
            assert item.alternative_confidence == pytest.approx(class_probabilities[alternative_id], abs=0.06)


@given(batch_image_sizes, seeds)
def test_result_does_not_depend_on_other_images_in_batch(sizes, seed):
    batch = make_random_batch(sizes, seed)
    single_image_batches = [[values[index : index + 1] for values in batch] for index in range(len(sizes))]
    expected = [extract_items(*single_image_batch, CONFIG)[0] for single_image_batch in single_image_batches]
    assert extract_items(*batch, CONFIG) == expected


def test_extract_items_creates_all_tensors_on_input_device():
    logits, pixels, sizes, opaque_masks = make_random_batch([(40, 30)] * 8, seed=0)
    assert any(opaque_masks)
    expected = extract_items(logits, pixels, sizes, opaque_masks, CONFIG)
    with torch.device("meta"):  # A tensor that is created without a device has no data, and fails on use.
        assert extract_items(logits, pixels, sizes, opaque_masks, CONFIG) == expected


@pytest.mark.parametrize("size", [(400, 600), (600, 400), (60, 90), (1, 1), (2000, 3), (2400, 3600)])
def test_parser_items_match_label_map(parser, size):
    can_generate_at_size = min(size) > 9 and max(size) < 999
    image = make_jpeg(1, size) if can_generate_at_size else Image.open(io.BytesIO(make_jpeg(1))).resize(size)
    (result,) = parser.parse(image)
    assert result.label_map.shape == size[::-1]
    assert result.items or min(size) < 9
    assert_items_match_label_map(result)
