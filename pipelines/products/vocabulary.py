"""Maps category names, category paths and product titles to the class labels that the product may have."""

import hashlib
import html
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from egmodel.classes import CFPD_CLASSES, LABELS_BY_GROUP, is_garment
from egmodel.errors import EgparseError
from pipelines.products import terms
from pipelines.storage import resolve_path
from pipelines.tabular.files import read_columns

# Increment this with any change to the rules of this package, so that existing `products` are rebuilt.
RULES_VERSION = 1

# The allowed labels: empty for a product that is not clothing, and None if they are unknown.
type Labels = frozenset[str] | None
type Words = tuple[str, ...]

GARMENT_LABELS = tuple(filter(is_garment, CFPD_CLASSES))
# The words after one of these do not name the product: "Hoodie with Belt", "Socks for Boots".
_PREPOSITIONS = frozenset({"with", "for", "by"})
_CONJUNCTION_PATTERN = re.compile(r"[&+/]|\b(?:and|or)\b", re.IGNORECASE)
_PATH_SEPARATOR_PATTERN = re.compile(r"[>»›\\]|::")  # noqa: RUF001
_ENTRY_SEPARATOR_PATTERN = re.compile(r"\\?[,;|\n]")
_IGNORED = frozenset({""})


class Vocabulary:
    """The built-in terms, extended by the user's.

    Attributes:
        id: A hash of the terms and of `RULES_VERSION`.
        known_labels: The garment labels of CFPD, and every other label that a term allows.
    """

    def __init__(self, user_terms: Mapping[str, Labels] | None = None) -> None:
        self._user_terms = {_split_words(term): labels for term, labels in (user_terms or {}).items()}
        self._terms = _build_default_terms() | _add_plurals(self._user_terms)
        self._max_word_count = max(map(len, self._terms))
        self._words = pa.array(sorted({word for term in self._terms for word in term} | _PREPOSITIONS))
        self._labels_by_category: dict[str, Labels] = {}
        self.known_labels = frozenset(GARMENT_LABELS).union(*filter(None, self._user_terms.values()))
        entries = sorted((term, labels and sorted(labels)) for term, labels in self._terms.items())
        self.id = hashlib.sha256(repr((RULES_VERSION, entries)).encode()).hexdigest()[:16]

    def get_category_labels(self, category: str | None) -> Labels:
        """Return the labels that `category` allows: empty if it is not clothing, and None if it is unknown.

        Args:
            category: A name, a path with `>` or `/`, or several of those separated by commas. In a path,
                the last known segment decides. In a segment, the last term decides ("dress shoes").
        """
        if not category:
            return None
        if category not in self._labels_by_category:
            self._labels_by_category[category] = self._match_category(html.unescape(category))
        return self._labels_by_category[category]

    def match_titles(self, titles: pa.Array) -> tuple[list[Labels], pa.Array]:
        """Match the last term of each title.

        Each title is reduced to a pattern, in which every run of words that are in no term is one
        placeholder. A million titles have a few thousand patterns, and each is matched once.

        Returns:
            The labels of each pattern, and the pattern index of each title.
        """
        normalized = pc.utf8_lower(pc.utf8_normalize(titles.fill_null(""), "NFKC"))
        normalized = pc.replace_substring_regex(normalized, r"[^\pL\pN]+", " ")
        word_lists = pc.ascii_split_whitespace(normalized)
        words = pc.if_else(pc.is_in(word_lists.values, self._words), word_lists.values, "_")
        joined = pc.binary_join(pa.ListArray.from_arrays(word_lists.offsets, words), " ")
        patterns = pc.replace_substring_regex(joined, r"_( _)+", "_").dictionary_encode()
        matches = [self._find_last_term(tuple(text.split())) for text in patterns.dictionary.to_pylist()]
        return [self._terms[term] if term else None for term in matches], patterns.indices

    def _match_category(self, category: str) -> Labels:
        if _split_words(category) in self._user_terms:
            return self._user_terms[_split_words(category)]
        paths = [_split_path(entry) for entry in _ENTRY_SEPARATOR_PATTERN.split(category)]
        ancestors = {path[:length] for path in paths for length in range(len(path))}
        regular_matches: list[Labels] = []
        promotion_matches: list[Labels] = []
        for path in paths:
            labels = None if path in ancestors else self._match_path(path)
            if labels is not None:
                is_promotion = not terms.PROMOTION_WORDS.isdisjoint(_split_words(" ".join(path)))
                (promotion_matches if is_promotion else regular_matches).append(labels)
        return _merge_labels(regular_matches or promotion_matches)

    def _match_path(self, path: tuple[str, ...]) -> Labels:
        for index in reversed(range(len(path))):
            # The user's term may be a whole segment or the end of a path, such as "Kids/Sets".
            for start in range(index + 1):
                words = _split_words(" ".join(path[start : index + 1]))
                if words in self._user_terms:
                    return self._user_terms[words]
            parts = _CONJUNCTION_PATTERN.split(path[index])
            found_terms = list(filter(None, (self._find_last_term(_split_words(part)) for part in parts)))
            if not found_terms:
                continue
            labels = _merge_labels([self._terms[term] for term in found_terms])
            if labels is not None and " ".join(_split_words(path[index])) in terms.ADJECTIVE_SEGMENTS:
                return labels | (self._match_path(path[:index]) or frozenset())
            return labels
        return None

    def _find_last_term(self, words: Words) -> Words | None:
        """Return the term that ends last in `words`, which is the head noun, and the longest of those."""
        last_term = None
        for end in range(1, len(words) + 1):
            if last_term and words[end - 1] in _PREPOSITIONS:
                break
            for start in range(max(0, end - self._max_word_count), end):
                if words[start:end] in self._terms:
                    if not self._is_ignored(words, start):
                        last_term = words[start:end]
                    break
        return last_term

    def _is_ignored(self, words: Words, start: int) -> bool:
        """Return whether a term of `terms.IGNORED_TERMS` begins at index `start`."""
        ends = range(start + 1, min(len(words), start + self._max_word_count) + 1)
        return any(self._terms.get(words[start:end]) is _IGNORED for end in ends)


