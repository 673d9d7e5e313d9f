"""Reads a dataset in a form that tests can compare."""

import numpy as np

from pipelines.datasets.factory import open_dataset


def read_masks(url, *, for_training=False):
    """Return the mask of each sample, by id."""
    with open_dataset(str(url)) as dataset:
        samples = dataset.iter_samples(dataset.records, for_training=for_training)
        return {sample.id: np.asarray(sample.open_mask()) for sample in samples}
