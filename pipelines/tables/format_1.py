"""Converts rows of table format 1 to the current format, in memory and without the images.

`label_group` and `x_center` are computed from stored columns. The other new columns need pixels or
probabilities, and are null until the image is parsed again.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egmodel.classes import get_label_group
from pipelines.tables.schema import CHANGES_SCHEMA, ITEMS_SCHEMA, conform_rows

# For each computed column, the stored column from which it is computed.
SOURCE_COLUMNS = {"label_group": "label", "x_center": "mask"}
# The number of masks that are decoded at once. Decoding needs about 100 bytes per character.
MASK_BATCH_SIZE = 256


def get_stored_columns(columns: list[str]) -> list[str]:
    """Return the columns to request from a file of format 1, so that `upgrade_rows` can give `columns`."""
    # `image_id` preserves the row count if the file has none of the other columns.
    return list(dict.fromkeys(["image_id", *(SOURCE_COLUMNS.get(name, name) for name in columns)]))


def upgrade_rows(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Convert `items` or `images` rows of format 1 to `schema`, a subset of the table's current schema."""
    if "label_group" in schema.names:
        label_groups = [get_label_group(label) for label in rows["label"].to_pylist()]
        rows = rows.append_column("label_group", pa.array(label_groups, pa.string()))
    if "x_center" in schema.names:
        batches = rows.select(["mask"]).to_batches(MASK_BATCH_SIZE)
        x_centers = [compute_x_centers(batch["mask"]) for batch in batches if len(batch)]
        rows = rows.append_column("x_center", pa.chunked_array(x_centers, pa.float64()))
    return conform_rows(rows, schema)


def upgrade_changes(changes: pa.Table) -> pa.Table:
    """Convert the changes of a pending commit to `CHANGES_SCHEMA`, if they are of format 1."""
    if "content_hash" in changes.column_names:
        return changes
    item_lists = changes["items"].combine_chunks()
    items = upgrade_rows(pa.Table.from_struct_array(item_lists.flatten()), ITEMS_SCHEMA)
    item_counts = pc.list_value_length(item_lists).fill_null(0).to_numpy()
    offsets = np.concatenate([[0], item_counts.cumsum()]).astype(np.int32)
    upgraded_lists = pa.ListArray.from_arrays(offsets, items.to_struct_array().combine_chunks())
    return conform_rows(changes.drop_columns("items").append_column("items", upgraded_lists), CHANGES_SCHEMA)


def compute_x_centers(masks: pa.StructArray) -> np.ndarray:
    """Return `(mean column + 0.5) / width` of each COCO RLE mask, without expanding it to pixels."""
    heights, widths = masks.field("size").flatten().to_numpy().astype(np.int64).reshape(-1, 2).T
    run_lengths, first_runs = _decode_run_lengths(masks.field("counts").to_pylist())
    mask_indices, run_indices = _index_segments(first_runs, len(run_lengths))
    run_ends = _accumulate_segments(run_lengths, first_runs, mask_indices)
    run_heights = heights[mask_indices]

    def sum_columns_before(pixel_offsets: np.ndarray) -> np.ndarray:
        """Sum the column indices of the pixels before each offset. COCO's order is column-major."""
        columns, rows = np.divmod(pixel_offsets, run_heights)
        return run_heights * (columns * (columns - 1) // 2) + rows * columns

    is_foreground = run_indices % 2
    column_sums = sum_columns_before(run_ends) - sum_columns_before(run_ends - run_lengths)
    areas = np.add.reduceat(run_lengths * is_foreground, first_runs)
    return (np.add.reduceat(column_sums * is_foreground, first_runs) / areas + 0.5) / widths


def _decode_run_lengths(encodings: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Decode compressed COCO `counts` strings. pycocotools does not expose their run lengths.

    A character, minus 48, holds 5 bits of a signed little-endian integer, and a sixth bit that is set
    if the integer continues. From the fourth on, an integer is the difference to the run two before.

    Returns:
        The concatenated run lengths, and the index of the first run of each string.
    """
    codes = np.frombuffer("".join(encodings).encode(), np.uint8).astype(np.int64) - 48
    (last_codes,) = np.nonzero(codes & 0x20 == 0)
    first_codes = np.concatenate([[0], last_codes[:-1] + 1])
    _, digit_indices = _index_segments(first_codes, len(codes))
    digits = codes & 0x1F
    digits[last_codes] -= 2 * (digits[last_codes] & 0x10)  # sign extension
    values = np.add.reduceat(digits << (5 * digit_indices), first_codes)

    first_characters = np.cumsum([0, *map(len, encodings[:-1])])
    first_runs = np.searchsorted(first_codes, first_characters)
    mask_indices, run_indices = _index_segments(first_runs, len(values))
    run_lengths = values.copy()
    for parity in (0, 1):
        is_in_sequence = (run_indices % 2 == parity) & (run_indices > 0)
        sums = _accumulate_segments(values * is_in_sequence, first_runs, mask_indices)
        run_lengths[is_in_sequence] = sums[is_in_sequence]
    return run_lengths, first_runs


def _index_segments(segment_starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of `length` elements, the index of its segment and its index in that segment."""
    segment_indices = np.repeat(np.arange(len(segment_starts)), np.diff(segment_starts, append=length))
    return segment_indices, np.arange(length) - segment_starts[segment_indices]


def _accumulate_segments(
    values: np.ndarray, segment_starts: np.ndarray, segment_indices: np.ndarray
) -> np.ndarray:
    """Return the cumulative sum of `values`, restarted at each segment."""
    sums = values.cumsum()
    return sums - (sums - values)[segment_starts][segment_indices]
