"""Measure cutouts of dark products on a plain light backdrop.

The dataset has no masks, so the reference is a trimap from fixed thresholds. It uses neither the model
nor any code or setting of `pipelines.exports.matting`, but it does read the same pixels:

- Product: every pixel whose brightest channel is under 128. This includes the core of a contact shadow.
- Backdrop: pixels within 12 levels of the border's color, in regions that touch the border.
- Gaps: such pixels in enclosed regions, as under a handle. This includes pure white logos and soles.

Other pixels, such as light shadows and light parts of a product, are not scored, so look at `--sheet` too.
On a worn product, hair and other garments are dark as well, so recall is defined only for the foreground.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from scipy import ndimage

from egmodel import Parser
from egmodel.classes import get_label_group
from pipelines.exports.cutouts import CutoutExtractor

DARK_COLORS = ("Black", "Navy Blue", "Charcoal", "Brown", "Coffee Brown", "Maroon")
MAX_PRODUCT_LEVEL = 128
MIN_BACKDROP_LEVEL = 225
BACKDROP_TOLERANCE = 12
MIN_GAP_FRACTION = 0.0005
TARGET_RECALL = 0.985
TARGET_BACKDROP_FRACTION = 0.002
SHEET_COLUMN_COUNT = 8
SHEET_CELL_SIZE = (250, 300)
SHEET_COLOR = "#e63ca0"


class Trimap(NamedTuple):
    """The reference masks of one image."""

    product: np.ndarray
    backdrop: np.ndarray
    gaps: np.ndarray


def build_trimap(pixels: np.ndarray) -> Trimap | None:
    """Return the reference for uint8 RGB `pixels`, or None if the backdrop is not plain and light."""
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    color = np.median(border, axis=0)
    border_fraction = (np.abs(border - color).max(axis=1) <= BACKDROP_TOLERANCE).mean()
    if color.min() < MIN_BACKDROP_LEVEL or border_fraction < 0.7:
        return None
    regions, _ = ndimage.label(np.abs(pixels - color).max(axis=2) <= BACKDROP_TOLERANCE)
    border_regions = np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]])
    backdrop = np.isin(regions, border_regions) & (regions > 0)
    is_large = np.bincount(regions.ravel()) > MIN_GAP_FRACTION * regions.size
    gaps = is_large[regions] & (regions > 0) & ~backdrop
    return Trimap(pixels.max(axis=2) < MAX_PRODUCT_LEVEL, backdrop, gaps)


def compute_alpha_metrics(alpha: np.ndarray, trimap: Trimap) -> dict[str, float]:
    """Return the recall of the product, and the fractions of the cutout that are backdrop."""
    backdrop_fraction = alpha[trimap.backdrop].sum() / alpha.sum()
    return {
        "recall": (alpha[trimap.product] >= 0.5).mean(),
        "backdrop": backdrop_fraction,
        "with_gaps": backdrop_fraction + alpha[trimap.gaps].sum() / alpha.sum(),
    }


def list_dark_products(directory: Path, split: str) -> pd.DataFrame:
    """Return the clothing products of `split` whose shop color is dark, with their category's labels."""
    products = pd.read_csv(directory / "products.csv").merge(pd.read_csv(directory / "categories.csv"))
    return products[
        (products.split == split) & products.color.isin(DARK_COLORS) & products.product_labels.notna()
    ]


def write_contact_sheet(cutouts: list[Image.Image], path: Path) -> None:
    """Write `cutouts` as a grid on a saturated color, on which halos and holes are visible."""
    cell_width, cell_height = SHEET_CELL_SIZE
    row_count = -(-len(cutouts) // SHEET_COLUMN_COUNT)
    sheet = Image.new("RGBA", (SHEET_COLUMN_COUNT * cell_width, row_count * cell_height), SHEET_COLOR)
    for index, cutout in enumerate(cutouts):
        row, column = divmod(index, SHEET_COLUMN_COUNT)
        sheet.alpha_composite(cutout, (column * cell_width, row * cell_height))
    sheet.save(path)


def print_metrics(metrics_by_case: dict[tuple[str, str], list[dict[str, float]]]) -> None:
    """Print the means over images, and the number of images that meet both targets."""
    print("| cutout | mask | images | recall | backdrop | with gaps | both targets |\n" + "| --- " * 7 + "|")
    for (name, method), rows in sorted(metrics_by_case.items()):
        frame = pd.DataFrame(rows)
        means = frame.mean()
        pass_count = ((frame.recall >= TARGET_RECALL) & (frame.backdrop < TARGET_BACKDROP_FRACTION)).sum()
        recall, passes = ("", "") if name == "worn product" else (f"{means.recall:.2%}", pass_count)
        fractions = f"{means.backdrop:.3%} | {means.with_gaps:.3%}"
        print(f"| {name} | {method} | {len(frame)} | {recall} | {fractions} | {passes} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="contains products.csv and categories.csv")
    parser.add_argument("--split", default="val", choices=["train", "val", "test"])
    parser.add_argument("--model", help="a checkpoint; defaults to the bundled model")
    parser.add_argument("--sheet", type=Path, help="a PNG file for a contact sheet of the product cutouts")
    arguments = parser.parse_args()

    model = Parser.load(arguments.model)
    metrics_by_case = defaultdict(list)
    thumbnails = []
    durations = []
    missed_count = 0
    for product in list_dark_products(arguments.directory, arguments.split).itertuples():
        image = Image.open(arguments.directory / product.image).convert("RGB")
        if (trimap := build_trimap(np.asarray(image))) is None:
            continue
        (result,) = model.parse([image])
        groups = set(map(get_label_group, product.product_labels.split()))
        product_items = [item for item in result.items if item.label_group in groups]
        missed_count += not product_items
        is_worn = "face" in str(product.other_labels)
        subjects = {
            "worn product" if is_worn else "lone product": product_items,
            "worn, as figure" if is_worn else "lone, as figure": result.items,
        }
        for name, items in subjects.items():
            if not items:
                continue
            start_time = time.process_time()
            extractor = CutoutExtractor(image, [vars(item) for item in result.items])
            rgba = extractor.extract_uncropped([item.label for item in items])
            durations.append(time.process_time() - start_time)
            coarse_mask = np.isin(result.label_map, [item.label_id for item in items])
            metrics_by_case[name, "table"].append(compute_alpha_metrics(coarse_mask, trimap))
            metrics_by_case[name, "refined"].append(
                compute_alpha_metrics(np.asarray(rgba)[..., 3] / 255, trimap)
            )
            if items is product_items:
                thumbnails.append(ImageOps.contain(rgba.crop(rgba.getbbox()), SHEET_CELL_SIZE))

    print_metrics(metrics_by_case)
    print(f"The model found no item of the product's group in {missed_count} more images.")
    print(f"Median CPU time: {1000 * np.median(durations):.0f} ms per cutout")
    if arguments.sheet:
        write_contact_sheet(thumbnails, arguments.sheet)


if __name__ == "__main__":
    main()
