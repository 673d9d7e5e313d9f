"""Weak labels from the categories of a product feed."""

import logging
from collections import Counter, defaultdict

import pyarrow.compute as pc

from egmodel.classes import get_label_group
from egmodel.errors import EgparseError
from pipelines.class_names import find_class_index
from pipelines.datasets.base import TaggedImage
from pipelines.feeds.reader import FeedOptions, read_feed
from pipelines.products.vocabulary import load_vocabulary
from pipelines.storage import resolve_path

logger = logging.getLogger(__name__)

# For each label group, the other groups that are worn in the same position and layer.
CONFLICTING_GROUPS = {"top": ("dress",), "bottom": ("dress",), "dress": ("top", "bottom")}
# These are worn together although their groups conflict.
LAYERED_PAIRS = ({"legging", "dress"}, {"legging", "skirt"})
MAX_REPORTED_CATEGORIES = 5


def read_feed_labels(
    url: str, classes: tuple[str, ...], *, base_url: str | None, vocabulary_url: str | None
) -> tuple[list[TaggedImage], int]:
    """Label the main image of each product with the classes that its category allows.

    Further images are left out, because they may show a detail or a size chart.

    Args:
        url: A feed in any format that `egparse parse` reads.
        classes: The class names, background first.
        base_url: The URL or directory that relative image paths start from.
        vocabulary_url: A file that extends the built-in category names.

    Returns:
        The images, of which one that several products share has an item for each. Also the number of
        products that were skipped, because their category is unknown or allows none of `classes`.
    """
    feed = read_feed(resolve_path(url), FeedOptions(base_url=base_url, vocabulary=vocabulary_url))
    if feed is None:
        raise EgparseError(f"{url} has a `uri` column, so it is a manifest. Pass it with --tags.")
    vocabulary = load_vocabulary(vocabulary_url)
    uris = dict(zip(feed.images["image_id"].to_pylist(), feed.images["uri"].to_pylist(), strict=True))
    rows = feed.rows.filter(pc.field("position") == 0).select(["image_id", "category"]).to_pylist()
    items_by_category = {
        category: _find_item(vocabulary.get_category_labels(category), classes)
        for category in {row["category"] for row in rows}
    }
    unknown_counts = Counter(row["category"] for row in rows if items_by_category[row["category"]] is None)
    items_by_image = defaultdict(set)
    for row in rows:
        items_by_image[row["image_id"]].add(items_by_category[row["category"]])

    tagged_images = []
    for image_id, image_items in items_by_image.items():
        items = tuple(sorted(filter(None, image_items)))
        # An image is a negative only if every one of its products is known not to be clothing.
        if items or None not in image_items:
            tagged_image = TaggedImage(
                id=image_id,
                image_path=resolve_path(uris[image_id]),
                items=items,
                other_classes=list_compatible_classes(items, classes),
            )
            tagged_images.append(tagged_image)

    if unknown_counts:
        logger.warning(
            "Skipped %d products of %s whose category is unknown, most often %s. Map them with --vocabulary.",
            unknown_counts.total(),
            url,
            ", ".join(repr(name or "") for name, _ in unknown_counts.most_common(MAX_REPORTED_CATEGORIES)),
        )
    if not tagged_images:
        raise EgparseError(f"{url} has no product with an image and a known category.")
    return tagged_images, unknown_counts.total()


def _find_item(labels: frozenset[str] | None, classes: tuple[str, ...]) -> tuple[int, ...] | None:
    """Return the class indices of `labels`: empty if it is empty, and None if it has none of `classes`."""
    if not labels:
        return None if labels is None else ()
    return tuple(sorted(filter(None, {find_class_index(label, classes) for label in labels}))) or None


def list_compatible_classes(items: tuple[tuple[int, ...], ...], classes: tuple[str, ...]) -> tuple[int, ...]:
    """Return the classes that can be worn beside all of `items`, body classes included; none for no items."""
    item_names = {classes[index] for item in items for index in item}
    return tuple(
        index
        for index, name in enumerate(classes[1:], start=1)
        if items and not any(_is_same_layer(name, item_name) for item_name in item_names)
    )


def _is_same_layer(name: str, other_name: str) -> bool:
    group, other_group = get_label_group(name), get_label_group(other_name)
    if group == "accessory" or {name, other_name} in LAYERED_PAIRS:
        return name == other_name
    return other_group in (group, *CONFLICTING_GROUPS.get(group, ()))
