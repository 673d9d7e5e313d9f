"""Evaluates bilinearly upsampled logits without materializing them at full resolution.

In this module, `logits` has the shape (N, grid height, grid width, classes), and all computation
runs on its device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from egmodel.postprocessing.batched_rle import BatchedRunLengthMap, ColumnIndex
from egmodel.postprocessing.regions import Regions

# Prevents a division by zero where two classes have equal logits.
_MIN_LOGIT_MARGIN = 1e-9


def upsample_argmax(logits: Tensor, column_index: ColumnIndex) -> BatchedRunLengthMap:
    """Compute the class of each full-resolution pixel, directly as runs.

    Interpolation is linear, so a class that is the argmax at two adjacent grid points is the argmax
    everywhere between them. If the two differ, the boundary is where their logits are equal, which
    has a closed-form solution. This is applied along x to get a label for each output column and
    grid row, and then along y to get the first row of each run.

    The result differs from the argmax of upsampled logits only where a class is the argmax between
    two grid points but at neither of them.

    Args:
        logits: (N, grid height, grid width, classes).
        column_index: The full-resolution sizes of the N images.
    """
    _, grid_height, grid_width, class_count = logits.shape
    left, right, right_weights = _get_interpolation_indices(column_index.x, column_index.width, grid_width)
    # The grid columns on both sides of each output column, counted across the batch: (2, columns)
    grid_columns = torch.stack([left, right]) + column_index.image_index * grid_width
    column_major_logits = logits.transpose(1, 2).contiguous()  # (N, grid width, grid height, classes)

    def compute_logit_margin(columns: Tensor, grid_rows: Tensor, labels: Tensor, others: Tensor) -> Tensor:
        """Return the logit of `labels` minus that of `others`, interpolated along x."""
        offsets = (grid_columns[:, columns] * grid_height + grid_rows) * class_count
        margins = column_major_logits.take(offsets + labels) - column_major_logits.take(offsets + others)
        return torch.lerp(margins[0], margins[1], right_weights[columns])

    # Along x: where the grid points on the left and on the right disagree, compare their two classes.
    grid_labels = column_major_logits.max(dim=3).indices.byte().flatten(0, 1)
    labels, neighbor_labels = grid_labels[grid_columns]  # each (columns, grid height)
    columns, grid_rows = (labels != neighbor_labels).nonzero(as_tuple=True)
    left_labels = labels[columns, grid_rows]
    right_labels = neighbor_labels[columns, grid_rows]
    left_margins = compute_logit_margin(columns, grid_rows, left_labels, right_labels)
    labels[columns, grid_rows] = torch.where(left_margins < 0, right_labels, left_labels)

    # Along y: a run starts at the top of each column and at each label change.
    is_run_start = labels != labels.roll(1, dims=1)
    is_run_start[:, 0] = True
    columns, grid_rows = is_run_start.nonzero(as_tuple=True)
    upper_rows = (grid_rows - 1).clamp(min=0)
    upper_labels = labels[columns, upper_rows]
    lower_labels = labels[columns, grid_rows]
    upper_margins = compute_logit_margin(columns, upper_rows, upper_labels, lower_labels)
    lower_margins = compute_logit_margin(columns, grid_rows, lower_labels, upper_labels)
    upper_margins = upper_margins.clamp(min=_MIN_LOGIT_MARGIN)
    lower_margins = lower_margins.clamp(min=_MIN_LOGIT_MARGIN)

    # The two logits are equal at this fraction of the distance between the centers of the grid rows.
    crossing_fractions = upper_margins / (upper_margins + lower_margins)
    crossing_grid_y = grid_rows.double() + crossing_fractions - 0.5
    heights = column_index.height[columns]
    crossing_y = crossing_grid_y * (heights.double() / grid_height)
    tops = (crossing_y - 0.5).ceil().long()  # The first pixel whose center is at or below the crossing.
    tops = tops.minimum(heights) * (grid_rows > 0)

    # A run that contains no pixel center is empty. Removing it can leave adjacent runs with one label.
    label_map = BatchedRunLengthMap(column_index, columns, tops, lower_labels.long())
    label_map = label_map.select_runs(label_map.lengths > 0)
    return label_map.replace_labels(label_map.labels)


def sample_probabilities(logits: Tensor, regions: Regions, y: Tensor, x: Tensor) -> Tensor:
    """Estimate the mean class probabilities of each region from a sample of its pixels.

    Args:
        logits: (N, grid height, grid width, classes).
        regions: Regions of the N images.
        y: The full-resolution rows from `regions.sample_pixels`, (regions, samples).
        x: The corresponding columns, (regions, samples).

    Returns:
        The mean softmax of the interpolated logits, (regions, classes).
    """
    _, grid_height, grid_width, class_count = logits.shape
    top, bottom, bottom_weights = _get_interpolation_indices(y, regions.image_heights[:, None], grid_height)
    left, right, right_weights = _get_interpolation_indices(x, regions.image_widths[:, None], grid_width)
    first_grid_rows = regions.image_indices[:, None] * grid_height
    top_offsets = (first_grid_rows + top) * grid_width
    bottom_offsets = (first_grid_rows + bottom) * grid_width

    # The four grid points around each sample, and their weights: (regions, samples, 4)
    corner_indices = torch.stack(
        [offsets + column for offsets in (top_offsets, bottom_offsets) for column in (left, right)], dim=2
    )
    y_weights = (1 - bottom_weights, bottom_weights)
    x_weights = (1 - right_weights, right_weights)
    corner_weights = torch.stack(
        [y_weight * x_weight for y_weight in y_weights for x_weight in x_weights], dim=2
    )

    # `embedding_bag` gathers rows and computes their weighted sum in one kernel.
    sampled_logits = F.embedding_bag(
        corner_indices.view(-1, 4),
        logits.flatten(0, 2),
        mode="sum",
        per_sample_weights=corner_weights.view(-1, 4),
    )
    sampled_logits = sampled_logits.view(*y.shape, class_count).mT.contiguous()  # (regions, classes, samples)
    return sampled_logits.softmax(dim=1).mean(dim=2)


def _get_interpolation_indices(
    coordinates: Tensor, image_lengths: Tensor, grid_length: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Map pixel coordinates on one axis to the grid, as `F.interpolate(align_corners=False)` does.

    Returns:
        The grid index before each pixel, the grid index after it, and the weight of the latter.
    """
    positions = (coordinates.double() + 0.5) * (grid_length / image_lengths.double()) - 0.5
    positions = positions.clamp(0, grid_length - 1)
    previous_indices = positions.long()
    next_indices = (previous_indices + 1).clamp(max=grid_length - 1)
    return previous_indices, next_indices, (positions - previous_indices).float()
