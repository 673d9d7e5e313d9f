import numpy as np

from pipelines.datasets import ccp
from pipelines.datasets.base import SPLITS, DatasetFiles
from pipelines.datasets.factory import open_dataset
from pipelines.storage import resolve_path
from tests.fixtures.datasets import CCP_DIRECTORY, requires_ccp


@requires_ccp
def test_split_sizes_and_label_aliases_match_dataset_files():
    root = resolve_path(CCP_DIRECTORY)
    filenames = [name for name in root.list_files() if name != ccp.LABEL_MAP_FILENAME]
    without_label_map = ccp.read_dataset(DatasetFiles(root, filenames), "label_list.mat")
    with open_dataset(root.url) as dataset:
        assert [len(dataset.get_records(split)) for split in SPLITS] == [664, 40, 100]
        assert len(dataset.list_tagged_images()) == 1092  # of 1,094; two have no garment tag
        for expected, actual in zip(dataset.records[::8], without_label_map.records[::8], strict=True):
            np.testing.assert_array_equal(actual.read_mask(), expected.read_mask())
