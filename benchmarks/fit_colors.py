"""Fit the color classifier to a shop's `train` products: `python -m benchmarks.fit_colors SHOP`.

`benchmarks/colors.py` describes SHOP. The product's pixels come from its label map if there is one, and
otherwise from the white backdrop and the shop's uniform framing.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from scipy import ndimage
from torch import Tensor

from benchmarks.color_swatches import generate_items
from benchmarks.colors import read_products
from egmodel.classes import CFPD_CLASSES, get_label_group
from egmodel.postprocessing.color_names import (
    COLOR_CLASSIFIER_PATH,
    COLOR_NAMES,
    ColorClassifier,
    convert_to_lab,
)
from egmodel.postprocessing.measurements import ITEM_SAMPLE_COUNT

SAMPLING_SIZE = (72, 96)
# A pixel of the white backdrop has at least this value in every channel.
MIN_BACKDROP_VALUE = 250
# The rows, as fractions of the image height, in which the shop's framing shows a worn product.
TORSO_ROWS = (0.38, 0.68)
BOTTOM_ROWS = (0.25, 0.55)
MIN_PRODUCT_FRACTION = 0.01
STEP_COUNT = 2000
PRODUCTS_PER_STEP = 96
SYNTHETIC_ITEMS_PER_STEP = 48
SAMPLES_PER_STEP = 48


def estimate_product_mask(pixels: np.ndarray, groups: set[str], *, is_worn: bool) -> np.ndarray:
    """Return the pixels that differ from the backdrop. For a worn product, only those in its usual box."""
    is_foreground = ndimage.binary_fill_holes(pixels.min(axis=2) < MIN_BACKDROP_VALUE)
    if not is_worn:
        return is_foreground
    top, bottom = BOTTOM_ROWS if groups <= {"bottom", "hosiery"} else TORSO_ROWS
    rows = slice(int(top * len(pixels)), int(bottom * len(pixels)))
    is_in_box = np.zeros_like(is_foreground)
    is_in_box[rows] = ndimage.minimum_filter1d(is_foreground[rows], pixels.shape[1] // 8, axis=1)
    return is_foreground & is_in_box


def read_product_mask(label_map_file: Path, size: tuple[int, int], groups: set[str]) -> np.ndarray:
    """Return the pixels whose class is in one of `groups`, resized to `size` (width, height)."""
    label_map = np.asarray(Image.open(label_map_file).resize(size, Image.Resampling.NEAREST))
    return np.array([get_label_group(label) in groups for label in CFPD_CLASSES])[label_map]


def sample_products(products: pd.DataFrame, label_map_directory: Path | None) -> tuple[Tensor, Tensor]:
    """Return sRGB samples (products, samples, 3) and name indices. Skips products that are not found."""
    rng = np.random.default_rng(0)
    label_map_files = (
        {file.stem: file for file in label_map_directory.iterdir()} if label_map_directory else {}
    )
    samples = []
    targets = []
    for product in products.itertuples():
        image = Image.open(product.path).convert("RGB").resize(SAMPLING_SIZE, Image.Resampling.NEAREST)
        pixels = np.asarray(image)
        if label_map_file := label_map_files.get(str(product.id)):
            mask = read_product_mask(label_map_file, SAMPLING_SIZE, product.groups)
        else:
            mask = estimate_product_mask(pixels, product.groups, is_worn=pd.notna(product.other_labels))
        if mask.mean() >= MIN_PRODUCT_FRACTION:
            samples.append(rng.choice(pixels[mask], ITEM_SAMPLE_COUNT))
            targets.append(COLOR_NAMES.index(product.color_name))
    return torch.from_numpy(np.stack(samples)).float(), torch.tensor(targets)


def augment_lighting(samples: Tensor) -> Tensor:
    """Change the exposure, white balance and black level of each item, as they vary outside a studio."""
    gains = 1 + 0.05 * torch.randn(len(samples), 1, 1) + 0.012 * torch.randn(len(samples), 1, 3)
    offsets = 1.5 * torch.randn(len(samples), 1, 3)
    return (samples * gains + offsets).clamp(0, 255)


def fit_classifier(samples: Tensor, targets: Tensor, seed: int = 0) -> ColorClassifier:
    """Train on batches that mix the products with synthetic items."""
    torch.manual_seed(seed)
    classifier = ColorClassifier()
    optimizer = torch.optim.AdamW(classifier.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        indices = torch.randint(len(samples), (PRODUCTS_PER_STEP,))
        product_samples = samples[indices][:, torch.randperm(ITEM_SAMPLE_COUNT)[:SAMPLES_PER_STEP]]
        synthetic_samples, synthetic_targets = generate_items(SYNTHETIC_ITEMS_PER_STEP, SAMPLES_PER_STEP)
        logits = classifier(convert_to_lab(torch.cat([augment_lighting(product_samples), synthetic_samples])))
        loss = F.cross_entropy(logits, torch.cat([targets[indices], synthetic_targets]), label_smoothing=0.05)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return classifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shop", type=Path)
    parser.add_argument("--label-maps", type=Path, help="a directory of ID.png files with CFPD class ids")
    parser.add_argument("--output", type=Path, default=COLOR_CLASSIFIER_PATH)
    arguments = parser.parse_args()

    splits = {
        split: sample_products(read_products(arguments.shop, split), arguments.label_maps)
        for split in ("train", "val")
    }
    classifier = fit_classifier(*splits["train"])
    save_file(classifier.state_dict(), arguments.output)
    for split, (samples, targets) in splits.items():
        with torch.no_grad():
            accuracy = (classifier(convert_to_lab(samples)).argmax(dim=1) == targets).float().mean()
        print(f"{split}: {accuracy:.1%} of {len(targets):,} products with a mask")


if __name__ == "__main__":
    main()
