import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import rgb2lab

from egmodel.postprocessing.color_names import COLOR_NAMES, convert_to_lab
from egmodel.postprocessing.colors import ItemColors, compute_item_colors

HEX_COLORS_BY_NAME = {
    "beige": ["f5f5dc", "d2b48c"], "black": ["000000", "232328"], "blue": ["000080", "5478a8", "87ceeb"],
    "brown": ["8b4513", "5c4033"], "gray": ["808080", "55585c"], "green": ["228b22", "6b6b23"],
    "orange": ["ff8c00", "e4762a"], "pink": ["ffc0cb", "ff69b4"], "purple": ["800080", "b39ddb"],
    "red": ["ff0000", "800020"], "white": ["ffffff", "dde2ee"], "yellow": ["ffff00", "ecc03c"],
}  # fmt: skip
NAMED_COLORS = [(name, color) for name, hex_colors in HEX_COLORS_BY_NAME.items() for color in hex_colors]


def make_samples(hex_color, count=256):
    return torch.tensor(list(bytes.fromhex(hex_color))).byte().expand(1, count, 3)


@given(st.tuples(*[st.integers(0, 255)] * 3))
def test_convert_to_lab_matches_scikit_image(color):
    rgb = torch.tensor([color]).double()
    assert convert_to_lab(rgb).numpy() == pytest.approx(rgb2lab(rgb.numpy() / 255), abs=0.05)


def test_plain_swatches_get_their_name_and_value():
    assert tuple(HEX_COLORS_BY_NAME) == COLOR_NAMES
    for name, hex_color in NAMED_COLORS:
        assert compute_item_colors(make_samples(hex_color)) == [ItemColors(name, f"#{hex_color}")]


def test_shadows_and_highlights_change_no_name_and_add_no_secondary_color():
    for name, hex_color in NAMED_COLORS:
        samples = make_samples(hex_color).float()
        samples[:, :80] *= torch.linspace(0.6, 1, 80)[:, None]
        samples[:, -20:] += 0.2 * (255 - samples[:, -20:])
        (colors,) = compute_item_colors(samples.byte())
        assert (colors.color_name, colors.secondary_color_name) == (name, None), hex_color


@pytest.mark.parametrize(
    ("primary", "secondary"),
    [
        (("red", "#c8141e"), ("white", "#ffffff")),
        (("black", "#101010"), ("white", "#f4f4f4")),
        (("blue", "#2040a0"), ("yellow", "#f0d020")),
    ],
)
def test_stripes_have_majority_and_minority_color_not_their_mean(primary, secondary):
    stripe = torch.cat([make_samples(primary[1][1:], 6), make_samples(secondary[1][1:], 4)], dim=1)
    assert compute_item_colors(stripe.repeat(1, 25, 1)) == [ItemColors(*primary, *secondary, 0.4)]


def test_small_logo_is_not_a_secondary_color():
    samples = torch.cat([make_samples("c8141e", 236), make_samples("ffffff", 20)], dim=1)
    assert compute_item_colors(samples) == [ItemColors("red", "#c8141e")]


@given(st.sampled_from(NAMED_COLORS), st.sampled_from(NAMED_COLORS), st.integers(0, 256))
def test_secondary_color_has_another_name_and_its_own_pixel_fraction(first, second, count):
    samples = torch.cat([make_samples(first[1], count), make_samples(second[1], 256 - count)], dim=1)
    (colors,) = compute_item_colors(samples)
    assert colors.color_hex[1:] in (first[1], second[1])
    assert colors.secondary_color_name != colors.color_name
    fraction_by_hex = {f"#{first[1]}": count / 256, f"#{second[1]}": 1 - count / 256, None: None}
    assert colors.secondary_color_frac == fraction_by_hex[colors.secondary_color_hex]
