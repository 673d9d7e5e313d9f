"""Counts the persons in a label map from its connected components."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from egmodel.classes import BACKGROUND_INDEX, BODY_CLASSES
from egmodel.postprocessing.batched_rle import BatchedRunLengthMap

HEAD_CLASSES = ("face", "hair")
HEADWEAR_CLASSES = ("hat", "sunglass")
# An image shows a person if body classes cover this fraction of its items. Two hands suffice.
MIN_BODY_FRACTION = 0.015
# A head below this fraction of the largest head's area is not counted: it is a bystander or a detached
# strand of hair. A higher threshold would drop a head with short hair next to one with long hair.
MIN_RELATIVE_HEAD_AREA = 0.1


def count_persons(
    label_map: BatchedRunLengthMap, component_ids: Tensor, adjacent_pairs: Tensor, classes: tuple[str, ...]
) -> list[int]:
    """Count the heads of each image. An image with skin but no head has one person.

    A head is a group of hair and face components that are linked directly, or through skin or headwear.
    The link through skin joins the hair on both sides of a face that is labelled as skin.

    Args:
        label_map: The runs of a batch.
        component_ids: The first result of `label_map.label_components`.
        adjacent_pairs: The second result of `label_map.label_components`.
        classes: The class names, indexed by class id.
    """
    image_count = len(label_map.column_index.sizes)
    # There are at most as many components as runs. The unused slots are removed after the reduction.
    component_table = component_ids.new_zeros(3, len(component_ids))
    component_table[0].index_add_(0, component_ids, label_map.lengths)
    component_table[1].scatter_(0, component_ids, label_map.labels)
    component_table[2].scatter_(0, component_ids, label_map.column_index.image_index[label_map.columns])
    component_count = int(component_ids.max()) + 1
    areas, labels, image_indices = component_table[:, :component_count].cpu().numpy()
    is_body = np.array([label in BODY_CLASSES for label in classes])[labels]
    is_headwear = np.array([label in HEADWEAR_CLASSES for label in classes])[labels]
    is_head = np.array([label in HEAD_CLASSES for label in classes])[labels]

    pair_keys = torch.unique_consecutive(adjacent_pairs[0] * component_count + adjacent_pairs[1])
    first, second = np.divmod(np.unique(pair_keys.cpu().numpy()), component_count)
    is_linkable = is_body | is_headwear
    is_link = is_linkable[first] & is_linkable[second]
    roots = np.arange(component_count)
    for left, right in zip(first[is_link], second[is_link], strict=True):
        roots[roots == roots[left]] = roots[right]
    # Unlinked hair is fur or a part of a head that is already counted. Headwear without a head is carried.
    is_head_group = (np.bincount(roots) > 1) & (np.bincount(roots, is_head) > 0)
    head_areas = np.bincount(roots, areas * (is_head | is_headwear)) * is_head_group
    head_areas_by_image = defaultdict(list)
    for root in np.flatnonzero(head_areas):
        head_areas_by_image[image_indices[root]].append(head_areas[root])

    body_areas = np.bincount(image_indices, areas * is_body, image_count)
    item_areas = np.bincount(image_indices, areas * (labels != BACKGROUND_INDEX), image_count)
    person_counts = [0] * image_count
    for index in np.flatnonzero(body_areas > MIN_BODY_FRACTION * item_areas):
        min_head_area = MIN_RELATIVE_HEAD_AREA * max(head_areas_by_image[index], default=0)
        person_counts[index] = max(1, sum(bool(area >= min_head_area) for area in head_areas_by_image[index]))
    return person_counts
