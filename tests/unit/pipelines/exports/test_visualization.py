import numpy as np
import pytest
from PIL import Image

from egmodel.data.synthetic import generate_sample
from egmodel.errors import EgparseError
from pipelines import cutout, decode_mask, label_map, overlay
from tests.fixtures.tables import read_table


def test_label_map_overlay_and_cutout_match_the_table_rows(output):
    all_items = read_table(output, "items")
    items = all_items[all_items.image_id == "a.jpg"]
    image_row = read_table(output, "images").set_index("image_id").loc["a.jpg"]
    pixels = np.asarray(Image.open(image_row.uri))

    labels = label_map(items)
    assert np.bincount(labels.ravel())[items.label_id].tolist() == items.area_px.tolist()

    is_modified = (np.asarray(overlay(image_row, items)) != pixels).any(axis=2)
    assert (is_modified == (labels > 0)).mean() > 0.99

    item = items.iloc[0]
    assert decode_mask(item["mask"]).sum() == item.area_px
    _, exact_mask = generate_sample(0, pixels.shape[1::-1])
    foreground_cutout = cutout(image_row.uri, items)
    assert np.asarray(foreground_cutout)[..., 3].sum() / 255 == pytest.approx((exact_mask > 0).sum(), rel=0.1)
    assert cutout(image_row, item, image_items=items).height < foreground_cutout.height

    with pytest.raises(EgparseError, match="several images"):
        label_map(all_items)


def test_label_map_without_items_requires_a_shape():
    assert label_map([], (2, 3)).tolist() == [[0, 0, 0], [0, 0, 0]]
    with pytest.raises(EgparseError, match="Pass shape="):
        label_map([])


def test_cutout_rejects_an_image_of_another_size():
    item = {"mask": {"size": [3, 2], "counts": "06"}}
    with pytest.raises(EgparseError, match="image is 3x2 pixels, but its mask is 2x3"):
        cutout(Image.new("RGB", (3, 2)), item)
