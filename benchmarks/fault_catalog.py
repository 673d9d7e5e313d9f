"""The images of the fault-injection benchmark, and their expected rows."""

import random
from collections import defaultdict

import pandas as pd

from egmodel import Parser
from tests.fixtures.datasets import make_jpeg

DISTINCT_IMAGE_COUNT = 40
COMPARED_COLUMNS = ["image_id", "label", "area_px"]

type ItemRows = list[tuple[str, int]]  # (label, area_px) of each item of one image


def group_rows_by_image(items: pd.DataFrame) -> dict[str, ItemRows]:
    rows_by_image = defaultdict(list)
    for image_id, label, area_px in items[COMPARED_COLUMNS].itertuples(index=False):
        rows_by_image[image_id].append((label, area_px))
    return rows_by_image


def build_images(model: str) -> tuple[list[bytes], list[ItemRows]]:
    """Return distinct image files and the rows that `model` gives for each."""
    images = [make_jpeg(seed) for seed in range(DISTINCT_IMAGE_COUNT)]
    results = Parser.load(model).parse(images)
    expected_rows = [[(item.label, item.area_px) for item in result.items] for result in results]
    assert all(expected_rows), "Every image must have items, so that lost rows are detectable."
    return images, expected_rows


def add_random_suffix(image: bytes, rng: random.Random) -> bytes:
    """Give a file a new content hash with the same pixels, so that it needs inference."""
    return image + rng.randbytes(8)
