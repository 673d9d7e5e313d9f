"""Extracts one item for each class in each image: its mask, area, position, confidence and color."""

from collections.abc import Sequence

import torch
from torch import Tensor

from egmodel.classes import BACKGROUND_INDEX, get_label_group, is_garment
from egmodel.config import ModelConfig
from egmodel.data.rle import RunLengthMap
from egmodel.postprocessing.batched_rle import BatchedRunLengthMap, ColumnIndex
from egmodel.postprocessing.cleanup import remove_small_components
from egmodel.postprocessing.colors import compute_item_colors
from egmodel.postprocessing.image_checks import compute_image_checks
from egmodel.postprocessing.persons import count_persons
from egmodel.postprocessing.regions import Regions
from egmodel.postprocessing.upsampling import sample_probabilities, upsample_argmax
from egmodel.results import ZONES, Item, ParseResult

# The number of pixels from which the confidence and the color of an item are estimated.
ITEM_SAMPLE_COUNT = 256


def extract_items(
    logits: Tensor,
    pixels: Tensor,
    sizes: Sequence[tuple[int, int]],
    opaque_masks: Sequence[RunLengthMap | None],
    config: ModelConfig,
) -> list[ParseResult]:
    """Postprocess a batch on its device. Only runs and per-region values are copied to the host.

    Args:
        logits: (N, grid height, grid width, classes).
        pixels: The uint8 RGB model input, (N, H, W, 3), on the device of `logits`.
        sizes: The full-resolution (height, width) of each image.
        opaque_masks: The `ModelInput.opaque_mask` of each image. Transparent pixels become background.
        config: Provides the class names and the postprocessing thresholds.

    Returns:
        One result for each image, at full resolution.
    """
    column_index = ColumnIndex(sizes, logits.device)
    label_map = upsample_argmax(logits, column_index)
    label_map = remove_small_components(label_map, logits, config)
    opaque_map = None
    if any(opaque_masks):
        masks = [mask or RunLengthMap.ones(*size) for mask, size in zip(opaque_masks, sizes, strict=True)]
        opaque_map = BatchedRunLengthMap.from_maps(masks, column_index)
        label_map = label_map.apply_mask(opaque_map)

    component_ids, adjacent_pairs = label_map.label_components()
    items_by_image = _build_items(label_map, component_ids, logits, pixels, config.classes)
    person_counts = count_persons(label_map, component_ids, adjacent_pairs, config.classes)
    image_checks = compute_image_checks(label_map, opaque_map, pixels, items_by_image, person_counts)
    return [
        ParseResult(
            height=image_map.height,
            width=image_map.width,
            items=items,
            checks=checks,
            run_length_map=image_map,
        )
        for image_map, items, checks in zip(label_map.to_maps(), items_by_image, image_checks, strict=True)
    ]


def _build_items(
    label_map: BatchedRunLengthMap,
    component_ids: Tensor,
    logits: Tensor,
    pixels: Tensor,
    classes: tuple[str, ...],
) -> list[list[Item]]:
    """Return the items of each image, ordered by class id."""
    items_by_image: list[list[Item]] = [[] for _ in range(len(logits))]
    (foreground_runs,) = (label_map.labels != BACKGROUND_INDEX).nonzero(as_tuple=True)
    if not len(foreground_runs):
        return items_by_image
    item_keys = label_map.column_index.image_index[label_map.columns] * len(classes) + label_map.labels
    regions = Regions(label_map, item_keys, foreground_runs)

    y, x = regions.sample_pixels(ITEM_SAMPLE_COUNT)
    probabilities = sample_probabilities(logits, regions, y, x)
    confidences = probabilities.gather(1, regions.labels[:, None])[:, 0]
    excluded_ids = torch.stack([regions.labels, torch.full_like(regions.labels, BACKGROUND_INDEX)], dim=1)
    alternative_confidences, alternative_ids = probabilities.scatter(1, excluded_ids, -1).max(dim=1)
    colors = compute_item_colors(_gather_pixels(pixels, regions, y, x))
    numeric_fields = {
        **_measure_geometry(regions),
        "label_id": regions.labels,
        "confidence": confidences.double().round(decimals=4),
        "alternative_confidence": alternative_confidences.double().round(decimals=4),
        "parts": _count_components(component_ids, regions),
    }
    values_by_field = {name: values.tolist() for name, values in numeric_fields.items()}
    alternative_labels = [classes[class_id] for class_id in alternative_ids.tolist()]
    zone_indices = _compute_zone_indices(regions).tolist()
    rle_counts = regions.encode_coco_rle()

    for index, image_index in enumerate(regions.image_indices.tolist()):
        fields = {name: values[index] for name, values in values_by_field.items()}
        label = classes[fields["label_id"]]
        fields["alternative_label"] = alternative_labels[index]
        if len(classes) == 2:  # The only other class is the background.
            fields |= {"alternative_label": None, "alternative_confidence": None}
        item = Item(
            label=label,
            is_garment=is_garment(label),
            mask={"size": list(label_map.column_index.sizes[image_index]), "counts": rle_counts[index]},
            zone=ZONES[zone_indices[index]],
            label_group=get_label_group(label),
            **vars(colors[index]),
            **fields,
        )
        items_by_image[image_index].append(item)
    return items_by_image


