"""Color augmentation of float (n, 3, height, width) images with values from 0 to 255."""

import torch
import torch.nn.functional as F
from torch import Tensor

from egmodel.models.layers import resize_bilinear
from egmodel.training.transforms.random import PER_IMAGE, RandomSource

# These classes are recognized by their color.
RECOLOR_EXCLUDED_CLASSES = ("jeans", "stocking", "sunglass")
SAME_COLOR_PROBABILITY = 0.2  # that the garments of an outfit get one color
PATTERN_PROBABILITY = 0.2
# The range of a new color's channels. It leaves room for the garment's shadows and highlights.
MIN_COLOR_VALUE = 22
MAX_COLOR_VALUE = 238
CONTRAST_PIVOT = 110  # the value that a change of contrast leaves as it is
# The probabilities that `apply_color_jitter` makes each kind of change, at a strength of 1.
SHARPNESS_PROBABILITY = 0.6
LIGHTING_PROBABILITY = 0.85
GRAYSCALE_PROBABILITY = 0.06
NOISE_PROBABILITY = 0.3


def recolor_garments(images: Tensor, masks: Tensor, should_recolor: Tensor, random: RandomSource) -> Tensor:
    """Give garments new colors and patterns, and keep their folds and seams.

    Args:
        images: (n, 3, height, width).
        masks: long (n, height, width) mask values.
        should_recolor: bool (n, 256): the mask values to change in each image.
        random: The source of random numbers.
    """
    image_count, _, height, width = images.shape
    values = masks.flatten(1)[:, None]  # (n, 1, pixels)

    def gather_per_pixel(table: Tensor) -> Tensor:
        """Map (n, c, 256) per mask value to (n, c, height, width) per pixel."""
        return table.gather(2, values.expand(-1, table.shape[1], -1)).view(image_count, -1, height, width)

    luma = images.mean(dim=1, keepdim=True)
    coarse_values, coarse_luma = masks[:, ::8, ::8].flatten(1), luma[:, 0, ::8, ::8].flatten(1)
    mean_luma = luma.new_zeros(image_count, 256).scatter_reduce(
        1, coarse_values, coarse_luma, "mean", include_self=False
    )

    # The exponents favor dark and unsaturated colors, which are the most frequent in clothing.
    brightness = (
        MIN_COLOR_VALUE
        + (MAX_COLOR_VALUE - MIN_COLOR_VALUE) * random.draw_uniform(0, 1, shape=(1, 256)) ** 1.3
    )
    tint = (random.draw_normal(0.6, shape=(3, 256)) * random.draw_uniform(0, 1, shape=(1, 256)) ** 1.5).exp()
    colors = (brightness * tint).clamp(max=MAX_COLOR_VALUE)
    colors = colors[..., :1].where(random.draw_bool(SAME_COLOR_PROBABILITY, shape=(1, 1)), colors)
    contrast = random.draw_log_uniform(0.6, 1.4, shape=(1, 256))
    pattern_amplitude = random.draw_uniform(8, 50, shape=(1, 256)) * random.draw_bool(
        PATTERN_PROBABILITY, shape=(1, 256)
    )

    offsets = gather_per_pixel(colors - contrast * mean_luma[:, None])
    pattern = _draw_patterns((height, width), random)
    recolored = offsets + gather_per_pixel(contrast) * luma + gather_per_pixel(pattern_amplitude) * pattern
    return recolored.clamp(0, 255).where(gather_per_pixel(should_recolor[:, None]), images)


def _draw_patterns(size: tuple[int, int], random: RandomSource) -> Tensor:
    """Return (n, 1, height, width) stripes, checks or smooth noise, with values of about -1 to 1."""
    frequency = random.draw_log_uniform(0.2, 1.4, shape=PER_IMAGE)
    y, x = (torch.arange(side, device=random.device) for side in size)
    horizontal = (3 * (frequency * y[:, None]).sin()).clamp(-1, 1) * random.draw_bool(0.7, shape=PER_IMAGE)
    vertical = (3 * (frequency * x).sin()).clamp(-1, 1) * random.draw_bool(0.4, shape=PER_IMAGE)
    noise = resize_bilinear(random.draw_normal(1.5, shape=(1, size[0] // 7, size[1] // 7)), size).clamp(-1, 1)
    return noise.where(random.draw_bool(0.3, shape=PER_IMAGE), horizontal + vertical)


def apply_color_jitter(images: Tensor, strength: float, random: RandomSource) -> Tensor:
    """Simulate other lighting and another camera. A `strength` of 1 is the full range."""
    size = images.shape[2:]
    # Some training images are upscaled thumbnails, and their blur must not reveal their class.
    blurred = resize_bilinear(F.avg_pool2d(images, 2), size)
    blur_weight = random.draw_uniform(-1, 1.6, shape=PER_IMAGE).clamp(max=1) * random.draw_bool(
        SHARPNESS_PROBABILITY * strength, shape=PER_IMAGE
    )
    images = images.lerp(blurred, blur_weight)

    jitter = strength * random.draw_bool(LIGHTING_PROBABILITY, shape=PER_IMAGE)
    saturation = (random.draw_uniform(-0.45, 0.4, shape=PER_IMAGE) * jitter).exp()
    saturation = saturation * ~random.draw_bool(GRAYSCALE_PROBABILITY * strength, shape=PER_IMAGE)
    contrast = (random.draw_uniform(-0.25, 0.25, shape=PER_IMAGE) * jitter).exp()
    log_gain = random.draw_uniform(-0.25, 0.2, shape=PER_IMAGE) + random.draw_normal(0.035, shape=(3, 1, 1))
    gain = resize_bilinear(((log_gain + random.draw_normal(0.06, shape=(1, 3, 3))) * jitter).exp(), size)
    images = images.mean(dim=1, keepdim=True).lerp(images, saturation)
    images = (images * contrast + CONTRAST_PIVOT * (1 - contrast)) * gain

    noise_level = random.draw_uniform(0, 5, shape=PER_IMAGE) * random.draw_bool(
        NOISE_PROBABILITY * strength, shape=PER_IMAGE
    )
    return images.addcmul(random.draw_normal(1, shape=(1, *size)), noise_level).clamp(0, 255)
