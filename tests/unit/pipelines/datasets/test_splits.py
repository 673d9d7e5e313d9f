import pytest

from egmodel.errors import EgparseError
from pipelines.datasets.base import SPLITS
from pipelines.datasets.splits import get_hash_split
from tests.fixtures.datasets import write_dataset
from tests.unit.pipelines.datasets.masks import read_masks


def test_hash_split_is_78_2_20_and_stable():
    splits = [get_hash_split(str(number)) for number in range(20_000)]
    percentages = [100 * splits.count(split) / len(splits) for split in SPLITS]
    assert percentages == pytest.approx([78, 2, 20], abs=0.7)
    assert [splits.index(split) for split in SPLITS] == [0, 38, 5]


def test_image_in_two_splits_is_rejected(tmp_path):
    write_dataset(tmp_path, 3)
    (tmp_path / "splits/test.txt").write_text("0.jpg\n")
    with pytest.raises(EgparseError, match="also in train"):
        read_masks(tmp_path)