def _gather_pixels(pixels: Tensor, regions: Regions, y: Tensor, x: Tensor) -> Tensor:
    """Return the input pixels nearest to full-resolution coordinates, (regions, samples, 3)."""
    _, input_height, input_width, _ = pixels.shape
    # floor((y + 0.5) * input_height / image_height), in integer arithmetic
    input_y = (2 * y + 1) * input_height // (2 * regions.image_heights[:, None])
    input_x = (2 * x + 1) * input_width // (2 * regions.image_widths[:, None])
    return pixels[regions.image_indices[:, None], input_y, input_x]


def _measure_geometry(regions: Regions) -> dict[str, Tensor]:
    """Return the area, bounding box and position of each region, by `Item` field name."""

    def reduce_by_group(values: Tensor, group_ids: Tensor, reduction: str) -> Tensor:
        """Reduce by region or by image. The result has one slot per region, which suffices for both."""
        return torch.zeros_like(regions.areas).scatter_reduce(
            0, group_ids, values, reduction, include_self=False
        )

    areas = regions.areas.double()
    image_heights = regions.image_heights.double()
    y_min = reduce_by_group(regions.tops, regions.region_ids, "amin")
    y_max = reduce_by_group(regions.bottoms, regions.region_ids, "amax")
    # The centroid is the mean of the run centers, (top + bottom) / 2, weighted by run length.
    centroid_y = regions.sum_by_region(regions.lengths * (regions.tops + regions.bottoms)) / (2 * areas)
    centroid_x = regions.sum_by_region(regions.lengths * (2 * regions.x + 1)) / (2 * areas)

    # The foreground of an image is the union of its items.
    _, image_ids = regions.image_indices.unique_consecutive(return_inverse=True)
    foreground_tops = reduce_by_group(y_min, image_ids, "amin")[image_ids]
    foreground_bottoms = reduce_by_group(y_max, image_ids, "amax")[image_ids]
    foreground_areas = reduce_by_group(regions.areas, image_ids, "sum")[image_ids]
    return {
        "area_px": regions.areas,
        "area_frac": areas / (regions.image_heights * regions.image_widths),
        "area_share": areas / foreground_areas,
        "x_min": regions.x[regions.first_runs],
        "y_min": y_min,
        "x_max": regions.x[regions.last_runs] + 1,
        "y_max": y_max,
        "x_center": centroid_x / regions.image_widths,
        "y_top": y_min / image_heights,
        "y_center": centroid_y / image_heights,
        "y_bottom": y_max / image_heights,
        "y_in_figure": (centroid_y - foreground_tops) / (foreground_bottoms - foreground_tops),
    }


def _compute_zone_indices(regions: Regions) -> Tensor:
    """Return the index of the vertical third of the image that contains most of each region's pixels."""
    boundary_indices = torch.arange(4, device=regions.tops.device)
    zone_boundaries = (boundary_indices * regions.image_heights[:, None] + 2) // 3  # ceil(index * height / 3)
    zone_boundaries = zone_boundaries[regions.region_ids]  # (runs, 4)
    overlap_tops = regions.tops[:, None].maximum(zone_boundaries[:, :-1])
    overlap_bottoms = regions.bottoms[:, None].minimum(zone_boundaries[:, 1:])
    overlap_lengths = (overlap_bottoms - overlap_tops).clamp(min=0)  # (runs, 3)
    return regions.sum_by_region(overlap_lengths).argmax(dim=1)


def _count_components(component_ids: Tensor, regions: Regions) -> Tensor:
    """Return the number of connected components of each region."""
    # Ids are in order of first occurrence, so their running maximum rises by 1 at a component's first run.
    is_first_run = component_ids.cummax(0).values.diff(prepend=component_ids[:1] - 1)
    return regions.sum_by_region(is_first_run[regions.run_indices])
