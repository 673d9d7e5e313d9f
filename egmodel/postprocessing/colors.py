"""The primary and the secondary color of an item."""

from dataclasses import dataclass

import torch
from torch import Tensor

from egmodel.postprocessing.color_names import COLOR_NAMES, convert_to_lab, load_color_classifier

# Every n-th sample is the center of a candidate cluster. An odd step does not alias with regular stripes.
CANDIDATE_STEP = 9
# Distances in the space of `_normalize_illumination`. From white, a shadow is at 13 and black at 57.
CLUSTER_RADIUS = 18
MIN_SECONDARY_DISTANCE = 30
MIN_SECONDARY_FRACTION = 0.15


@dataclass(frozen=True)
class ItemColors:
    """The color fields of an `Item`."""

    color_name: str
    color_hex: str
    secondary_color_name: str | None = None
    secondary_color_hex: str | None = None
    secondary_color_frac: float | None = None


def compute_item_colors(samples: Tensor) -> list[ItemColors]:
    """Name the color of each item, and find its secondary color.

    The classifier names the item from all its samples, and also names overlapping clusters of similar
    samples. The primary cluster has the most samples, weighted by its probability of the item's name.
    The secondary cluster is the largest one that has another name and is far from the primary cluster.

    Args:
        samples: uint8 sRGB pixels, (items, samples, 3).
    """
    classifier = load_color_classifier(samples.device)
    lab = convert_to_lab(samples.double())
    embeddings = classifier.embed_pixels(lab)  # (items, samples, width)
    name_indices = classifier.head(embeddings.mean(dim=1)).argmax(dim=1)

    points = _normalize_illumination(lab)
    distances = torch.cdist(points[:, ::CANDIDATE_STEP], points)  # (items, clusters, samples)
    is_member = distances < CLUSTER_RADIUS
    membership = is_member.double()
    cluster_sizes = membership.sum(dim=2)
    cluster_probabilities = classifier.head(membership @ embeddings / cluster_sizes[..., None]).softmax(dim=2)
    cluster_name_indices = cluster_probabilities.argmax(dim=2)

    items = torch.arange(len(samples), device=samples.device)
    # Rounding makes clusters with the same members tie exactly, so that the first one is selected.
    primary_scores = (cluster_sizes * cluster_probabilities[items, :, name_indices]).round(decimals=6)
    primary_clusters = primary_scores.argmax(dim=1)
    is_primary = is_member[items, primary_clusters]  # (items, samples)

    is_distinct = distances[items, primary_clusters, ::CANDIDATE_STEP] >= MIN_SECONDARY_DISTANCE
    is_distinct &= cluster_name_indices != name_indices[:, None]
    exclusive_sizes = (membership @ (~is_primary).double()[..., None])[..., 0] * is_distinct
    secondary_sizes, secondary_clusters = exclusive_sizes.max(dim=1)
    is_secondary = is_member[items, secondary_clusters] & ~is_primary

    hex_colors = _find_representatives(samples, torch.stack([is_primary, is_secondary], dim=1))
    colors = []
    for name_index, secondary_index, secondary_fraction, (primary_hex, secondary_hex) in zip(
        name_indices.tolist(),
        cluster_name_indices[items, secondary_clusters].tolist(),
        (secondary_sizes / samples.shape[1]).tolist(),
        hex_colors,
        strict=True,
    ):
        secondary = (COLOR_NAMES[secondary_index], secondary_hex, secondary_fraction)
        is_plain = secondary_fraction < MIN_SECONDARY_FRACTION
        colors.append(ItemColors(COLOR_NAMES[name_index], primary_hex, *(() if is_plain else secondary)))
    return colors


def _normalize_illumination(lab: Tensor) -> Tensor:
    """Map CIELAB to a space in which a change of illumination moves a color by a short distance.

    Illumination scales lightness and chroma together, so chroma is divided by lightness. The offset
    keeps the noise of dark pixels from being amplified.
    """
    lightness = lab[..., :1] + 40
    return torch.cat([55 * lightness.log(), 100 * lab[..., 1:] / lightness], dim=-1)


def _find_representatives(samples: Tensor, is_member: Tensor) -> list[list[str]]:
    """Return "#rrggbb" of the member nearest to the mean of each cluster, which occurs in the item.

    Args:
        samples: uint8 sRGB pixels, (items, samples, 3).
        is_member: (items, clusters, samples).
    """
    # All values are integers, so the result is exact on every device.
    membership = is_member.double()
    means = (membership @ samples.double() / membership.sum(dim=2, keepdim=True).clamp(min=1)).round()
    distances = torch.cdist(means, samples.double(), p=1).masked_fill(~is_member, torch.inf)
    representatives = samples.take_along_dim(distances.argmin(dim=2)[..., None], dim=1)
    return [[f"#{bytes(rgb).hex()}" for rgb in clusters] for clusters in representatives.tolist()]
