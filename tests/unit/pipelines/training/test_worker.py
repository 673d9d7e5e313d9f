from collections import Counter

import pytest

from egmodel.data.samples import Sample
from pipelines.training.worker import select_calibration_samples

CLASSES = ("background", "coat", "skin")


def make_samples(kind, count, class_indices, is_model_labelled=True):
    class_areas = dict.fromkeys(class_indices, 1)
    sample = Sample(
        id=kind, image=b"", mask=b"", class_areas=class_areas, is_model_labelled=is_model_labelled
    )
    return [sample] * count


@pytest.mark.parametrize(("step_count", "expected_counts"), [(1, {1}), (1000, {9, 10})])
def test_calibration_covers_every_kind_of_sample_equally(step_count, expected_counts):
    samples = make_samples("masks", 600, [0, 1, 2], False) + make_samples("worn", 9000, [0, 1, 2])
    samples += make_samples("flat", 3000, [0, 1]) + make_samples("negative", 20, [0])
    synthetic_samples = make_samples("synthetic", 50, [0, 1, 2], False)
    selected = select_calibration_samples(samples, synthetic_samples, CLASSES, step_count)
    counts = Counter(sample.id for sample in selected)
    assert counts.keys() == {"masks", "worn", "flat", "negative", "synthetic"}
    assert set(counts.values()) == expected_counts
