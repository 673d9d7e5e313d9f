"""Maps the color names of a feed to the basic color names of the `items` table."""

import re

from pipelines.products.terms import COLOR_TERMS, split_terms

_COLOR_NAME_BY_WORD = {word: name for name, terms in COLOR_TERMS.items() for word in split_terms(terms)}
_COLOR_SEPARATOR_PATTERN = re.compile(r"[,;/|&+]|\band\b|\bwith\b")


def get_color_name(feed_color: str | None) -> str | None:
    """Return the basic color name of `feed_color`, or None if it names no color or several.

    The last color word decides: "Navy Blue" is blue, "Grey Melange" gray and "Stone Grey" gray.
    "Black/White" and "Multi" give None.
    """
    color_names = set()
    for part in _COLOR_SEPARATOR_PATTERN.split((feed_color or "").lower()):
        words = re.findall(r"[a-z]+", part)
        if any(word.startswith("multi") for word in words):
            return None
        color_names.update([_COLOR_NAME_BY_WORD[word] for word in words if word in _COLOR_NAME_BY_WORD][-1:])
    return color_names.pop() if len(color_names) == 1 else None
