"""Measures the subject, background and framing of each image of a batch.

Items are measured exactly. The background, and a subject without a label, are measured at the cell
centers of a square grid over the image, so the cost does not depend on the image size.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from egmodel.classes import BACKGROUND_INDEX
from egmodel.postprocessing.batched_rle import BatchedRunLengthMap
from egmodel.postprocessing.persons import HEAD_CLASSES
from egmodel.results import ImageChecks, Item, ShotType

GRID_SIZE = 128
EDGES = ("top", "bottom", "left", "right")

# Differences from the background color, as the largest over the three 8-bit channels.
MAX_BACKGROUND_DIFFERENCE = 12
MIN_SUBJECT_DIFFERENCE = 20
# The fraction of the border outside the items that has the background color, if the background is uniform.
MIN_UNIFORM_BORDER_FRACTION = 0.85
# In an image of a person, the background is not uniform if unlabelled pixels of other colors exceed this
# fraction of the image, as in a street scene with a white frame.
MAX_UNLABELLED_FRACTION = 0.2
# A grid row or column with fewer subject cells contains only dust or compression artifacts.
MIN_SUBJECT_CELL_COUNT = 2
# Footwear counts as feet if its `Item.y_in_figure` exceeds this. Otherwise it is carried or mislabelled.
MIN_FEET_POSITION = 0.75


def compute_image_checks(
    label_map: BatchedRunLengthMap,
    opaque_map: BatchedRunLengthMap | None,
    pixels: Tensor,
    items_by_image: Sequence[Sequence[Item]],
    person_counts: Sequence[int],
) -> list[ImageChecks]:
    """Return the checks of each image.

    Args:
        label_map: The final labels of the batch.
        opaque_map: 1 for opaque and 0 for transparent pixels. None if all images are fully opaque.
        pixels: The uint8 RGB model input, (N, H, W, 3).
        items_by_image: The items of `label_map`.
        person_counts: The result of `count_persons`.
    """
    sizes = label_map.column_index.sizes
    cell_centers = 2 * torch.arange(GRID_SIZE, device=pixels.device) + 1  # in half cells
    size_tensor = torch.tensor(sizes, device=pixels.device)
    y, x = (size_tensor.T[:, :, None] * cell_centers // (2 * GRID_SIZE)).unbind()  # each (N, GRID_SIZE)
    is_item = (label_map.sample_labels(y, x) != BACKGROUND_INDEX).contiguous()  # (N, rows, columns)
    colors = pixels.index_select(1, cell_centers * pixels.shape[1] // (2 * GRID_SIZE)).permute(0, 3, 1, 2)
    colors = colors[..., cell_centers * pixels.shape[2] // (2 * GRID_SIZE)]
    colors = colors.to(torch.int16, memory_format=torch.contiguous_format)  # (N, 3, rows, columns)

    # The background color is the median of the border outside the items, or else of the whole border.
    is_background_border = ~_get_border(is_item).flatten(1)
    has_background_border = is_background_border.any(dim=1)
    is_ignored = ~is_background_border & has_background_border[:, None]
    border_colors = _get_border(colors).flatten(2).float().masked_fill(is_ignored[:, None], torch.nan)
    background_colors = border_colors.nanmedian(dim=2).values.short()
    differences = (colors - background_colors[:, :, None, None]).abs_().amax(dim=1)

    is_plain_border = is_background_border & (
        _get_border(differences).flatten(1) <= MAX_BACKGROUND_DIFFERENCE
    )
    is_uniform = is_plain_border.sum(dim=1) > MIN_UNIFORM_BORDER_FRACTION * is_background_border.sum(dim=1)
    is_distinct = differences >= MIN_SUBJECT_DIFFERENCE
    if opaque_map is not None:
        # On a transparent background, the subject is whatever is opaque, even if it is white.
        is_opaque = opaque_map.sample_labels(y, x) == 1
        is_transparent_border = ~_get_border(is_opaque).flatten(1)
        is_cutout = is_transparent_border.sum(dim=1) > MIN_UNIFORM_BORDER_FRACTION * is_background_border.sum(
            dim=1
        )
        is_distinct = torch.where(is_cutout[:, None, None], is_opaque, is_distinct)
    is_unlabelled = is_distinct & ~is_item
    has_person = torch.tensor(person_counts, device=pixels.device) > 0
    is_uniform &= ~has_person | (is_unlabelled.sum(dim=(1, 2)) <= MAX_UNLABELLED_FRACTION * GRID_SIZE**2)
    is_unlabelled &= is_uniform[:, None, None]

    is_cropped = _get_border(is_item | is_unlabelled).sum(dim=2) >= MIN_SUBJECT_CELL_COUNT
    cell_counts = torch.stack([is_unlabelled.sum(dim=2), is_unlabelled.sum(dim=1)], dim=1)
    return [
        _build_checks(*arguments)
        for arguments in zip(
            sizes,
            items_by_image,
            person_counts,
            cell_counts.cpu().numpy(),
            is_cropped.tolist(),
            background_colors.tolist(),
            is_uniform.tolist(),
            strict=True,
        )
    ]


def _get_border(grid: Tensor) -> Tensor:
    """Return the outermost cells of (..., rows, columns) in the order of `EDGES`, (..., 4, cells)."""
    return torch.stack([grid[..., 0, :], grid[..., -1, :], grid[..., 0], grid[..., -1]], dim=-2)


def _build_checks(
    size: tuple[int, int],
    items: Sequence[Item],
    person_count: int,
    cell_counts: np.ndarray,
    is_cropped: Sequence[bool],
    background_color: Sequence[int],
    is_uniform: bool,
) -> ImageChecks:
    """Combine the items of an image with its unlabelled subject cells, counted by row and by column."""
    height, width = size
    boxes = [(item.x_min, item.y_min, item.x_max, item.y_max) for item in items]
    subject_frac = sum((item.area_frac for item in items), 0.0)
    rows, columns = (np.flatnonzero(counts >= MIN_SUBJECT_CELL_COUNT).tolist() for counts in cell_counts)
    if rows and columns:
        minima = columns[0] * width // GRID_SIZE, rows[0] * height // GRID_SIZE
        maxima = -(-(columns[-1] + 1) * width // GRID_SIZE), -(-(rows[-1] + 1) * height // GRID_SIZE)  # ceil
        boxes.append((*minima, *maxima))
        subject_frac += int(cell_counts[0].sum()) / GRID_SIZE**2

    cropped_edges = [edge for edge, is_touched in zip(EDGES, is_cropped, strict=True) if is_touched and boxes]
    # Trousers that are cropped at the waist and end in shoes are worn, although no skin is visible.
    if "top" in cropped_edges and _has_feet(items) and any(item.label_group == "bottom" for item in items):
        person_count = max(person_count, 1)
    shot_type: ShotType = "product_only" if boxes else "empty"
    if person_count:
        shot_type = _classify_framing(items, cropped_edges)
    return ImageChecks(
        subject_frac=min(subject_frac, 1.0),
        subject_x_min=min((box[0] for box in boxes), default=None),
        subject_y_min=min((box[1] for box in boxes), default=None),
        subject_x_max=max((box[2] for box in boxes), default=None),
        subject_y_max=max((box[3] for box in boxes), default=None),
        cropped_edges=",".join(cropped_edges),
        background_hex=f"#{bytes(background_color).hex()}",
        is_background_uniform=is_uniform,
        shot_type=shot_type,
        person_count=person_count,
    )


def _classify_framing(items: Sequence[Item], cropped_edges: Sequence[str]) -> ShotType:
    """Return the part of the body that an image of a person shows."""

    def sum_areas(*groups: str) -> int:
        return sum(item.area_px for item in items if item.label_group in groups)

    has_head = any(item.label in (*HEAD_CLASSES, "hat") and item.y_in_figure < 0.5 for item in items)
    lower_area = sum_areas("bottom", "hosiery", "footwear")
    if not has_head and lower_area > sum_areas("top", "outerwear", "dress"):
        return "lower_body"
    # Bare feet, and feet under a long hem, end above the bottom edge.
    has_uncropped_legs = "bottom" not in cropped_edges and lower_area + sum_areas("dress") > 0
    return "full_body" if _has_feet(items) or has_uncropped_legs else "upper_body"


def _has_feet(items: Sequence[Item]) -> bool:
    return any(item.label_group == "footwear" and item.y_in_figure > MIN_FEET_POSITION for item in items)
