"""Builds the `products` table from the rows of a feed and the items of their images.

Arrays of shape (rows, labels) have one row for each feed row and one column for each garment label.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egmodel.classes import LABELS_BY_GROUP, get_label_group
from pipelines.products.prominence import TORSO_LABELS, compute_prominence
from pipelines.products.vocabulary import GARMENT_LABELS, Labels, Vocabulary

# The model often splits one garment between the labels of a family.
LABEL_FAMILIES = (
    LABELS_BY_GROUP["top"],
    LABELS_BY_GROUP["outerwear"],
    LABELS_BY_GROUP["hosiery"],
    ("jeans", "pants", "legging"),
)
# How far an item with one of two labels supports a category that allows only the other. Within a family
# it is FAMILY_SIMILARITY, and for any other pair 0.
LABEL_SIMILARITIES = {
    ("sweater", "coat"): 0.5,
    ("sweater", "blazer"): 0.4,
    ("legging", "stocking"): 0.6,
    ("shorts", "skirt"): 0.6,
    ("shorts", "pants"): 0.5,
    ("shorts", "jeans"): 0.5,
    ("shorts", "legging"): 0.5,
}
FAMILY_SIMILARITY = 0.9
# A category matches if its garment has this fraction of the prominence of the strongest other garment.
MIN_PROMINENCE_RATIO = 0.4
# The title selects a garment that has this fraction of the prominence of the category's garment.
MIN_TITLE_RATIO = 0.7
# A product that is not clothing matches unless a garment family is predicted with this confidence.
MAX_NON_CLOTHING_CONFIDENCE = 0.8
# A garment below this fraction of the image counts proportionally less against such a product.
MIN_GARMENT_AREA_FRACTION = 0.05
ROWS_PER_BATCH = 50_000


@dataclass(frozen=True)
class _LabelSets:
    """The label sets of the distinct categories or title patterns.

    Attributes:
        is_known: bool, (sets,).
        similarity: How far each label supports each set, from 0 to 1: (sets, labels).
    """

    is_known: np.ndarray
    similarity: np.ndarray

    def take(self, indices: np.ndarray) -> "_LabelSets":
        return _LabelSets(self.is_known[indices], self.similarity[indices])


def build_products(
    feed_rows: pa.Table, items: pa.Table, vocabulary: Vocabulary, parsed_image_ids: pa.Array | None = None
) -> pa.Table:
    """Select the product among the items of each feed row's image, and check the feed's category.

    Args:
        feed_rows: `product_id`, `image_id`, `position`, `title`, `category` and `feed_color`.
        items: The rows of the `items` table for these images. The `mask` column is not read.
        vocabulary: Maps categories and titles to labels.
        parsed_image_ids: The images that were parsed. Without it, an image that has no items counts as
            not parsed, and its `category_match` is `unknown`.

    Returns:
        `feed_rows`, followed by the other columns of the `products` table.
    """
    matcher = _Matcher(items, vocabulary)
    categories = feed_rows["category"].combine_chunks().fill_null("").dictionary_encode()
    category_sets = matcher.encode_label_sets(
        [vocabulary.get_category_labels(category) for category in categories.dictionary.to_pylist()]
    )
    title_labels, title_indices = vocabulary.match_titles(feed_rows["title"].combine_chunks())
    title_sets = matcher.encode_label_sets(title_labels)
    image_indices = pc.index_in(feed_rows["image_id"], matcher.image_ids).fill_null(-1).to_numpy()
    is_parsed = image_indices >= 0
    if parsed_image_ids is not None:
        is_parsed |= pc.is_in(feed_rows["image_id"], parsed_image_ids, skip_nulls=True).to_numpy()

    batches = []
    # An empty feed has one empty batch, which supplies the columns.
    for start in range(0, max(len(feed_rows), 1), ROWS_PER_BATCH):
        rows = slice(start, start + ROWS_PER_BATCH)
        columns = matcher.match_rows(
            image_indices[rows],
            is_parsed[rows],
            category_sets.take(categories.indices.to_numpy()[rows]),
            title_sets.take(title_indices.to_numpy()[rows]),
        )
        batches.append(pa.table({name: feed_rows[name][rows] for name in feed_rows.column_names} | columns))
    return pa.concat_tables(batches)


class _Matcher:
    """The garments of a set of images, indexed by image and label.

    Every array over items ends with an entry of zeros, and `_item_indices` with a row of -1. The index -1
    therefore selects an absent item or an image without items.
    """

    def __init__(self, items: pa.Table, vocabulary: Vocabulary) -> None:
        encoded_ids = items["image_id"].combine_chunks().dictionary_encode()
        image_indices = encoded_ids.indices.to_numpy()
        self.image_ids = encoded_ids.dictionary
        self._items = items
        self._vocabulary = vocabulary
        found_labels = pc.unique(items["label"].filter(items["is_garment"])).to_pylist()
        self._labels = [*GARMENT_LABELS, *sorted(set(found_labels) - set(GARMENT_LABELS))]

        label_indices = pc.index_in(items["label"], pa.array(self._labels)).fill_null(-1).to_numpy()
        garment_rows = np.flatnonzero(label_indices >= 0)
        self._item_indices = np.full((len(self.image_ids) + 1, len(self._labels)), -1, np.int32)
        self._item_indices[image_indices[garment_rows], label_indices[garment_rows]] = garment_rows
        self._prominence = np.pad(compute_prominence(items, image_indices, len(self.image_ids)), (0, 1))
        self._values = {
            name: np.pad(items[name].to_numpy(), (0, 1))
            for name in ("confidence", "area_frac", "y_top", "y_center", "y_bottom")
        }
        colors = items["color_name"].combine_chunks().dictionary_encode(null_encoding="encode")
        self._color_indices = np.pad(colors.indices.to_numpy(), (0, 1))
        self._color_count = len(colors.dictionary)

        families = [_get_family(label) for label in self._labels]
        self._is_same_family = np.array([[first == second for first in families] for second in families])
        self._is_torso = np.isin(self._labels, TORSO_LABELS)
        self._is_undefined = np.array([self._get_equivalent_labels(label) is None for label in self._labels])

    def encode_label_sets(self, label_sets: list[Labels]) -> _LabelSets:
        """Convert results of the vocabulary to arrays."""
        distinct_sets = {labels: index for index, labels in enumerate(dict.fromkeys(label_sets))}
        similarity = np.zeros((len(distinct_sets), len(self._labels)))
        for column, label in enumerate(self._labels):
            equivalent_labels = self._get_equivalent_labels(label) or ()
            for allowed_labels, row in distinct_sets.items():
                pairs = [
                    (equivalent, allowed)
                    for equivalent in equivalent_labels
                    for allowed in allowed_labels or ()
                ]
                similarity[row, column] = max((_get_similarity(*pair) for pair in pairs), default=0)
        is_known = np.array([labels is not None for labels in distinct_sets], bool)
        indices = np.array([distinct_sets[labels] for labels in label_sets], int)
        return _LabelSets(is_known, similarity).take(indices)

    def match_rows(
        self, image_indices: np.ndarray, is_parsed: np.ndarray, category: _LabelSets, title: _LabelSets
    ) -> dict[str, pa.Array]:
        """Return the computed columns of `products` for a batch of feed rows."""
        item_indices = self._item_indices[image_indices]
        confidence = self._values["confidence"][item_indices]
        prominence = self._prominence[item_indices] * confidence
        family_prominence = prominence @ self._is_same_family
        is_allowed = category.similarity > 0
        is_clothing = is_allowed.any(axis=1)

        # The score is 0.5 where the support is MIN_PROMINENCE_RATIO of the strongest other family.
        support = (prominence * category.similarity).sum(axis=1)
        competing_prominence = ((prominence * (1 - category.similarity)) @ self._is_same_family).max(axis=1)
        score = _divide(support, support + MIN_PROMINENCE_RATIO * competing_prominence)

        # In a full-body image, the title decides between the category's garment and another prominent one.
        title_support = (prominence * title.similarity).sum(axis=1)
        is_title_distinct = is_clothing & ~(is_allowed & (title.similarity > 0)).any(axis=1)
        is_title_preferred = is_title_distinct & (title_support > MIN_TITLE_RATIO * support)
        title_score = _divide(MIN_TITLE_RATIO * support, MIN_TITLE_RATIO * support + title_support)
        score = np.where(is_title_preferred, np.minimum(score, title_score), score)

        area_weight = np.minimum(self._values["area_frac"][item_indices] / MIN_GARMENT_AREA_FRACTION, 1)
        garment_evidence = (confidence * area_weight).max(axis=1)
        non_clothing_score = np.interp(garment_evidence, [0, MAX_NON_CLOTHING_CONFIDENCE, 1], [1, 0.5, 0])
        score = np.where(is_clothing, score, non_clothing_score)
        is_match = score >= 0.5
        # A class of a custom model that the vocabulary lacks may be the category's garment.
        is_undecidable = ~is_match & (prominence[:, self._is_undefined] > 0).any(axis=1)
        is_checked = is_parsed & category.is_known & ~is_undecidable

        # The candidates are the category's garments if it matches, else the title's if they are prominent.
        follows_title = title_support > MIN_PROMINENCE_RATIO * family_prominence.max(axis=1)
        weights = np.where(follows_title[:, None], title.similarity, 1)
        matches_garment = is_checked & is_match & is_clothing
        weights = np.where(
            matches_garment[:, None], category.similarity * (1 + 2 * title.similarity), weights
        )
        weights[is_checked & is_match & ~is_clothing] = 0
        candidate_scores = weights * (prominence + family_prominence) * (item_indices >= 0)
        selected = candidate_scores.argmax(axis=1)

        # A tunic that the model splits into a blouse and a dress is one product.
        is_split_torso = self._is_torso & (matches_garment & self._is_torso[selected])[:, None]
        is_part = self._is_same_family[selected] | (is_split_torso & (category.similarity == 1))
        is_part &= (item_indices >= 0) & (candidate_scores.max(axis=1) > 0)[:, None]
        match_indices = np.where(is_checked, is_match, 2)
        return self._measure_products(np.where(is_part, item_indices, -1), selected) | {
            "category_match": pa.array(["mismatch", "match", "unknown"]).take(match_indices),
            "category_score": pa.array(score, mask=~is_checked),
        }

    def _measure_products(self, part_indices: np.ndarray, selected: np.ndarray) -> dict[str, pa.Array]:
        """Combine the items of each row of `part_indices`, of which column `selected` gives the label."""
        row_indices = np.arange(len(part_indices))
        is_part = part_indices >= 0
        is_absent = ~is_part.any(axis=1)
        values = {name: column[part_indices] for name, column in self._values.items()}
        areas = values["area_frac"]
        total_areas = areas.sum(axis=1)

        color_indices = self._color_indices[part_indices]
        color_areas = np.zeros((len(part_indices), self._color_count + 1))
        np.add.at(color_areas, (row_indices[:, None], color_indices), areas)
        has_main_color = color_indices == color_areas.argmax(axis=1)[:, None]
        color_items = part_indices[row_indices, (areas * has_main_color).argmax(axis=1)]

        def mask_absent(column: np.ndarray) -> pa.Array:
            return pa.array(column, mask=is_absent)

        labels = pa.array(self._labels)
        offsets = np.concatenate([[0], is_part.sum(axis=1).cumsum()]).astype(np.int32)
        return {
            "label": labels.take(mask_absent(selected)),
            "label_group": pa.array(map(get_label_group, self._labels)).take(mask_absent(selected)),
            "confidence": mask_absent(values["confidence"][row_indices, selected]),
            "item_labels": pa.ListArray.from_arrays(offsets, labels.take(is_part.nonzero()[1])),
            "area_frac": mask_absent(total_areas),
            "y_top": mask_absent(np.where(is_part, values["y_top"], 1).min(axis=1)),
            "y_center": mask_absent((_divide(areas, total_areas[:, None]) * values["y_center"]).sum(axis=1)),
            "y_bottom": mask_absent(values["y_bottom"].max(axis=1)),
            "color_name": self._items["color_name"].take(mask_absent(color_items)),
            "color_hex": self._items["color_hex"].take(mask_absent(color_items)),
        }

    def _get_equivalent_labels(self, label: str) -> Labels:
        """Return the labels that are equivalent to `label`, such as "shoe" for the custom class "boots"."""
        if label in GARMENT_LABELS:
            return frozenset({label})
        synonyms = self._vocabulary.get_category_labels(label)
        if synonyms is None and label.lower() not in self._vocabulary.known_labels:
            return None
        return frozenset({label.lower(), *(synonyms or ())})


def _get_family(label: str) -> tuple[str, ...]:
    return next((family for family in LABEL_FAMILIES if label in family), (label,))


def _get_similarity(label: str, allowed_label: str) -> float:
    if allowed_label in _get_family(label):
        return 1 if label == allowed_label else FAMILY_SIMILARITY
    return LABEL_SIMILARITIES.get((label, allowed_label)) or LABEL_SIMILARITIES.get((allowed_label, label), 0)


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with 0 where `denominator` is 0."""
    return numerator / np.where(denominator > 0, denominator, np.inf)
