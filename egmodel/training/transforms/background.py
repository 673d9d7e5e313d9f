"""New backgrounds for float (n, 3, height, width) images, so that no backdrop reveals a class."""

import torch.nn.functional as F
from torch import Tensor

from egmodel.models.layers import resize_bilinear
from egmodel.training.transforms.random import PER_IMAGE, RandomSource

MIN_WHITE_VALUE = 245  # an image whose background has a higher mean is on white
# The probabilities of each kind of new background.
WHITE_PROBABILITY = 0.4  # for an image that is not on white already
TEXTURE_PROBABILITY = 0.12
SCENE_PROBABILITY = 0.22
SHADOW_PROBABILITY = 0.25
MULTIPLY_PROBABILITY = 0.6  # for an image on white


def replace_backgrounds(
    images: Tensor, is_foreground: Tensor, should_replace: Tensor, scenes: Tensor | None, random: RandomSource
) -> Tensor:
    """Put the foreground on white, on a color gradient, on a noise texture or on one of `scenes`.

    A white background is often multiplied by the new one and not replaced, which keeps its real shadows.

    Args:
        images: (n, 3, height, width).
        is_foreground: bool (n, 1, height, width).
        should_replace: bool (n,): the images to change.
        scenes: (n, 3, rows, columns) images with no clothing, if there are any.
        random: The source of random numbers.
    """
    size = images.shape[2:]
    coarse_size = (size[0] // 8, size[1] // 8)
    # The exponents favor light and unsaturated colors, as in a studio.
    shade = 255 - 230 * random.draw_uniform(0, 1, shape=PER_IMAGE) ** 3
    gradient = (
        shade + random.draw_normal(30, shape=(3, 1, 1)) * random.draw_uniform(0, 1, shape=PER_IMAGE) ** 3
    )
    gradient = resize_bilinear(gradient + random.draw_normal(7, shape=(1, 3, 3)), coarse_size)
    gradient = gradient + random.draw_normal(12, shape=(1, *coarse_size)) * random.draw_bool(
        TEXTURE_PROBABILITY, shape=PER_IMAGE
    )
    background_means = F.adaptive_avg_pool2d(images.where(~is_foreground, 255), 1).mean(dim=1, keepdim=True)
    is_white = background_means > MIN_WHITE_VALUE
    gradient = gradient.masked_fill(random.draw_bool(WHITE_PROBABILITY, shape=PER_IMAGE) & ~is_white, 255)
    backgrounds = resize_bilinear(gradient.clamp(0, 255), size)
    if scenes is not None:
        backgrounds = resize_bilinear(scenes, size).where(
            random.draw_bool(SCENE_PROBABILITY, shape=PER_IMAGE), backgrounds
        )

    foreground = is_foreground.float()
    shadows = F.avg_pool2d(F.avg_pool2d(foreground, 8), 5, 1, 2).roll((1, 1), (2, 3))
    shadow_strength = random.draw_uniform(0, 0.5, shape=PER_IMAGE) * random.draw_bool(
        SHADOW_PROBABILITY, shape=PER_IMAGE
    )
    shadowed = backgrounds * resize_bilinear(1 - shadow_strength * shadows, size)
    backgrounds = (backgrounds * images / 255).where(
        is_white & random.draw_bool(MULTIPLY_PROBABILITY, shape=PER_IMAGE), shadowed
    )

    # The outermost pixels hold some of the old background, so alpha falls off inside the outline.
    alpha = F.avg_pool2d(foreground, 3, 1, 1, count_include_pad=False).square()
    return backgrounds.lerp(images, alpha.where(should_replace[:, None, None, None], 1))
