"""Random tensors for augmentation, drawn on the training device so that a GPU never waits for the host."""

import math

import torch
from torch import Tensor

# The shape of one value for each image, which broadcasts over (channels, height, width).
PER_IMAGE = (1, 1, 1)


class RandomSource:
    """Draws tensors of shape (batch_size, *shape): `shape` is that of the values for one image."""

    def __init__(self, seed: int, batch_size: int, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(seed)
        self.batch_size, self.device = batch_size, device

    def draw_uniform(self, low: float, high: float, *, shape: tuple[int, ...] = ()) -> Tensor:
        values = torch.empty(self.batch_size, *shape, device=self.device)
        return values.uniform_(low, high, generator=self.generator)

    def draw_log_uniform(self, low: float, high: float, *, shape: tuple[int, ...] = ()) -> Tensor:
        return self.draw_uniform(math.log(low), math.log(high), shape=shape).exp()

    def draw_normal(self, deviation: float, *, shape: tuple[int, ...] = ()) -> Tensor:
        values = torch.empty(self.batch_size, *shape, device=self.device)
        return values.normal_(0, deviation, generator=self.generator)

    def draw_bool(self, probability: float, *, shape: tuple[int, ...] = ()) -> Tensor:
        return self.draw_uniform(0, 1, shape=shape) < probability
