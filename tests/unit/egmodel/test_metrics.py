import numpy as np
import pytest

from egmodel.classes import IGNORE_INDEX
from egmodel.metrics import SegmentationMetrics


def test_metrics_match_their_definitions():
    metrics = SegmentationMetrics(("background", "hat", "skin", "bag", "belt"))
    target = np.array([0, 0, 1, 1, 2, IGNORE_INDEX], np.uint8)
    prediction = np.array([0, 1, 1, 1, 0, 3], np.uint8)
    metrics.update(target, prediction)
    results = metrics.compute()
    assert results["per_class_iou"] == pytest.approx({"background": 1 / 3, "hat": 2 / 3, "skin": 0})
    assert results["miou"] == pytest.approx(1 / 3)
    assert results["pixel_accuracy"] == pytest.approx(3 / 5)
    assert results["item_f1"] == pytest.approx(2 / 3)
    assert metrics.compute(class_names=["hat", "belt"])["miou"] == pytest.approx(2 / 3)
