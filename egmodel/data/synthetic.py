"""Generates images of a dressed person with exact masks, for the demo, the tests and training.

Shapes are polygons in body coordinates: x is measured from the vertical center line and y from the
top of the head, both in percent of the body height.

A seed determines its image only as long as the order of the random draws is unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops, ImageDraw

from egmodel.classes import CFPD_CLASSES

Polygon = Sequence[tuple[float, float]]
Joints = Sequence[tuple[float, float, float]]  # (x, y, radius) along a limb, from the top
Color = tuple[int, ...]

SUPERSAMPLING_FACTOR = 2
FABRIC_COLORS = [
    (196, 40, 52), (36, 62, 130), (34, 34, 40), (46, 122, 84), (236, 192, 60), (232, 142, 170),
    (112, 62, 150), (228, 118, 42), (126, 128, 134), (204, 182, 146), (112, 72, 44), (70, 140, 200),
]  # fmt: skip
PANTS_COLORS = FABRIC_COLORS[8:11]  # gray, beige and brown
DENIM_COLORS = [(58, 88, 138), (84, 120, 168), (42, 62, 104)]
LEATHER_COLORS = [(32, 30, 32), (104, 62, 36), (150, 34, 44), (170, 116, 62)]
SKIN_COLORS = [(242, 202, 176), (224, 172, 136), (186, 130, 92), (128, 86, 60)]
HAIR_COLORS = [(36, 28, 26), (92, 58, 34), (196, 156, 88), (138, 62, 32)]
EYE_COLOR = (52, 40, 38)
LIP_COLOR = (186, 84, 88)
SUNGLASS_COLOR = (24, 22, 26)


def generate_sample(seed: int, size: tuple[int, int] = (400, 600)) -> tuple[Image.Image, np.ndarray]:
    """Generate an image of a person in a random outfit.

    Args:
        seed: Determines the pose, the outfit and the colors.
        size: The (width, height) of the image.

    Returns:
        The RGB image, and its uint8 (height, width) mask of indices into `CFPD_CLASSES`.
    """
    rng = np.random.default_rng(seed)
    canvas = _Canvas(size, rng)
    pose = _Pose(leg_spread=rng.uniform(0, 2.2), arm_spread=rng.uniform(0, 3))
    palette = _sample_palette(rng)
    _draw_body(canvas, pose, palette, rng)
    _draw_clothes(canvas, pose, palette, rng)
    _draw_accessories(canvas, pose, palette, rng)
    mask = canvas.mask.resize(size, Image.Resampling.NEAREST)
    return canvas.image.reduce(SUPERSAMPLING_FACTOR), np.asarray(mask)


@dataclass(frozen=True, kw_only=True)
class _Pose:
    """The outward offsets of the feet and the hands, in body coordinates."""

    leg_spread: float
    arm_spread: float

    @property
    def leg_joints(self) -> Joints:
        return [
            (4.3, 44, 4.2),  # hip
            (4.6, 54, 4.1),  # thigh
            (4.2 + self.leg_spread / 2, 71, 2.5),  # knee
            (4.4 + self.leg_spread * 0.7, 79, 2.7),  # calf
            (4 + self.leg_spread, 95, 1.3),  # ankle
        ]

    @property
    def arm_joints(self) -> Joints:
        return [
            (9, 18, 2),  # shoulder
            (11.4 + self.arm_spread / 2, 35, 1.8),  # elbow
            (12.6 + self.arm_spread, 49, 1.2),  # wrist
            (12.9 + self.arm_spread, 55, 1.5),  # hand
        ]


@dataclass(frozen=True, kw_only=True)
class _Palette:
    skin: Color
    hair: Color
    leather: Color
    top: Color
    bottom: Color
    outerwear: Color


class _Canvas:
    """A supersampled image and its mask, with a random transform from body coordinates to pixels."""

    def __init__(self, size: tuple[int, int], rng: np.random.Generator) -> None:
        width = size[0] * SUPERSAMPLING_FACTOR
        height = size[1] * SUPERSAMPLING_FACTOR
        self.size = (width, height)
        top_color = rng.uniform(232, 252) + rng.uniform(-5, 3, 3)
        gradient = np.array([[top_color], [top_color - 12]]).astype(np.uint8)
        self.image = Image.fromarray(gradient).resize(self.size, Image.Resampling.BILINEAR)
        self.mask = Image.new("L", self.size)

        pixels_per_unit = min(height, width * 1.5) * rng.uniform(0.83, 0.89) / 100
        x_scale = rng.uniform(0.95, 1.12) * rng.choice([-1, 1])  # A negative scale flips the image.
        self.scale = pixels_per_unit * np.array([x_scale, 1])
        self.origin = np.array([width * rng.uniform(0.46, 0.54), height / 2 - 49 * pixels_per_unit])

    def draw(self, label: str, color: Color, polygon: Polygon, *, striped: bool = False) -> None:
        """Draw a shaded polygon with rounded corners on the image, and the class `label` on the mask."""
        vertices = _round_corners(polygon) * self.scale + self.origin
        shape_mask = Image.new("L", self.size)
        ImageDraw.Draw(shape_mask).polygon(vertices.ravel().tolist(), fill=255)
        if box := shape_mask.getbbox():
            shape_mask = shape_mask.crop(box)
            self.image.paste(self._render_texture(shape_mask.size, color, striped), box, shape_mask)
            self.mask.paste(CFPD_CLASSES.index(label), box, shape_mask)

    def draw_symmetric(self, label: str, color: Color, right_half: Polygon, *, striped: bool = False) -> None:
        """Draw one polygon that consists of `right_half` and its mirror image."""
        self.draw(label, color, [*right_half, *reversed(_mirror_polygon(right_half))], striped=striped)

    def draw_pair(self, label: str, color: Color, polygon: Polygon, *, striped: bool = False) -> None:
        """Draw `polygon` and its mirror image as two shapes."""
        self.draw(label, color, polygon, striped=striped)
        self.draw(label, color, _mirror_polygon(polygon), striped=striped)

    def _render_texture(self, size: tuple[int, int], color: Color, striped: bool) -> Image.Image:
        width, height = size
        texture = Image.new("RGB", size, color)
        if striped:
            stripe_period = max(2, round(self.scale[1] * 2.4))
            stripe_height = self.scale[1] * 0.7
            for y in range(0, height, stripe_period):
                ImageDraw.Draw(texture).rectangle((0, y, width, y + stripe_height), "ivory")
        shading = Image.fromarray(np.array([[205, 250, 255, 245, 200]], np.uint8)).convert("RGB")
        return ImageChops.multiply(texture, shading.resize(size, Image.Resampling.BICUBIC))


def _round_corners(polygon: Polygon) -> np.ndarray:
    """Apply three iterations of Chaikin's corner cutting, removing at most 1.2 units per edge end."""
    vertices = np.array(polygon, float)
    for _ in range(3):
        edges = np.roll(vertices, -1, axis=0) - vertices
        edge_lengths = np.hypot(*edges.T).clip(1e-6)
        offsets = np.minimum(0.25, 1.2 / edge_lengths)[:, None] * edges
        vertices = np.stack([vertices + offsets, vertices + edges - offsets], axis=1).reshape(-1, 2)
    return vertices


