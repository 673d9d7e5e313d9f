"""Measure the category check on a shop's products: false alarms, and detection of swapped categories.

The feed is a CSV file with the columns id, image, title, category and split.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from egmodel import Parser
from egmodel.classes import get_label_group
from pipelines.products.matching import build_products
from pipelines.products.vocabulary import Vocabulary, get_category_labels

SWAPPED_FRACTION = 0.1
NOT_CLOTHING = "not clothing"


def parse_images(directory: Path, image_ids: list[str], model: str | None, cache: Path | None) -> pa.Table:
    """Return the items of the images without masks. `cache` holds one file for each model and split."""
    parser = Parser.load(model)
    cache_file = cache and cache.with_name(f"{cache.name}-{parser.model_id}.parquet")
    if cache_file and cache_file.exists():
        return pq.read_table(cache_file)
    results = parser.parse([directory / image_id for image_id in image_ids])
    rows = [
        vars(item) | {"image_id": image_id, "mask": None}
        for image_id, result in zip(image_ids, results, strict=True)
        for item in result.items
    ]
    items = pa.Table.from_pylist(rows)
    if cache_file:
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(items, cache_file)
    return items


def get_category_groups(category: str) -> frozenset[str]:
    """Return the label groups that `category` allows, which are empty if it is unknown."""
    labels = get_category_labels(category)
    if labels is None:
        return frozenset()
    return frozenset(map(get_label_group, labels)) or frozenset({NOT_CLOTHING})


def swap_categories(feed: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return a random tenth of `feed`, each with the category of a random product of other groups."""
    generator = np.random.default_rng(seed)
    groups = {category: get_category_groups(category) for category in feed.category.unique()}
    swapped = feed.sample(frac=SWAPPED_FRACTION, random_state=generator)

    def choose_category(category: str) -> str:
        others = [other for other in feed.category if groups[other] and not groups[other] & groups[category]]
        return str(generator.choice(others))

    return swapped.assign(category=swapped.category.map(choose_category))


def check_categories(feed: pd.DataFrame, items: pa.Table) -> pd.Series:
    """Return `category_match` for each row of `feed`."""
    feed_rows = pa.table(
        {
            "product_id": pa.array(feed.id.tolist()),
            "image_id": pa.array(feed.image.tolist()),
            "position": pa.array([0] * len(feed)),
            "title": pa.array(feed.title.tolist()),
            "category": pa.array(feed.category.tolist()),
            "feed_color": pa.nulls(len(feed), pa.string()),
        }
    )
    products = build_products(feed_rows, items, Vocabulary(), feed_rows["image_id"].combine_chunks())
    return pd.Series(products["category_match"].to_pylist(), feed.index)


def measure_checks(feed: pd.DataFrame, items: pa.Table, seed_count: int) -> pd.DataFrame:
    """Return the percentages by the group of the true category, and for all products."""
    feed = feed.assign(group=[" or ".join(sorted(get_category_groups(name))) for name in feed.category])
    swapped = pd.concat([swap_categories(feed, seed) for seed in range(seed_count)], ignore_index=True)
    cases = {
        "mismatch %": (feed, "mismatch"),
        "unknown %": (feed, "unknown"),
        "swaps flagged %": (swapped, "mismatch"),
        "no title: mismatch %": (feed.assign(title=""), "mismatch"),
        "no title: flagged %": (swapped.assign(title=""), "mismatch"),
    }
    table = pd.DataFrame({"products": feed.groupby("group").size()})
    table.loc["all"] = len(feed)
    for name, (rows, expected_match) in cases.items():
        percentages = 100.0 * (check_categories(rows, items) == expected_match)
        table[name] = percentages.groupby(rows.group).mean()
        table.loc["all", name] = percentages.mean()
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feed", type=Path, help="the CSV file; image paths are relative to it")
    parser.add_argument("--split", required=True, help="the value of the split column to measure")
    parser.add_argument("--model", help="a checkpoint or registry; defaults to the bundled model")
    parser.add_argument("--seeds", type=int, default=50, help="the number of random swaps to pool")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the parse results")
    arguments = parser.parse_args()

    with arguments.feed.open(newline="", encoding="utf-8-sig") as file:
        feed = pd.DataFrame([row for row in csv.DictReader(file) if row["split"] == arguments.split])
    if feed.empty:
        parser.error(f"{arguments.feed} has no rows with split={arguments.split!r}")
    cache = arguments.cache and arguments.cache / f"{arguments.feed.stem}-{arguments.split}"
    items = parse_images(arguments.feed.parent, feed.image.unique().tolist(), arguments.model, cache)
    print(measure_checks(feed, items, arguments.seeds).round(1).to_string())


if __name__ == "__main__":
    main()
