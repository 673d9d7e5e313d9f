"""Score color names against a shop's own: `python -m benchmarks.colors SHOP --split val`.

SHOP has `products.csv` (id, image, category, color, split) and `categories.csv` (category,
product_labels, other_labels). The scored item is the largest one in a label group of the product's
category, or else the largest garment. A product with no item counts as wrong.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

import egmodel
from egmodel.classes import get_label_group
from egmodel.results import Item
from pipelines.products.colors import get_color_name


def read_products(shop_directory: Path, split: str) -> pd.DataFrame:
    """Return the clothing products of `split` whose color maps to one name, as `color_name`."""
    products = pd.read_csv(shop_directory / "products.csv").query("split == @split")
    products = products.merge(pd.read_csv(shop_directory / "categories.csv"), on="category")
    products["color_name"] = products.color.fillna("").map(get_color_name)
    products = products.dropna(subset=["color_name", "product_labels"])
    return products.assign(
        path=[shop_directory / image for image in products.image],
        groups=[set(map(get_label_group, labels.split())) for labels in products.product_labels],
    )


def select_product_item(items: Iterable[Item], groups: set[str]) -> Item | None:
    """Return the largest garment in `groups`, or else the largest garment."""
    garments = [item for item in items if item.is_garment]
    return max(garments, key=lambda item: (item.label_group in groups, item.area_px), default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shop", type=Path)
    parser.add_argument("--split", choices=["val", "test"], required=True)
    parser.add_argument("--model", default="bundled")
    arguments = parser.parse_args()

    products = read_products(arguments.shop, arguments.split)
    results = egmodel.Parser.load(arguments.model).parse(products.path)
    items = [
        select_product_item(result.items, groups)
        for result, groups in zip(results, products.groups, strict=True)
    ]
    products["predicted"] = [item.color_name if item else "no item" for item in items]
    products["secondary"] = [item.secondary_color_name if item else None for item in items]
    is_correct = products.predicted == products.color_name
    is_either = is_correct | (products.secondary == products.color_name)
    print(pd.crosstab(products.color_name, products.predicted).to_string())
    print(f"color_name agrees: {is_correct.mean():.1%} ({is_correct.sum()} of {len(products)} products)")
    print(f"color_name or secondary_color_name agrees: {is_either.mean():.1%}")
    print(f"has a secondary color: {products.secondary.notna().mean():.1%}")


if __name__ == "__main__":
    main()
