"""Cutouts of generated scenes whose exact alpha is known."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from scipy import ndimage

from egmodel.errors import EgparseError
from pipelines import cutout
from pipelines.exports.cutouts import CutoutExtractor

SIZE = (360, 420)
NAVY = (25, 30, 70)
BODY_BOX = (80, 190, 280, 340)
HANDLE_GAP = np.s_[130:180, 160:200]


def draw_bag_alpha(scale=1):
    """Return the antialiased alpha of a bag whose handle is 3 pixels wide."""
    image = Image.new("L", (SIZE[0] * 4 * scale, SIZE[1] * 4 * scale))
    draw = ImageDraw.Draw(image)
    draw.ellipse([4 * scale * value for value in (120, 80, 240, 300)], outline=255, width=12 * scale)
    draw.rounded_rectangle([4 * scale * value + 2 for value in BODY_BOX], 100 * scale, fill=255)
    return np.asarray(image.reduce(4)) / 255


def make_item(mask, label="bag", area_share=1.0):
    encoding = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"label": label, "area_share": area_share, "mask": encoding}


def make_coarse_mask(alpha, scale=1):
    """Return a shifted blob without the handle, as a model with a coarse grid predicts."""
    blob = ndimage.uniform_filter(alpha, 15 * scale) > 0.45
    return np.roll(blob, (2 * scale, -3 * scale), (0, 1))


def composite(alpha, foreground, background):
    pixels = alpha[..., None] * np.asarray(foreground) + (1 - alpha[..., None]) * np.asarray(background)
    return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))


def extract_pixels(image, *items):
    return np.asarray(CutoutExtractor(image, list(items)).extract_uncropped([items[0]["label"]]))


def compute_alpha_error(rgba, expected_alpha):
    return np.abs(rgba[..., 3] / 255 - expected_alpha).sum() / expected_alpha.sum()


@pytest.mark.parametrize(("scale", "brightness_range"), [(1, (255, 255)), (1, (235, 170)), (3, (245, 245))])
def test_plain_backdrop_restores_the_handle_without_a_halo(scale, brightness_range):
    alpha = draw_bag_alpha(scale)
    backdrop = np.linspace(*brightness_range, len(alpha))[:, None, None] * np.ones(3)
    rgba = extract_pixels(composite(alpha, NAVY, backdrop), make_item(make_coarse_mask(alpha, scale)))

    assert compute_alpha_error(rgba, alpha) < 0.01
    assert (rgba[alpha == 1, 3] > 200).all()
    assert ((rgba[..., 3] > 0) & (rgba[..., 3] < 255)).sum() > 500
    on_navy = composite(rgba[..., 3] / 255, rgba[..., :3], NAVY)
    assert np.abs(np.asarray(on_navy) - np.array(NAVY)).max() < 35


def test_gap_inside_the_coarse_mask_opens_and_a_white_print_stays():
    alpha = draw_bag_alpha()
    foreground = np.full((*alpha.shape, 3), NAVY)
    foreground[250:280, 160:200] = 255
    rgba = extract_pixels(
        composite(alpha, foreground, 255), make_item(ndimage.binary_fill_holes(alpha > 0.5))
    )
    assert (rgba[HANDLE_GAP][..., 3] == 0).all()
    assert (rgba[250:280, 160:200] == 255).all()


def test_soft_shadow_is_removed():
    alpha = draw_bag_alpha()
    shadow = ndimage.gaussian_filter(np.roll(alpha, 8, axis=0) * (np.arange(SIZE[1]) > 300)[:, None], 7)
    image = composite(alpha, NAVY, 250 * (1 - 0.6 * shadow[..., None]) * np.ones(3))
    assert compute_alpha_error(extract_pixels(image, make_item(make_coarse_mask(alpha))), alpha) < 0.02


@pytest.mark.parametrize("edge_brightness", [235, 255])
def test_white_item_on_white_has_no_holes(edge_brightness):
    alpha = draw_bag_alpha()
    shading = np.interp(np.arange(SIZE[0]), [80, 150, 210, 280], [edge_brightness, 255, 255, edge_brightness])
    image = composite(alpha, shading[None, :, None] * np.ones(3), 255)
    rgba = extract_pixels(image, make_item(make_coarse_mask(alpha)))
    assert (rgba[205:325, 95:265, 3] == 255).all()
    assert (rgba[HANDLE_GAP][..., 3] == 0).all()


@pytest.mark.parametrize("seed", range(3))
def test_textured_background_snaps_the_boundary_to_the_item(seed):
    alpha = draw_bag_alpha() * (np.arange(SIZE[1]) >= 190)[:, None]
    tiles = np.random.default_rng(seed).integers(110, 255, (21, 18, 3))
    image = composite(alpha, NAVY, tiles.repeat(20, axis=0).repeat(20, axis=1))
    coarse_mask = make_coarse_mask(alpha)
    assert np.abs(coarse_mask - alpha).sum() / alpha.sum() > 0.05
    assert compute_alpha_error(extract_pixels(image, make_item(coarse_mask)), alpha) < 0.01


@pytest.mark.parametrize("has_all_items", [True, False])
def test_adjacent_item_is_excluded(has_all_items):
    pixels = np.full((420, 360, 3), 255, np.uint8)
    pixels[60:200, 100:260], pixels[200:380, 100:260] = (200, 40, 40), NAVY
    top, bottom = np.zeros((2, 420, 360), bool)
    top[62:205, 98:258], bottom[205:378, 98:258] = True, True
    items = [make_item(top, "t-shirt", 0.45), make_item(bottom, "jeans", 0.55)]
    result = cutout(Image.fromarray(pixels), items[0], image_items=items if has_all_items else None)
    assert result.size == (160, 140)
    assert (np.asarray(result) == (200, 40, 40, 255)).all()


def test_source_transparency_is_kept():
    alpha = draw_bag_alpha()
    image = Image.new("RGB", SIZE, NAVY)
    image.putalpha(Image.fromarray((255 * alpha).round().astype(np.uint8)))
    rgba = extract_pixels(image, make_item(make_coarse_mask(alpha)))
    assert (rgba[..., 3] == np.asarray(image)[..., 3]).all()
    assert np.abs(rgba[alpha > 0.2, :3] - np.array(NAVY)).max() < 6


def test_any_image_and_mask_give_a_visible_cutout():
    rng = np.random.default_rng(0)
    for _ in range(60):
        height, width = rng.choice([1, 2, 7, 40, 900], 2, p=[0.15, 0.15, 0.2, 0.45, 0.05])
        pixels = rng.integers(rng.choice([0, 250, 255]), 256, (height, width, 3), np.uint8)
        mask = rng.random((height, width)) < rng.choice([0, 0.1, 1])
        mask[rng.integers(height), rng.integers(width)] = True
        assert cutout(Image.fromarray(pixels), make_item(mask)).getchannel("A").getextrema()[1] > 0


def test_canvas_applies_padding_square_and_background():
    pixels = np.full((200, 200, 3), 255, np.uint8)
    pixels[50:150, 80:120] = NAVY
    item = make_item(pixels[..., 0] < 255)
    result = cutout(Image.fromarray(pixels), item, padding=0.1, square=True, background="#ff0000")
    expected = np.full((120, 120, 3), (255, 0, 0))
    expected[10:110, 40:80] = NAVY
    assert (np.asarray(result) == expected).all()


@pytest.mark.parametrize("options", [{"padding": 20}, {"padding": float("nan")}, {"background": "whte"}])
def test_invalid_canvas_option_is_named(options):
    with pytest.raises(EgparseError, match=f"{next(iter(options))} must be"):
        cutout(Image.new("RGB", (2, 2)), make_item(np.ones((2, 2))), **options)