def _mirror_polygon(polygon: Polygon) -> Polygon:
    return [(-x, y) for x, y in polygon]


def _build_limb_polygon(joints: Joints, end_y: float, padding: float = 0) -> Polygon:
    """Return the outline of a limb from its first joint to `end_y`, with `padding` added to its radius."""
    joint_x, joint_y, joint_radii = np.array(joints).T
    y = [*joint_y[joint_y < end_y], end_y]
    center_x = np.interp(y, joint_y, joint_x)
    radii = np.interp(y, joint_y, joint_radii) + padding
    outer_edge = list(zip(center_x + radii, y, strict=True))
    inner_edge = list(zip(center_x - radii, y, strict=True))
    return [*outer_edge, *reversed(inner_edge)]


def _sample_color(colors: Sequence[Color], rng: np.random.Generator) -> Color:
    """Return one of `colors` with Gaussian noise added."""
    color = rng.choice(colors) + rng.normal(0, 5, 3)
    return tuple(int(value) for value in np.clip(color, 0, 255))


def _sample_palette(rng: np.random.Generator) -> _Palette:
    skin = _sample_color(SKIN_COLORS, rng)
    hair = _sample_color(HAIR_COLORS, rng)
    leather = _sample_color(LEATHER_COLORS, rng)
    fabric_indices = rng.permutation(len(FABRIC_COLORS))[:3]
    top, bottom, outerwear = [_sample_color([FABRIC_COLORS[index]], rng) for index in fabric_indices]
    return _Palette(skin=skin, hair=hair, leather=leather, top=top, bottom=bottom, outerwear=outerwear)


def _draw_body(canvas: _Canvas, pose: _Pose, palette: _Palette, rng: np.random.Generator) -> None:
    """Draw the hair, the skin and the shoes, from back to front."""
    hair_length = float(rng.choice([8, 15, 24]))
    back_hair = [(0, -1), (4.6, 0), (5.8, 6), (5 + hair_length / 12, hair_length), (0, hair_length)]
    front_hair = [(0, -0.6), (4.5, 0.4), (4.9, 7), (3, 3.6), (0, 2.6)]
    torso = [(2, 10), (2.1, 15.5), (10, 18), (7, 28), (5.5, 40)]
    head = [(0, 1), (3.9, 2), (4.1, 8), (2.4, 12.4), (0, 13.4)]
    eye = [(1.1, 6.4), (2.4, 6.4), (2.4, 7.2), (1.1, 7.2)]
    lips = [(0, 10.1), (1.3, 10.3), (0, 11.1)]
    foot_x = 4 + pose.leg_spread
    shoe = [(foot_x - 1.8, 93.5), (foot_x + 1.8, 93.5), (foot_x + 3.6, 100), (foot_x - 2, 100)]

    canvas.draw_symmetric("hair", palette.hair, back_hair)
    canvas.draw_pair("skin", palette.skin, _build_limb_polygon(pose.leg_joints, end_y=96))
    canvas.draw_pair("skin", palette.skin, _build_limb_polygon(pose.arm_joints, end_y=55))
    canvas.draw_symmetric("skin", palette.skin, torso)
    canvas.draw_symmetric("skin", palette.skin, head)
    canvas.draw_pair("skin", EYE_COLOR, eye)
    canvas.draw_symmetric("skin", LIP_COLOR, lips)
    canvas.draw_symmetric("hair", palette.hair, front_hair)
    canvas.draw_pair("shoe", palette.leather, shoe)


