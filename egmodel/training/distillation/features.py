"""Compressed teacher features, the targets of feature distillation.

A mask gives one class for each position. A feature also holds the part, the cut and the fabric, so a student
overfits it far less. After Romero et al., "FitNets: Hints for Thin Deep Nets".
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from egmodel.models.layers import resize_bilinear

FEATURE_CHANNELS = 128
FEATURE_GRID_SIZE = 28  # the grid is square, and is stretched over the image
QUANTIZATION_SCALE = 1 / 16  # the values have a mean square of about 1


class FeatureEncoder:
    """Keeps the principal components of the teacher's features, half whitened.

    Args:
        features: (positions, channels) examples to fit the projection on.
    """

    def __init__(self, features: Tensor) -> None:
        self.mean = features.mean(dim=0)
        variances, directions = torch.linalg.eigh(torch.cov(features.T, correction=0))
        deviations = variances[-FEATURE_CHANNELS:].clamp(min=1e-8).sqrt()
        projection = directions[:, -FEATURE_CHANNELS:] / (deviations * deviations.mean()).sqrt()
        self.projection = F.pad(projection, (0, FEATURE_CHANNELS - projection.shape[1]))

    def encode(self, features: Tensor) -> bytes:
        """Compress (channels, rows, columns) to int8 (FEATURE_CHANNELS, grid size, grid size)."""
        projected = ((features.permute(1, 2, 0) - self.mean) @ self.projection).permute(2, 0, 1)
        grid = resize_bilinear(projected[None], (FEATURE_GRID_SIZE, FEATURE_GRID_SIZE))
        quantized = (grid / QUANTIZATION_SCALE).round().clamp(-127, 127)
        return quantized.char().cpu().numpy().tobytes()
