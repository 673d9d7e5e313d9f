"""Tag manifests and box files: images that have no mask, but whose item classes are known."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from egmodel.classes import BODY_CLASSES
from egmodel.errors import EgparseError
from pipelines.class_names import find_class_index, normalize_class_name
from pipelines.datasets.base import TaggedImage
from pipelines.manifests import resolve_uri
from pipelines.storage import StoragePath, resolve_path
from pipelines.tabular.files import read_columns

NO_CLOTHING_TAG = "none"
BOX_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
# A comma before three digits may also separate thousands.
_DECIMAL_COMMA_PATTERN = re.compile(r"(?<=\d),(?=(\d{1,2}|\d{4,})$)")

type Row = dict[str, str]


def read_tag_manifest(url: str, classes: tuple[str, ...]) -> list[TaggedImage]:
    """Read a table with the columns `uri` and `tags`, and optionally `others`.

    Args:
        url: The file. In `tags`, `;` or `,` separates items, and `|` separates the candidate classes of
            one item. `none` means no clothing. `others` lists classes that may or may not be present.
        classes: The class names, background first.

    Returns:
        One image for each row, with its `uri` as the id.
    """
    path = resolve_path(url)
    return [_parse_tag_row(path, row, classes) for row in _read_rows(path, ("uri", "tags"))]


def _parse_tag_row(path: StoragePath, row: Row, classes: tuple[str, ...]) -> TaggedImage:
    source = f"{path}: {row['uri']}"
    tags = []
    if normalize_class_name(row["tags"]) != NO_CLOTHING_TAG:
        # A row with only separators is reported as having the empty tag.
        texts = [text for text in re.split("[;,]", row["tags"]) if text.strip()] or [""]
        tags = [_find_classes(text.split("|"), classes, source) for text in texts]
    body_indices = get_body_indices(classes)
    items = tuple(tag for tag in tags if not set(tag) <= set(body_indices))
    other_classes = _parse_others(row, classes, source)
    # One tag without `others` is a product-only image. Any other row shows a person, so every body class
    # is allowed unless `others` lists specific ones.
    if (len(tags) > 1 or other_classes) and set(other_classes).isdisjoint(body_indices):
        other_classes = body_indices + other_classes
    tagged_body_indices = tuple(index for tag in tags if items and tag not in items for index in tag)
    return TaggedImage(
        id=row["uri"],
        image_path=resolve_uri(path, row["uri"]),
        items=items or tuple(tags),
        other_classes=tuple(dict.fromkeys(other_classes + tagged_body_indices)),
    )


def read_boxes(url: str, classes: tuple[str, ...]) -> list[TaggedImage]:
    """Read a table with one row for each box: `uri`, `tag`, BOX_COLUMNS in pixels, and optionally `others`.

    Args:
        url: The file. In `tag`, `|` separates the candidate classes.
        classes: The class names, background first.

    Returns:
        One image for each distinct `uri`. The classes that have no box in the whole file, and those in
        `others`, are allowed anywhere in it.
    """
    path = resolve_path(url)
    rows_by_uri = defaultdict(list)
    tags: dict[str, tuple[int, ...]] = {}
    for row in _read_rows(path, ("uri", "tag", *BOX_COLUMNS)):
        rows_by_uri[row["uri"]].append(row)
        if row["tag"] not in tags:
            tags[row["tag"]] = _find_classes(row["tag"].split("|"), classes, f"{path}: {row['uri']}")
    unboxed_indices = set(range(1, len(classes))).difference(*tags.values())
    tagged_images = []
    for uri, rows in rows_by_uri.items():
        source = f"{path}: {uri}"
        other_classes = unboxed_indices.union(*(_parse_others(row, classes, source) for row in rows))
        tagged_image = TaggedImage(
            id=uri,
            image_path=resolve_uri(path, uri),
            items=tuple(tags[row["tag"]] for row in rows),
            pixel_boxes=tuple(_parse_box(row, source) for row in rows),
            other_classes=tuple(sorted(other_classes)),
        )
        tagged_images.append(tagged_image)
    all_coordinates = [value for image in tagged_images for box in image.pixel_boxes for value in box]
    if max(all_coordinates) <= 1:
        raise EgparseError(f"{path} has no coordinate above 1. Give the boxes in pixels, not as fractions.")
    return tagged_images


def get_body_indices(classes: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(index for index, name in enumerate(classes) if name in BODY_CLASSES)


def _read_rows(path: StoragePath, required_columns: tuple[str, ...]) -> list[Row]:
    """Return at least one row, with a value for each of `required_columns` and possibly for `others`."""
    column_names = [*required_columns, "others"]
    table = read_columns(path, lambda header: column_names if set(required_columns) <= set(header) else None)
    if table is None or len(set(table.column_names)) < table.num_columns:
        raise EgparseError(f"{path} needs one column named each of {', '.join(required_columns)}.")
    rows = [{name: value for name, value in row.items() if value} for row in table.to_pylist()]
    if not rows:
        raise EgparseError(f"{path} has no rows below its header.")
    for row in rows:
        for name in required_columns:
            if name not in row:
                raise EgparseError(
                    f"{path}: the row {' '.join(row.values())!r} has no {name}. Add the value, or remove "
                    "the row."
                )
    return rows


def _find_classes(names: Sequence[str], classes: tuple[str, ...], source: str) -> tuple[int, ...]:
    indices = []
    for name in map(str.strip, names):
        # Index 0 is the background, which is not a valid tag.
        if not (index := find_class_index(name, classes)):
            raise EgparseError(
                f"{source} has the tag {name!r}, which is not a class name. "
                f"Use one of: {', '.join(classes[1:])}."
            )
        indices.append(index)
    return tuple(dict.fromkeys(indices))


def _parse_others(row: Row, classes: tuple[str, ...], source: str) -> tuple[int, ...]:
    names = re.split("[;,|]", row.get("others", ""))
    names = [name for name in names if normalize_class_name(name) not in ("", NO_CLOTHING_TAG)]
    return _find_classes(names, classes, source)


def _parse_box(row: Row, source: str) -> tuple[float, float, float, float]:
    texts = [row[name] for name in BOX_COLUMNS]
    try:
        x_min, y_min, x_max, y_max = (float(_DECIMAL_COMMA_PATTERN.sub(".", text)) for text in texts)
        if -math.inf < x_min < x_max < math.inf and -math.inf < y_min < y_max < math.inf:
            return x_min, y_min, x_max, y_max
    except ValueError:
        pass
    raise EgparseError(
        f"{source} has the box {texts}. Write plain numbers, with x_min < x_max and y_min < y_max."
    )