def _draw_clothes(canvas: _Canvas, pose: _Pose, palette: _Palette, rng: np.random.Generator) -> None:
    """Draw a dress with an optional belt, or a lower-body garment and a top."""
    bottom_label = str(rng.choice(["dress", "dress", "skirt", "jeans", "pants", "shorts"]))
    hem_y = rng.uniform(62, 78)
    hem_x = rng.uniform(10.5, 14)
    hips = [(0, 39), (6.5, 39), (8.9, 48), (8.9, 53), (0, 53)]
    shoulders = [(0, 20), (3, 16), (10.2, 17.4), (8, 28)]

    if bottom_label == "dress":
        dress = [*shoulders, (6, 38), (9, 48), (hem_x, hem_y), (0, hem_y + 1)]
        canvas.draw_symmetric("dress", palette.top, dress)
        if rng.random() < 0.5:
            canvas.draw_symmetric("belt", palette.leather, [(0, 37), (6.3, 37), (6.7, 39.6), (0, 39.6)])
        return

    if bottom_label == "skirt":
        canvas.draw_symmetric("skirt", palette.bottom, [*hips[:3], (hem_x, hem_y - 4), (0, hem_y - 3)])
    else:
        joints = [(3.4, 41, 2.6), *pose.leg_joints[1:]]
        if bottom_label == "jeans":
            color = _sample_color(DENIM_COLORS, rng)
            leg = _build_limb_polygon(joints, end_y=93, padding=0.4)
        elif bottom_label == "pants":
            color = _sample_color(PANTS_COLORS, rng)
            leg = _build_limb_polygon(joints, end_y=93, padding=1.2)
        else:
            color = palette.bottom
            leg = _build_limb_polygon(joints, end_y=61, padding=0.9)
        canvas.draw_pair(bottom_label, color, leg)
        canvas.draw_symmetric(bottom_label, color, hips)

    top_label = str(rng.choice(["t-shirt", "t-shirt", "sweater"]))
    striped = rng.random() < 0.3
    sleeve = _build_limb_polygon(pose.arm_joints, end_y=28 if top_label == "t-shirt" else 48, padding=0.7)
    waist = [(7, 42), (0, 42)] if top_label == "t-shirt" else [(8.8, 47), (0, 47.5)]
    canvas.draw_pair(top_label, palette.top, sleeve, striped=striped)
    canvas.draw_symmetric(top_label, palette.top, [*shoulders, *waist], striped=striped)


def _draw_accessories(canvas: _Canvas, pose: _Pose, palette: _Palette, rng: np.random.Generator) -> None:
    """Draw a random subset of a coat, a bag, a hat and sunglasses."""
    if rng.random() < 0.25:
        sleeve = _build_limb_polygon(pose.arm_joints, end_y=49, padding=1)
        front_panel = [(2.8, 15), (11, 17.2), (8.8, 36), (11.6, 63), (4.6, 64), (3, 30)]
        canvas.draw_pair("coat", palette.outerwear, sleeve)
        canvas.draw_pair("coat", palette.outerwear, front_panel)
    if rng.random() < 0.45:
        x = 13.4 + pose.arm_spread
        handle = [(x - 2.8, 59), (x - 0.6, 53.5), (x + 0.6, 53.5), (x + 2.8, 59)]
        bag = [(x - 4.6, 58), (x + 4.6, 58), (x + 5.6, 68), (x - 5.6, 68)]
        canvas.draw("bag", palette.leather, handle)
        canvas.draw("bag", palette.leather, bag)
    if rng.random() < 0.25:
        hat = [(0, -3.4), (4.4, -3), (5, 1.4), (9.6, 2.6), (9, 4.4), (0, 4)]
        canvas.draw_symmetric("hat", palette.outerwear, hat)
    if rng.random() < 0.25:
        lens = [(0, 5.7), (4.2, 5.4), (3.7, 8.6), (1, 8.6), (0, 7)]
        canvas.draw_symmetric("sunglass", SUNGLASS_COLOR, lens)
