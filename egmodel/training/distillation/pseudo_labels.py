"""Full masks from a teacher's logits, within what each sample's weak label allows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from egmodel.classes import BACKGROUND_INDEX, IGNORE_INDEX
from egmodel.data.samples import ClassSet, Sample
from egmodel.models.layers import resize_bilinear
from egmodel.prefetch import map_with_prefetch
from egmodel.training.distillation.features import FeatureEncoder
from egmodel.training.distillation.teacher import Teacher, TeacherOutput
from egmodel.training.losses import compute_area_deficits

# An outfit seldom has two classes of one of these groups, so a split between them is one garment.
EXCLUSIVE_GROUPS = (("t-shirt", "blouse"), ("blazer", "coat"), ("jeans", "pants", "legging"))
MIN_CONFIDENCE = 0.45
MAX_AREA_BIAS = 4  # the largest logit that is added to a class to meet its minimum area
PCA_SAMPLE_COUNT = 512
GPU_BATCH_SIZE = 32


def generate_pseudo_labels(
    teacher: Teacher, samples: Sequence[Sample], classes: tuple[str, ...], *, with_features: bool
) -> Iterator[Sample]:
    """Yield `samples`, in any order, with their class sets resolved.

    Args:
        teacher: The fine-tuned teacher.
        samples: Fully or weakly labelled samples. A pixel whose class is given keeps it.
        classes: The class names.
        with_features: Whether to add the teacher's features, for feature distillation.
    """
    encoder = _fit_feature_encoder(teacher, samples) if with_features else None

    def encode_sample(result: tuple[Sample, np.ndarray, bytes]) -> Sample:
        sample, mask, features = result
        object_sets = {value: members for value, members in sample.class_sets.items() if len(members) == 1}
        labelled = Sample.from_arrays(sample.id, sample.image, mask, class_sets=object_sets)
        return replace(labelled, teacher_features=features, is_model_labelled=sample.is_model_labelled)

    results = (
        (
            sample,
            compute_pseudo_mask(output.logits, sample, classes),
            encoder.encode(output.features) if encoder else b"",
        )
        for sample, output in _predict_samples(teacher, samples)
    )
    with ThreadPoolExecutor() as executor:
        yield from map_with_prefetch(executor, encode_sample, results, GPU_BATCH_SIZE)


def _predict_samples(teacher: Teacher, samples: Sequence[Sample]) -> Iterator[tuple[Sample, TeacherOutput]]:
    batch_size = GPU_BATCH_SIZE if teacher.backbone.device.type == "cuda" else 1
    samples_by_size = defaultdict(list)
    for sample in samples:
        width, height = sample.open_image().size
        samples_by_size[teacher.get_input_size(width, height)].append(sample)
    batches = [batch for group in samples_by_size.values() for batch in batched(group, batch_size)]

    def load_batch(batch: Sequence[Sample]) -> list[np.ndarray]:
        return [teacher.resize_image(sample.open_image()) for sample in batch]

    with ThreadPoolExecutor() as executor:
        for batch, images in zip(batches, map_with_prefetch(executor, load_batch, batches, 4), strict=True):
            yield from zip(batch, teacher.predict(images), strict=True)


def _fit_feature_encoder(teacher: Teacher, samples: Sequence[Sample]) -> FeatureEncoder:
    """Fit on the positions that the teacher takes for foreground, or on all where it finds none."""
    features = []
    for _, output in _predict_samples(teacher, samples[:: max(8, len(samples) // PCA_SAMPLE_COUNT)]):
        logits = F.adaptive_avg_pool2d(output.logits, (output.features.shape[1], output.features.shape[2]))
        is_foreground = logits.argmax(dim=0) != BACKGROUND_INDEX
        features.append(
            output.features[:, is_foreground].T
            if is_foreground.any()
            else output.features[:, ::2, ::2].flatten(1).T
        )
    return FeatureEncoder(torch.cat(features))


@torch.inference_mode()
def compute_pseudo_mask(logits: Tensor, sample: Sample, classes: tuple[str, ...]) -> np.ndarray:
    """Choose each pixel's class among those that `sample` allows there.

    A class that is short of its minimum area gets a bias, and each item gets a single one of its
    alternative classes. A foreground pixel with no clear class is `IGNORE_INDEX`.

    Args:
        logits: The teacher's (classes, rows, columns) logits.
        sample: The image's full or weak label.
        classes: The class names.

    Returns:
        A uint8 mask of the size of `sample.mask`.
    """
    given_mask = torch.from_numpy(np.array(sample.open_mask())).to(logits.device).long()
    allowed = torch.from_numpy(sample.build_allowed_table(len(classes))).to(logits.device)[given_mask]
    logits = resize_bilinear(logits[None], given_mask.shape)[0].permute(1, 2, 0)  # (height, width, classes)
    logits = logits.masked_fill(~allowed, -torch.inf)
    if sample.area_constraints:
        coarse_logits = logits[::4, ::4].flatten(0, 1)
        logits = logits + _compute_area_bias(coarse_logits, sample)
    probabilities = logits.softmax(dim=2)
    if sample.is_model_labelled:
        class_masses = probabilities.sum(dim=(0, 1)).tolist()
        targets = torch.tensor(_choose_item_classes(class_masses, sample, classes), device=logits.device)
        probabilities = probabilities @ F.one_hot(targets, len(classes)).float()

    # The foreground is decided first, so that doubt between two garments does not favor the background.
    is_foreground = probabilities[..., BACKGROUND_INDEX] < 0.5
    probabilities[..., BACKGROUND_INDEX] = 0
    confidence, mask = probabilities.max(dim=2)
    mask = mask.masked_fill(confidence < MIN_CONFIDENCE * probabilities.sum(dim=2), IGNORE_INDEX)
    mask = mask.where(is_foreground, BACKGROUND_INDEX)
    return mask.where(allowed.sum(dim=2) > 1, given_mask).byte().cpu().numpy()


def _compute_area_bias(logits: Tensor, sample: Sample) -> Tensor:
    """Return the (classes,) bias that brings (pixels, classes) `logits` near the sample's minimum areas."""
    members, references, min_fractions = (
        torch.from_numpy(array).to(logits.device)
        for array in sample.build_constraint_arrays(logits.shape[1], len(sample.area_constraints))
    )
    allowed, bias = logits.isfinite(), logits.new_zeros(logits.shape[1])
    for _ in range(MAX_AREA_BIAS):
        deficits = compute_area_deficits(
            (logits + bias).softmax(dim=1), allowed, members, references, min_fractions
        )
        bias += (deficits.clamp(max=1)[:, None] * members).amax(dim=0)
    return bias


def _choose_item_classes(class_masses: list[float], sample: Sample, classes: tuple[str, ...]) -> list[int]:
    """Map each class to the one that takes over its probability: the likeliest alternative of its item."""
    items: list[ClassSet] = [constraint.classes for constraint in sample.area_constraints]
    item_classes = {index for item in items for index in item}
    for names in EXCLUSIVE_GROUPS:
        group = tuple(index for index, name in enumerate(classes) if name in names)
        if group and item_classes.isdisjoint(group):
            items.append(group)
    chosen = [max(item, key=class_masses.__getitem__) for item in items]
    targets = list(range(len(classes)))
    for item, target in zip(items, chosen, strict=True):
        for index in set(item).difference(chosen):
            targets[index] = target
    return targets
