"""Merges small and low-confidence components, and garments that are split between two labels."""

import numpy as np
import torch
from torch import Tensor

from egmodel.classes import get_garment_ids
from egmodel.config import ModelConfig, PostprocessingConfig
from egmodel.postprocessing.batched_rle import BatchedRunLengthMap
from egmodel.postprocessing.regions import Regions
from egmodel.postprocessing.upsampling import sample_probabilities

# The number of pixels from which the class probabilities of a component are estimated.
COMPONENT_SAMPLE_COUNT = 32


def remove_small_components(
    label_map: BatchedRunLengthMap, logits: Tensor, config: ModelConfig
) -> BatchedRunLengthMap:
    """Give each small or low-confidence component the most probable label of a larger adjacent one.

    If `min_confusion` is set, the parts of a garment that is split between labels then get one label.

    Args:
        label_map: The result of `upsample_argmax`.
        logits: Its logits, (N, grid height, grid width, classes).
        config: Provides the class names, and the area and probability thresholds.

    Returns:
        The relabelled map, on the same device.
    """
    component_ids, adjacent_pairs = label_map.label_components()
    components = Regions(label_map, component_ids)
    y, x = components.sample_pixels(COMPONENT_SAMPLE_COUNT)
    probabilities = sample_probabilities(logits, components, y, x)

    # Deduplicate on the device. Most duplicates are consecutive, and removing those needs no sort.
    pair_keys = adjacent_pairs[0] * len(components) + adjacent_pairs[1]
    pair_keys = pair_keys.unique_consecutive().unique()

    areas = components.areas.cpu().numpy()
    component_probabilities = probabilities.cpu().numpy()
    merged_labels = _merge_components(
        labels=components.labels.tolist(),
        areas=areas,
        image_areas=(components.image_heights * components.image_widths).cpu().numpy(),
        probabilities=component_probabilities,
        adjacent_pairs=[divmod(key, len(components)) for key in pair_keys.tolist()],
        config=config.postprocessing,
    )
    if (min_confusion := config.postprocessing.min_confusion) is not None:
        probability_sums = component_probabilities * areas[:, None]
        is_garment = np.isin(merged_labels, get_garment_ids(config.classes))
        image_indices = components.image_indices.cpu().numpy()
        for image_index in np.unique(image_indices[is_garment]):
            selected = is_garment & (image_indices == image_index)
            merged_labels[selected] = merge_split_garments(
                merged_labels[selected], probability_sums[selected], min_confusion
            )
    run_labels = torch.from_numpy(merged_labels).to(component_ids.device)[component_ids]
    return label_map.replace_labels(run_labels)


def _merge_components(
    *,
    labels: list[int],
    areas: np.ndarray,
    image_areas: np.ndarray,
    probabilities: np.ndarray,
    adjacent_pairs: list[tuple[int, int]],
    config: PostprocessingConfig,
) -> np.ndarray:
    """Return the label of each component after merging.

    Components are visited in order of increasing initial area. A merge adds the area, probabilities
    and neighbors of a component to its target, which affects later decisions. The loop is therefore
    sequential and runs on the host.
    """
    probability_sums = probabilities * areas[:, None]  # (components, classes)
    merged_areas = areas.tolist()
    min_areas = (config.min_area * image_areas).tolist()
    roots = np.arange(len(labels))  # The component that each component is currently part of.
    neighbors: list[set[int]] = [set() for _ in labels]
    for first, second in adjacent_pairs:
        neighbors[first].add(second)
        neighbors[second].add(first)

    for component in np.argsort(areas, kind="stable").tolist():
        area = merged_areas[component]
        class_sums = probability_sums[component]
        is_small = area < min_areas[component]
        is_confident = class_sums[labels[component]] >= config.min_confidence * area
        if is_confident and not is_small:
            continue
        neighbor_roots = {roots[neighbor] for neighbor in neighbors[component]}
        candidates = [
            (class_sums[labels[root]], root) for root in neighbor_roots if merged_areas[root] > area
        ]
        if not candidates:
            continue
        target_probability_sum, merge_target = max(candidates)
        if is_small or target_probability_sum >= config.min_neighbor_probability * area:
            roots[roots == component] = merge_target
            merged_areas[merge_target] += area
            probability_sums[merge_target] += class_sums
            neighbors[merge_target] |= neighbors[component]
    return np.array(labels)[roots]


def merge_split_garments(
    labels: np.ndarray, probability_sums: np.ndarray, min_confusion: float
) -> np.ndarray:
    """Give one label to the garments of an image that the model confuses with each other.

    Where one garment is split, each part has a high probability for the class of the other. Two real
    garments, such as a blazer over a t-shirt, have a low one, even if they touch and have one color.

    Args:
        labels: The label of each garment component of one image.
        probability_sums: The class probabilities summed over each component, (components, classes).
        min_confusion: See `PostprocessingConfig`.

    Returns:
        The new label of each component. A merged garment has the more probable of its two labels.
    """
    labels = labels.copy()
    sums_by_label = {label: probability_sums[labels == label].sum(axis=0) for label in np.unique(labels)}
    # The probabilities of a pixel sum to 1, so the sum over all classes is the area.
    for label in sorted(sums_by_label, key=lambda label: sums_by_label[label].sum()):
        if (sums := sums_by_label.get(label)) is None:
            continue
        larger_labels = [
            other for other, other_sums in sums_by_label.items() if other_sums.sum() > sums.sum()
        ]
        target = max(larger_labels, key=sums.__getitem__, default=None)
        if target is None or sums[target] < min_confusion * sums.sum():
            continue
        merged_sums = sums_by_label.pop(label) + sums_by_label.pop(target)
        merged_label = max((target, label), key=merged_sums.__getitem__)
        labels[np.isin(labels, (label, target))] = merged_label
        sums_by_label[merged_label] = merged_sums
    return labels
