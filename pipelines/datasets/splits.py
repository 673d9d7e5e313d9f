"""The assignment of records to train, val and test: by split files, or else by hash."""

import hashlib
import posixpath
import re

from egmodel.errors import EgparseError
from pipelines.datasets.base import SPLITS, DatasetFiles, Split, read_lines

TRAIN_PERCENT = 78
VAL_PERCENT = 2


def get_hash_split(record_id: str) -> Split:
    """Return a split that depends only on `record_id`, so that adding images never moves another one."""
    digest = hashlib.sha256(record_id.encode()).digest()
    bucket = int.from_bytes(digest[:8]) % 100
    if bucket < TRAIN_PERCENT:
        return "train"
    if bucket < TRAIN_PERCENT + VAL_PERCENT:
        return "val"
    return "test"


def get_subset_split(subset: str) -> Split | None:
    """Return the split that an annotation tool's subset name, such as `Validation` or `val2017`, denotes."""
    match = re.fullmatch(r"(train|val|test)(ing|id|idation)?[\d_]*", subset.lower())
    return next((split for split in SPLITS if match and match[1] == split), None)


def assign_splits(
    files: DatasetFiles, record_ids: set[str], subset_splits: dict[str, Split]
) -> dict[str, Split]:
    """Read `splits/{train,val,test}.txt`. If none of them exists, use `subset_splits` or else the hash.

    Args:
        files: The dataset directory.
        record_ids: The ids of the images that have a mask.
        subset_splits: The splits that the dataset's own format assigns.

    Returns:
        The split of each record id. With split files, an id that none of them lists has no entry.

    Raises:
        EgparseError: A split file lists an unknown id, or an id of another split.
    """
    listed_splits = [split for split in SPLITS if f"splits/{split}.txt" in files.filenames]
    if not listed_splits:
        return {
            record_id: subset_splits.get(record_id) or get_hash_split(record_id) for record_id in record_ids
        }

    ids_by_stem: dict[str, list[str]] = {}
    for record_id in record_ids:
        ids_by_stem.setdefault(posixpath.splitext(record_id)[0], []).append(record_id)
    splits: dict[str, Split] = {}
    for split in listed_splits:
        path = files.root / f"splits/{split}.txt"
        for line in filter(None, read_lines(path)):
            # A line is an id, with or without a file extension.
            record_id = line if line in record_ids else posixpath.splitext(line)[0]
            if record_id not in record_ids and len(ids_by_stem.get(line, ())) == 1:
                (record_id,) = ids_by_stem[line]
            if record_id not in record_ids:
                raise EgparseError(
                    f"{path} lists {line}, which has no mask. Add the mask, or remove the line."
                )
            assigned_split = splits.setdefault(record_id, split)
            if assigned_split != split:
                raise EgparseError(
                    f"{path} lists {line}, which is also in {assigned_split}. Keep it in one split."
                )
    return splits