def load_vocabulary(url: str | None = None) -> Vocabulary:
    """Return the built-in vocabulary, extended by the file at `url` if there is one.

    Args:
        url: A table with the columns `category` and `labels`. `labels` has class labels and label groups
            separated by `|` or commas, or is `none` (not clothing) or `unknown` (never checked).

    Raises:
        EgparseError: The file cannot be read, lacks a column or a value, or has conflicting rows.
    """
    if url is None:
        return Vocabulary()
    file = resolve_path(url)
    column_names = ["category", "labels"]
    table = read_columns(file, lambda header: column_names if set(column_names) <= set(header) else None)
    if table is None:
        raise EgparseError(f"The vocabulary {file} needs the columns category and labels.")
    user_terms: dict[str, Labels] = {}
    for row in table.to_pylist():
        term = " ".join(_split_words(row["category"] or ""))
        if not term or not row["labels"]:
            raise EgparseError(
                f"{file}: the row {row} needs a category and labels. Write none for a category that is "
                "not clothing."
            )
        labels = _parse_labels(row["labels"])
        if user_terms.setdefault(term, labels) != labels:
            raise EgparseError(f"{file} gives different labels to {row['category']!r}. Keep one row.")
    return Vocabulary(user_terms)


def get_category_labels(category: str | None) -> Labels:
    """Return `Vocabulary.get_category_labels` of the built-in vocabulary."""
    return _get_default_vocabulary().get_category_labels(category)


@cache
def _get_default_vocabulary() -> Vocabulary:
    return Vocabulary()


def _parse_labels(text: str) -> Labels:
    names = [name.strip() for name in re.split(r"[|,;]", text.lower()) if name.strip()]
    if names == ["unknown"]:
        return None
    return frozenset() if names == ["none"] else _expand_groups(names)


def _expand_groups(names: Iterable[str]) -> frozenset[str]:
    """Replace each label group by its labels. Any other name is a label, possibly of a custom model."""
    return frozenset(label for name in names for label in LABELS_BY_GROUP.get(name, (name,)))


def _build_default_terms() -> dict[Words, Labels]:
    term_lists: list[tuple[str, Labels]] = [
        *((text, _expand_groups(names.split())) for names, text in terms.CLOTHING_TERMS.items()),
        (terms.NON_CLOTHING_TERMS, frozenset()),
        (terms.UNDECIDABLE_TERMS, None),
        (terms.IGNORED_TERMS, _IGNORED),
    ]
    return _add_plurals(
        {_split_words(term): labels for text, labels in term_lists for term in terms.split_terms(text)}
    )


def _add_plurals(labels_by_term: dict[Words, Labels]) -> dict[Words, Labels]:
    plurals = {}
    for (*modifiers, noun), labels in labels_by_term.items():
        if noun.endswith(("s", "x", "ch", "sh")):
            plurals[(*modifiers, f"{noun}es")] = labels
        else:
            plurals[(*modifiers, f"{noun}s")] = labels
            plurals[(*modifiers, re.sub("y$", "ies", noun))] = labels
    return plurals | labels_by_term


def _split_words(text: str) -> Words:
    return tuple(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).lower()))


def _split_path(entry: str) -> tuple[str, ...]:
    """Split a path into segments. In a path with `>`, a slash separates alternatives instead."""
    segments = _PATH_SEPARATOR_PATTERN.split(entry)
    if len(segments) == 1:
        segments = entry.split("/")
    return tuple(segment.strip().lower() for segment in segments)


def _merge_labels(alternatives: list[Labels]) -> Labels:
    """Return the union. It is unknown if an alternative is, or if only some are clothing."""
    known = [labels for labels in alternatives if labels is not None]
    if not known or len(known) < len(alternatives) or any(known) != all(known):
        return None
    return frozenset().union(*known)
