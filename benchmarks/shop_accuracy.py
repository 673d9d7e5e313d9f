"""Score a model on a shop's products and on scenes with no clothing, with no hint from the feed."""

import argparse
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from egmodel import Parser
from egmodel.classes import get_label_group
from egmodel.results import ParseResult

MIN_AREA_SHARE = 0.15  # of the foreground; a smaller item does not count as the product
CONFIDENCE_BIN_EDGES = [0, 0.6, 0.75, 0.85, 0.95, 1]


def read_products(shop_directory: Path, split: str) -> pd.DataFrame:
    """Return the products of `split`, with the set of their allowed `labels` (empty if not clothing)."""
    products = pd.read_csv(shop_directory / "products.csv").query("split == @split")
    categories = pd.read_csv(shop_directory / "categories.csv", keep_default_na=False)
    products = products.merge(categories, on="category")
    return products.assign(labels=products["product_labels"].str.split().map(set))


def score_products(products: pd.DataFrame, results: list[ParseResult]) -> pd.DataFrame:
    """Add whether each product's group and class were found, and its largest garment's confidence."""
    rows = []
    for labels, result in zip(products["labels"], results, strict=True):
        garments = [item for item in result.items if item.is_garment]
        found_labels = {item.label for item in garments if item.area_share >= MIN_AREA_SHARE}
        largest = max(garments, key=lambda item: item.area_px, default=None)
        groups = set(map(get_label_group, labels))
        rows.append(
            {
                "product_group": " or ".join(sorted(groups)),
                "has_group": bool(groups & set(map(get_label_group, found_labels))),
                "has_class": bool(labels & found_labels),
                "has_no_garment": not garments,
                "confidence": largest.confidence if largest else None,
                "is_largest_correct": largest is not None and largest.label in labels,
            }
        )
    return pd.concat([products.reset_index(drop=True), pd.DataFrame(rows)], axis=1)


def print_rates(rows: pd.DataFrame, key: str | pd.Series | Callable[[int], str], columns: list[str]) -> None:
    groups = rows.groupby(key, observed=True)
    print(groups[columns].mean().assign(count=groups.size()).round(3).to_string(), end="\n\n")


def main() -> None:
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("data", type=Path, help="a directory that contains shop/ and negatives/")
    argument_parser.add_argument("--split", choices=["val", "test"], default="val")
    argument_parser.add_argument("--model", help="a checkpoint (default: the bundled model)")
    arguments = argument_parser.parse_args()

    parser = Parser.load(arguments.model)
    products = read_products(arguments.data / "shop", arguments.split)
    scores = score_products(
        products, parser.parse(arguments.data / "shop" / name for name in products["image"])
    )
    is_clothing = scores["labels"].map(bool)
    for key in (lambda _: "all clothing", "product_group", "gender", "category"):
        print_rates(scores[is_clothing], key, ["has_group", "has_class"])
    print_rates(scores[~is_clothing], lambda _: "not clothing", ["has_no_garment"])
    confidence_bins = pd.cut(scores["confidence"].astype(float), CONFIDENCE_BIN_EDGES)
    print_rates(scores, confidence_bins, ["is_largest_correct"])

    if arguments.split == "test":  # the scenes have no validation split
        results = parser.parse(sorted((arguments.data / "negatives" / "test").iterdir()))
        empty_count = sum(not any(item.is_garment for item in result.items) for result in results)
        print(f"scenes with no garment row: {empty_count} of {len(results)}")


if __name__ == "__main__":
    main()
