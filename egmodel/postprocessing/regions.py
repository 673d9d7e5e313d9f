"""Groups of runs (connected components or items): reductions, pixel sampling and COCO RLE encoding."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from egmodel.postprocessing.batched_rle import BatchedRunLengthMap

_GOLDEN_RATIO_CONJUGATE = 0.618034

# COCO writes an integer as 5-bit digits, one ASCII character each.
_DIGIT_BITS = 5
_MAX_DIGIT_COUNT = 7
_DIGIT_MASK = 0x1F
_CONTINUATION_BIT = 0x20
_ASCII_OFFSET = 48


class Regions:
    """The runs of a batch, grouped by key. The regions are in ascending key order.

    Args:
        label_map: The runs.
        keys: An integer for each run. Runs with equal keys must have the same image and label.
        run_indices: The ascending indices of the runs to include. The default is all runs.

    Attributes with one value per included run, sorted by region, then x, then y:
        run_indices: The index of the run in `label_map`.
        region_ids: The index of the run's region.
        x, tops, bottoms, lengths: The extent of the run in its image. `bottoms` is exclusive.

    Attributes with one value per region:
        first_runs, last_runs: The inclusive range of the region in the per-run attributes.
        image_indices, image_heights, image_widths: The image that contains the region.
        labels: The label of the region.
        areas: The pixel count of the region.
    """

    def __init__(
        self, label_map: BatchedRunLengthMap, keys: Tensor, run_indices: Tensor | None = None
    ) -> None:
        if run_indices is not None:
            keys = keys[run_indices]
        sorted_keys, order = keys.sort(stable=True)
        self.run_indices = order if run_indices is None else run_indices[order]
        _, self.region_ids, run_counts = sorted_keys.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        self.last_runs = run_counts.cumsum(0) - 1
        self.first_runs = self.last_runs - run_counts + 1

        column_index = label_map.column_index
        columns = label_map.columns[self.run_indices]
        self.x = column_index.x[columns]
        self.tops = label_map.tops[self.run_indices]
        self.lengths = label_map.lengths[self.run_indices]
        self.bottoms = self.tops + self.lengths

        first_columns = columns[self.first_runs]
        self.image_indices = column_index.image_index[first_columns]
        self.image_heights = column_index.height[first_columns]
        self.image_widths = column_index.width[first_columns]
        self.labels = label_map.labels[self.run_indices[self.first_runs]]
        self.areas = self.sum_by_region(self.lengths)

    def __len__(self) -> int:
        return len(self.first_runs)

    def sum_by_region(self, values: Tensor) -> Tensor:
        """Reduce (runs, ...) to (regions, ...). Only integer sums are deterministic on a GPU."""
        sums = values.new_zeros(len(self), *values.shape[1:])
        return sums.index_add_(0, self.region_ids, values)

    def sample_pixels(self, sample_count: int) -> tuple[Tensor, Tensor]:
        """Select pixels of each region by deterministic stratified sampling.

        The pixels of a region, in column-major order, are divided into `sample_count` equal strata.
        The offset within a stratum follows the golden-ratio sequence, because a constant offset
        would alias with the column height.

        Returns:
            The y and the x coordinates, each (regions, sample_count).
        """
        strata = torch.arange(sample_count, dtype=torch.float64, device=self.x.device)
        fractions = (strata + strata * _GOLDEN_RATIO_CONJUGATE % 1) / sample_count
        # Pixel indices count through the runs of all regions.
        run_ends = self.lengths.cumsum(0)
        region_starts = run_ends[self.last_runs] - self.areas
        pixel_indices = region_starts[:, None] + (self.areas[:, None] * fractions).long()
        runs = torch.searchsorted(run_ends, pixel_indices, right=True)
        y = pixel_indices + (self.bottoms - run_ends).take(runs)
        return y, self.x.take(runs)

    def encode_coco_rle(self) -> list[str]:
        """Return the `counts` string of each region's mask, identical to that of pycocotools.

        COCO flattens a mask in column-major order and lists the lengths of its alternating runs of
        0s and 1s, starting with 0s. From the fourth on, a length is stored as its difference from
        the length two before it. All regions are encoded at once, on the device.
        """
        boundaries, region_ids = self._find_mask_boundaries()
        first_indices = torch.searchsorted(region_ids, region_ids)
        indices_in_region = torch.arange(len(boundaries), device=boundaries.device) - first_indices
        counts = boundaries - boundaries.roll(1) * (indices_in_region > 0)
        deltas = counts - counts.roll(2) * (indices_in_region > 2)

        text, delta_indices = _encode_coco_integers(deltas)
        text_ends = torch.bincount(region_ids[delta_indices]).cumsum(0).tolist()
        return [text[start:end] for start, end in pairwise([0, *text_ends])]

    def _find_mask_boundaries(self) -> tuple[Tensor, Tensor]:
        """Return the offset at which each COCO run ends in its flattened mask, and its region id."""
        mask_sizes = (self.image_heights * self.image_widths)[self.region_ids]
        starts = self.x * self.image_heights[self.region_ids] + self.tops
        ends = starts + self.lengths
        is_last_run = torch.zeros_like(self.region_ids, dtype=torch.bool).index_fill_(0, self.last_runs, True)

        # A run that ends at the bottom of a column and one that starts at the top of the next column
        # form a single COCO run, with no boundary between them.
        has_end_boundary = is_last_run | (ends != starts.roll(-1))
        has_start_boundary = has_end_boundary.roll(1)
        has_trailing_zeros = is_last_run & (ends < mask_sizes)

        candidates = torch.stack([starts, ends, mask_sizes], dim=1)  # (runs, 3)
        is_boundary = torch.stack([has_start_boundary, has_end_boundary, has_trailing_zeros], dim=1)
        runs, candidate_indices = is_boundary.nonzero(as_tuple=True)
        return candidates[runs, candidate_indices], self.region_ids[runs]


def _encode_coco_integers(values: Tensor) -> tuple[str, Tensor]:
    """Encode signed integers in COCO's variable-length format.

    A value is written in two's complement as 5-bit digits, least significant first, until the
    remainder fits in one signed digit. Every digit except the last has the continuation bit set.

    Returns:
        The concatenated text, and for each character the index of the value that it belongs to.
    """
    shifts = torch.arange(0, _MAX_DIGIT_COUNT * _DIGIT_BITS, _DIGIT_BITS, device=values.device)
    remainders = values[:, None] >> shifts  # (values, digits)
    has_next_digit = (remainders < -16) | (remainders > 15)
    is_written = F.pad(has_next_digit[:, :-1], (1, 0), value=True)
    digits = (remainders & _DIGIT_MASK) | (has_next_digit * _CONTINUATION_BIT)
    value_indices, digit_indices = is_written.nonzero(as_tuple=True)
    characters = (digits[value_indices, digit_indices] + _ASCII_OFFSET).byte()
    return characters.cpu().numpy().tobytes().decode(), value_indices
