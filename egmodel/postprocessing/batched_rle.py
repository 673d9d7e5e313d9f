"""Run-length encoded label maps for a batch of images, as tensors on any device.

The images are concatenated horizontally, so one sorted sequence of vertical runs describes the
whole batch, and each operation is vectorized over images of different sizes. A "column" is an index
into that concatenation, while "x" is a coordinate within one image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from egmodel.data.rle import RunLengthMap

# The position of a pixel is `column * COLUMN_STRIDE + y`. The stride exceeds every image height.
COLUMN_STRIDE = 1 << 32


class ColumnIndex:
    """Lookup tables from a column of the concatenated batch to its image.

    Args:
        sizes: The (height, width) of each image.
        device: The device of the tables.

    Attributes:
        offsets: The first column of each image, followed by the total column count.
        image_index: The index of each column's image, (columns,).
        x: The coordinate of each column in its image, (columns,).
        height: The height of each column's image, (columns,).
        width: The width of each column's image, (columns,).
    """

    def __init__(self, sizes: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.sizes = sizes
        heights, widths = np.transpose(sizes)
        self.offsets = np.cumsum([0, *widths])
        image_index = np.repeat(np.arange(len(sizes)), widths)
        x = np.arange(len(image_index)) - self.offsets[image_index]
        tables = np.stack([image_index, x, heights[image_index], widths[image_index]])
        self.image_index, self.x, self.height, self.width = torch.from_numpy(tables).to(device)


@dataclass(frozen=True)
class BatchedRunLengthMap:
    """Vertical runs that cover every pixel of a batch, sorted by column and then by row.

    Attributes:
        column_index: Maps columns to images.
        columns: The column of each run, (runs,).
        tops: The first row of each run, (runs,).
        labels: The label of each run, (runs,).
    """

    column_index: ColumnIndex
    columns: Tensor
    tops: Tensor
    labels: Tensor

    @classmethod
    def from_maps(cls, maps: Sequence[RunLengthMap], column_index: ColumnIndex) -> "BatchedRunLengthMap":
        """Concatenate one map for each image of `column_index`, on its device."""
        tables = []
        for label_map, offset in zip(maps, column_index.offsets[:-1], strict=True):
            x, tops = np.divmod(label_map.starts, label_map.height)
            tables.append(np.stack([x + offset, tops, label_map.labels]))
        return cls(column_index, *torch.from_numpy(np.hstack(tables)).to(column_index.x.device))

    def to_maps(self) -> list[RunLengthMap]:
        """Copy the runs to the host and return one map for each image."""
        device_starts = self.column_index.x[self.columns] * self.column_index.height[self.columns] + self.tops
        columns, starts, labels = torch.stack([self.columns, device_starts, self.labels]).cpu().numpy()
        run_offsets = np.searchsorted(columns, self.column_index.offsets)
        return [
            RunLengthMap(height, width, starts[begin:end].copy(), labels[begin:end].astype(np.uint8))
            for (height, width), (begin, end) in zip(
                self.column_index.sizes, pairwise(run_offsets), strict=True
            )
        ]

    @cached_property
    def positions(self) -> Tensor:
        """The position of the first pixel of each run, ascending."""
        return self.columns * COLUMN_STRIDE + self.tops

    @cached_property
    def bottoms(self) -> Tensor:
        """The exclusive end row of each run."""
        distances_to_next = self.positions.diff(append=self.positions[-1:] + COLUMN_STRIDE)
        # For the last run of a column, the distance exceeds the image height.
        return torch.minimum(self.tops + distances_to_next, self.column_index.height[self.columns])

    @cached_property
    def lengths(self) -> Tensor:
        """The pixel count of each run."""
        return self.bottoms - self.tops

    def find_runs(self, positions: Tensor) -> Tensor:
        """Return the index of the run that contains each of `positions`."""
        return torch.searchsorted(self.positions, positions, right=True) - 1

    def sample_labels(self, y: Tensor, x: Tensor) -> Tensor:
        """Return the labels at `y` (N, rows) by `x` (N, columns) of each image, (N, rows, columns)."""
        columns = x + torch.from_numpy(self.column_index.offsets[:-1, None]).to(x.device)
        # Positions in column-major order are ascending, which makes the binary search cache-friendly.
        return self.labels.take(self.find_runs(columns[:, :, None] * COLUMN_STRIDE + y[:, None])).mT

    def select_runs(self, is_selected: Tensor) -> "BatchedRunLengthMap":
        """Keep the runs where `is_selected` is true. A removed run becomes part of the run above it."""
        (indices,) = is_selected.nonzero(as_tuple=True)
        return BatchedRunLengthMap(
            self.column_index, self.columns[indices], self.tops[indices], self.labels[indices]
        )

    def replace_labels(self, labels: Tensor) -> "BatchedRunLengthMap":
        """Assign one new label to each run, and merge consecutive runs of a column with equal labels."""
        is_run_start = (self.tops == 0) | (labels != labels.roll(1))
        unmerged_map = BatchedRunLengthMap(self.column_index, self.columns, self.tops, labels)
        return unmerged_map.select_runs(is_run_start)

    def apply_mask(self, mask: "BatchedRunLengthMap") -> "BatchedRunLengthMap":
        """Return a map that has these labels where `mask` is 1, and label 0 where `mask` is 0."""
        positions = torch.cat([self.positions, mask.positions]).unique()
        labels = self.labels[self.find_runs(positions)] * mask.labels[mask.find_runs(positions)]
        columns = positions // COLUMN_STRIDE
        tops = positions % COLUMN_STRIDE
        return BatchedRunLengthMap(self.column_index, columns, tops, labels).replace_labels(labels)

    def label_components(self) -> tuple[Tensor, Tensor]:
        """Find the 8-connected components of equal label, without decoding to pixels.

        The runs are the nodes of a graph with an edge between each two adjacent runs. The edges
        between equal labels define the components, and the other edges say which components touch.

        Returns:
            The component id of each run, (runs,), numbered from 0 in order of first occurrence.
            The ids of adjacent components, (2, pairs), with duplicates.
        """
        edges = self._find_adjacent_runs()
        edge_labels = self.labels.take(edges)
        has_equal_labels = edge_labels[0] == edge_labels[1]
        component_ids = _find_connected_components(len(self.labels), edges[:, has_equal_labels])
        return component_ids, component_ids.take(edges[:, ~has_equal_labels])

    def _find_adjacent_runs(self) -> Tensor:
        """Return each pair of 8-adjacent runs once, as run indices, (2, pairs)."""
        # In the next column, a run touches the consecutive runs that cover rows `top - 1` to `bottom`.
        next_column_positions = (self.columns + 1) * COLUMN_STRIDE
        first_neighbors = self.find_runs(next_column_positions + (self.tops - 1).clamp(min=0))
        last_neighbors = self.find_runs(next_column_positions + self.bottoms)
        has_next_column = (self.column_index.x < self.column_index.width - 1)[self.columns]
        neighbor_counts = (last_neighbors - first_neighbors + 1) * has_next_column

        # Expand each range of neighbors to one pair per neighbor.
        left_runs = torch.repeat_interleave(neighbor_counts)
        first_pair_indices = neighbor_counts.cumsum(0) - neighbor_counts
        pair_indices = torch.arange(len(left_runs), device=left_runs.device)
        right_runs = pair_indices + (first_neighbors - first_pair_indices)[left_runs]

        # In its own column, a run that does not start at row 0 touches the previous run.
        (lower_runs,) = self.tops.nonzero(as_tuple=True)
        upper_runs = lower_runs - 1
        return torch.stack([torch.cat([left_runs, upper_runs]), torch.cat([right_runs, lower_runs])])


def _find_connected_components(node_count: int, edges: Tensor) -> Tensor:
    """Label the connected components of an undirected graph with a vectorized union-find.

    Each iteration attaches every root to the smallest root that it shares an edge with, compresses
    all paths by pointer jumping, and drops the edges within a tree. At the end, the root of each
    component is its smallest node.

    Args:
        node_count: The number of nodes.
        edges: Node indices, (2, edges).

    Returns:
        The component id of each node, numbered from 0 in order of first occurrence.
    """
    nodes = torch.arange(node_count, device=edges.device)
    roots = nodes
    while edge_count := edges.shape[1]:
        roots = roots.scatter_reduce(0, torch.maximum(*edges), torch.minimum(*edges), "amin")
        for _ in range(edge_count.bit_length()):  # Each jump halves the longest path to a root.
            roots = roots.take(roots)
        edges = roots.take(edges)
        edges = edges[:, edges[0] != edges[1]]
    component_id_by_root = (roots == nodes).cumsum(0) - 1
    return component_id_by_root[roots]
