"""The matching of class names and tags regardless of letter case, separators and plural forms."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from egmodel.classes import BACKGROUND_INDEX, CFPD_CLASSES, IGNORE_INDEX
from egmodel.errors import EgparseError

BACKGROUND_NAMES = ("background", "bg", "bk", "null", "none", "unlabeled", "unlabelled")


def normalize_class_name(name: str) -> str:
    """Remove letter case, whitespace, hyphens and underscores: "T Shirt" and "t-shirt" give "tshirt"."""
    return re.sub(r"[\s_\-\u2010-\u2015]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_background_name(name: str) -> bool:
    return normalize_class_name(name) in BACKGROUND_NAMES


def find_class_index(name: str, classes: Sequence[str]) -> int | None:
    """Return the index of the class that `name` denotes, or None. An exact match takes precedence."""
    if name in classes:
        return classes.index(name)
    key = normalize_class_name(name)
    class_keys = [normalize_class_name(class_name) for class_name in classes]
    if key in class_keys:
        return class_keys.index(key)
    for index, class_key in enumerate(class_keys):
        if key in _list_plurals(class_key) or class_key in _list_plurals(key):
            return index
    return None


def _list_plurals(word: str) -> tuple[str, ...]:
    return f"{word}s", f"{word}es", re.sub("y$", "ies", word), re.sub("fe?$", "ves", word)


def align_class_names(classes: Sequence[str], reference_classes: Sequence[str]) -> tuple[str, ...]:
    """Replace each name by its match in `reference_classes`, unless that would merge two classes."""
    names = list(classes)
    for index, name in enumerate(classes):
        match_index = find_class_index(name, reference_classes)
        if match_index is not None and reference_classes[match_index] not in names:
            names[index] = reference_classes[match_index]
    return tuple(names)


def build_classes(names: Iterable[str], source: str) -> tuple[str, ...]:
    """Return the classes of a format whose labels are unordered and need not include the background.

    Args:
        names: The label names. Those that differ only in case or separators are one class.
        source: The file that lists them, for error messages.

    Returns:
        The background and the other classes. The full set of CFPD classes has CFPD's order.
    """
    names_by_key: dict[str, str] = {}
    for name in names:
        if not isinstance(name, str) or not name.strip():
            raise EgparseError(f"{source} has a label whose name is {name!r}. Give it a name as text.")
        if not is_background_name(name):
            names_by_key.setdefault(normalize_class_name(name), name.strip())
    if not 0 < len(names_by_key) < IGNORE_INDEX:
        raise EgparseError(
            f"{source} lists {len(names_by_key)} classes beside the background. "
            f"It must list 1 to {IGNORE_INDEX - 1}."
        )
    classes = ("background", *names_by_key.values())
    return CFPD_CLASSES if set(align_class_names(classes, CFPD_CLASSES)) == set(CFPD_CLASSES) else classes


def get_label_index(name: str, classes: tuple[str, ...]) -> int:
    """Return the index of a label in the result of `build_classes`, or IGNORE_INDEX if it was left out."""
    if is_background_name(name):
        return BACKGROUND_INDEX
    return find_class_index(name, classes) or IGNORE_INDEX
