from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from egmodel.classes import CFPD_CLASSES
from egmodel.data.image_io import encode_image
from egmodel.data.samples import Sample
from egmodel.training.batch_dataset import BatchDataset, compute_sampling_weights
from egmodel.training.recipes import RECIPES

COMPACT = replace(RECIPES["compact"], batch_size=6, crop_size=(64, 48), loss_stride=1)
GEOMETRY_ONLY = replace(
    COMPACT.augmentation,
    color_jitter=0,
    background_probability=0,
    recolor_probability=0,
    garment_only_probability=0,
    cutmix_probability=0.5,
)


def build_dataset(samples, recipe=COMPACT, seed=0):
    return BatchDataset(
        samples, classes=CFPD_CLASSES, long_side=96, recipe=recipe, device=torch.device("cpu"), seed=seed
    )


def test_batch_depends_only_on_seed_and_step(samples):
    dataset = build_dataset(samples)
    expected = dataset[3].images
    assert not torch.equal(dataset[4].images, expected)
    assert torch.equal(build_dataset(samples)[3].images, expected)
    assert not torch.equal(build_dataset(samples, seed=1)[3].images, expected)


@pytest.mark.parametrize("step", range(4))
def test_crops_keep_image_and_mask_aligned(samples, step):
    # Each pixel's red value encodes its class.
    masks = [np.asarray(sample.open_mask()) for sample in samples]
    images = [encode_image(Image.fromarray(mask * 10).convert("RGB"), "PNG") for mask in masks]
    encoded = [Sample.from_arrays("a", image, mask) for image, mask in zip(images, masks, strict=True)]
    batch = build_dataset(encoded, replace(COMPACT, augmentation=GEOMETRY_ONLY))[step]
    labels = batch.allowed.byte().argmax(dim=3)
    errors = (batch.images[:, 0] / 10 - labels).abs()
    shifted_errors = (batch.images[:, 0].roll(1, dims=2) / 10 - labels).abs()
    assert (labels > 0).float().mean() > 0.1
    assert errors.mean() < 0.7 * shifted_errors.mean()


def test_augmented_images_stay_in_range(samples):
    for step in range(8):
        images = build_dataset(samples)[step].images
        assert images.min() >= 0 and images.max() <= 255


def test_sampling_weights_reserve_fractions_for_labelled_and_synthetic_samples(samples):
    model_labelled = [replace(samples[1], is_model_labelled=True)] * 99
    weights = compute_sampling_weights([samples[0], *model_labelled], 2, len(CFPD_CLASSES), COMPACT)
    assert weights[0] / weights[:100].sum() == pytest.approx(COMPACT.min_labelled_fraction)
    assert weights[100:].sum() / weights.sum() == pytest.approx(COMPACT.synthetic_fraction)
