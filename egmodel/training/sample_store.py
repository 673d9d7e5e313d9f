"""Training samples as tensors of one size, on the training device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from egmodel.classes import BACKGROUND_INDEX
from egmodel.data.catalog_views import find_largest_garment
from egmodel.data.samples import Sample
from egmodel.training.distillation.features import FEATURE_CHANNELS, FEATURE_GRID_SIZE

MAX_CACHE_FRACTION = 0.4  # of a GPU's free memory
DECODE_CHUNK_SIZE = 128


class SampleTensors(NamedTuple):
    """Decoded samples. Each image lies at the top left of a square canvas."""

    canvases: Tensor  # uint8 (n, 3, side, side), padded with the color of the image's border
    masks: Tensor  # uint8 (n, side, side)
    sizes: Tensor  # (n, 2): the width and height of the image
    garment_indices: Tensor  # (n,): the class of the largest garment, or the background
    allowed_tables: Tensor  # bool (n, 256, classes)
    teacher_features: Tensor  # int8 (n, channels, grid size, grid size); zero where a sample has none
    constraint_members: Tensor  # this and the next two: see Sample.build_constraint_arrays
    constraint_references: Tensor
    constraint_fractions: Tensor


class SampleStore:
    """Decodes all samples once if they fit in a GPU's memory, and otherwise each time they are loaded.

    Args:
        samples: The encoded samples.
        classes: The class names.
        canvas_size: The side of the canvas; a larger image is shrunk to it.
        device: Where the tensors are returned.
    """

    def __init__(
        self, samples: Sequence[Sample], classes: tuple[str, ...], canvas_size: int, device: torch.device
    ) -> None:
        self.samples, self.classes, self.canvas_size, self.device = samples, classes, canvas_size, device
        self.constraint_count = max(len(sample.area_constraints) for sample in samples)
        self.has_features = any(sample.teacher_features for sample in samples)
        self._cache = self._build_cache() if device.type == "cuda" else None

    def load(self, indices: Tensor) -> SampleTensors:
        """Return the samples at `indices`, a tensor on the store's device."""
        if self._cache is None:
            return self._decode_samples(indices.tolist())
        return SampleTensors(*(tensor[indices] for tensor in self._cache))

    def _build_cache(self) -> SampleTensors | None:
        first, sample_count = self._decode_samples([0]), len(self.samples)
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        if sample_count * sum(tensor.nbytes for tensor in first) > MAX_CACHE_FRACTION * free_bytes:
            return None
        cache = SampleTensors(*(tensor.new_empty(sample_count, *tensor.shape[1:]) for tensor in first))
        for indices in batched(range(sample_count), DECODE_CHUNK_SIZE):
            for cached, decoded in zip(cache, self._decode_samples(indices), strict=True):
                cached[indices[0] : indices[-1] + 1] = decoded
        return cache

    def _decode_samples(self, indices: Sequence[int]) -> SampleTensors:
        with ThreadPoolExecutor() as executor:
            fields = zip(*executor.map(self._decode_sample, indices), strict=True)
        canvases, *rest = (torch.from_numpy(np.stack(arrays)).to(self.device) for arrays in fields)
        return SampleTensors(canvases.permute(0, 3, 1, 2), *rest)

    def _decode_sample(self, index: int) -> list[np.ndarray]:
        sample, side = self.samples[index], self.canvas_size
        image = sample.open_image()
        image.thumbnail((side, side))
        pixels = np.asarray(image.convert("RGB"))
        border = np.concatenate([pixels[0, ::8], pixels[-1, ::8], pixels[::8, 0], pixels[::8, -1]])
        canvas = Image.new("RGB", (side, side), tuple(np.median(border, axis=0).astype(int).tolist()))
        canvas.paste(image)
        mask = sample.open_mask().resize(image.size, Image.Resampling.NEAREST).crop((0, 0, side, side))

        grid_size = FEATURE_GRID_SIZE if self.has_features else 0
        features = np.zeros((FEATURE_CHANNELS, grid_size, grid_size), np.int8)
        if sample.teacher_features:
            features = np.frombuffer(sample.teacher_features, np.int8).reshape(features.shape)
        return [
            np.asarray(canvas),
            np.asarray(mask),
            np.array(image.size, np.float32),
            np.array(find_largest_garment(sample.class_areas, self.classes) or BACKGROUND_INDEX, np.uint8),
            sample.build_allowed_table(len(self.classes)),
            features,
            *sample.build_constraint_arrays(len(self.classes), self.constraint_count),
        ]
