"""Segmentation metrics: mean IoU, pixel accuracy and item-level F1."""

from collections.abc import Collection, Iterable
from itertools import tee
from typing import TYPE_CHECKING, Any

import numpy as np

from egmodel.classes import IGNORE_INDEX, get_garment_ids
from egmodel.data.image_io import ModelInput, preprocess_image
from egmodel.data.samples import Sample

if TYPE_CHECKING:
    from egmodel.parser import Parser


class SegmentationMetrics:
    """Accumulates counts over images. The counts of several instances can be summed.

    Attributes:
        classes: The class names, indexed by class id.
        image_count: The number of `update` calls.
        confusion_matrix: Pixel counts, (target class, predicted class).
        item_counts: Image counts, (3, classes). The rows count the images that have the class in
            both masks, in the target, and in the prediction.
    """

    def __init__(self, classes: tuple[str, ...]) -> None:
        self.classes = classes
        self.image_count = 0
        self.confusion_matrix = np.zeros((len(classes), len(classes)), np.int64)
        self.item_counts = np.zeros((3, len(classes)), np.int64)

    def update(self, target: np.ndarray, prediction: np.ndarray) -> None:
        """Add one image.

        Args:
            target: uint8 class ids, with `IGNORE_INDEX` for unlabelled pixels.
            prediction: uint8 class ids, with the shape of `target`.
        """
        class_count = len(self.classes)
        pair_indices = target.astype(np.uint16) * class_count + prediction
        flat_counts = np.bincount(pair_indices.ravel(), minlength=(IGNORE_INDEX + 1) * class_count)
        pair_counts = flat_counts.reshape(IGNORE_INDEX + 1, class_count)  # (target, prediction)
        self.confusion_matrix += pair_counts[:class_count]

        is_in_target = pair_counts[:class_count].any(axis=1)
        # A class that is predicted only on ignored pixels counts too: it produces a row in `items`.
        is_in_prediction = pair_counts.any(axis=0)
        self.item_counts += [is_in_target & is_in_prediction, is_in_target, is_in_prediction]
        self.image_count += 1

    def merge_unlabelled_class(self, name: str, target_name: str) -> None:
        """Count the pixels predicted as `name` as `target_name`, if no target mask has the class `name`."""
        classes = [class_name.lower() for class_name in self.classes]
        if name not in classes or target_name not in classes:
            return
        index = classes.index(name)
        if not self.confusion_matrix[index].any():
            self.confusion_matrix[:, classes.index(target_name)] += self.confusion_matrix[:, index]
            self.confusion_matrix[:, index] = 0

    def compute(self, class_names: Collection[str] | None = None) -> dict[str, Any]:
        """Compute the metrics.

        Args:
            class_names: Restricts `miou` and `per_class_iou` to these classes. Classes that occur
                in no target are always excluded from both.

        Returns:
            `miou`, `pixel_accuracy`, `item_f1` (over (image, garment class) pairs), `per_class_iou`
            (by class name) and `images` (the image count).
        """
        true_positives = self.confusion_matrix.diagonal()
        target_areas = self.confusion_matrix.sum(axis=1)
        predicted_areas = self.confusion_matrix.sum(axis=0)
        union_areas = target_areas + predicted_areas - true_positives
        per_class_iou = {
            name: float(true_positives[index] / union_areas[index])
            for index, name in enumerate(self.classes)
            if target_areas[index] and (class_names is None or name in class_names)
        }
        garment_counts = self.item_counts[:, get_garment_ids(self.classes)]
        matched_count, target_count, predicted_count = garment_counts.sum(axis=1).tolist()
        return {
            "miou": sum(per_class_iou.values()) / max(len(per_class_iou), 1),
            "pixel_accuracy": int(true_positives.sum()) / max(int(target_areas.sum()), 1),
            "item_f1": 2 * matched_count / max(target_count + predicted_count, 1),
            "per_class_iou": per_class_iou,
            "images": self.image_count,
        }


def evaluate_model(
    parser: "Parser", samples: Iterable[Sample], classes: tuple[str, ...]
) -> SegmentationMetrics:
    """Parse labelled images and compare the results with their masks.

    Args:
        parser: The model to evaluate.
        samples: The labelled images. Consumed lazily.
        classes: The class names of the masks. They are matched to `parser.classes` by name.
            If no mask has a face, as in CCP, a predicted `face` counts as `skin`.

    Returns:
        The accumulated counts, over `classes` followed by the classes that only the model has.
    """

    def preprocess(sample: Sample) -> ModelInput:
        return preprocess_image(sample.image, parser.config.sliding_window)

    model_only_classes = [name for name in parser.classes if name not in classes]
    metrics = SegmentationMetrics((*classes, *model_only_classes))
    class_id_mapping = np.array([metrics.classes.index(name) for name in parser.classes], np.uint8)

    input_samples, target_samples = tee(samples)
    results = parser.iter_results(input_samples, preprocess)
    for sample, result in zip(target_samples, results, strict=True):
        metrics.update(np.asarray(sample.open_mask()), class_id_mapping[result.label_map])
    metrics.merge_unlabelled_class("face", "skin")
    return metrics
