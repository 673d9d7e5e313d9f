"""A run-length encoded label map. Its size grows with the length of class boundaries, not with the area."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class RunLengthMap:
    """A label map as vertical runs in column-major order, as in COCO RLE. Each run lies in one column.

    Attributes:
        height: The height of the label map.
        width: The width of the label map.
        starts: The offset `x * height + y` of the first pixel of each run, ascending.
        labels: The uint8 label of each run.
    """

    height: int
    width: int
    starts: np.ndarray
    labels: np.ndarray

    @classmethod
    def from_array(cls, label_map: np.ndarray) -> Self:
        """Encode a (height, width) array of booleans or uint8 labels."""
        height, width = label_map.shape
        is_run_start = np.ones(label_map.shape, bool)
        np.not_equal(label_map[1:], label_map[:-1], out=is_run_start[1:])
        y, x = np.divmod(np.flatnonzero(is_run_start), width)
        starts = np.sort(x * height + y)
        labels = label_map[starts % height, starts // height]
        return cls(height, width, starts, labels.astype(np.uint8))

    @classmethod
    def ones(cls, height: int, width: int) -> Self:
        """Return a map in which every pixel has label 1."""
        return cls(height, width, np.arange(width) * height, np.ones(width, np.uint8))

    def to_array(self) -> np.ndarray:
        """Decode to a uint8 (height, width) array."""
        lengths = np.diff(self.starts, append=self.height * self.width)
        columns = np.repeat(self.labels, lengths).reshape(self.width, self.height)
        return np.ascontiguousarray(columns.T)
