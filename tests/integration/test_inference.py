"""Inference tests that take seconds each: ResNet-50 models, `torch.compile` and emulated precisions."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from egmodel.checkpoint import Checkpoint, load_checkpoint
from egmodel.config import PRESETS
from egmodel.data.image_io import preprocess_image
from egmodel.devices import supports_bf16, supports_int8
from egmodel.inference.engine import SlidingWindowEngine
from egmodel.inference.quantization import compute_calibration
from tests.fixtures.datasets import make_jpeg
from tests.fixtures.inference import (
    build_fp32_engine,
    get_compact_checkpoint,
    make_random_checkpoint,
    make_random_image,
    predict_with_naive_sliding_window,
)

CPU = torch.device("cpu")


def test_exact_mode_matches_naive_sliding_window_for_paper_architecture():
    checkpoint = make_random_checkpoint(PRESETS["paper"].architecture)
    image = make_random_image(64, 40)
    (logits,) = build_fp32_engine(checkpoint, windows="exact").predict_logits([image])
    expected = predict_with_naive_sliding_window(checkpoint.build_model(), image)
    np.testing.assert_allclose(logits, expected, atol=2e-4)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_torch_compile_captures_engine_as_one_graph():
    engine = build_fp32_engine(get_compact_checkpoint())
    images = [make_random_image(64, 56)]
    expected = engine.predict_logits(images)
    engine.compile(backend="eager", fullgraph=True)
    np.testing.assert_allclose(engine.predict_logits(images), expected, atol=2e-4)


def test_lower_precisions_agree_with_fp32(small_model):
    checkpoint = load_checkpoint(small_model)
    images = [preprocess_image(make_jpeg(0), checkpoint.config.sliding_window).pixels]

    def predict_labels(precision):
        return SlidingWindowEngine(checkpoint, precision=precision).predict_logits(images)[0].argmax(axis=2)

    expected = predict_labels("fp32")
    for precision in ("auto", "bf16", "fp16"):
        assert (predict_labels(precision) == expected).mean() > 0.95, precision


@pytest.mark.skipif(not supports_int8(CPU), reason="int8 requires AVX2")
def test_int8_bottleneck_blocks_correlate_with_fp32(monkeypatch):
    uncalibrated = make_random_checkpoint(replace(PRESETS["paper"].architecture, width=32))
    images = [make_random_image(56, 56)]
    calibration = compute_calibration(uncalibrated, images)
    checkpoint = Checkpoint.create(uncalibrated.build_model(), uncalibrated.config, calibration)
    (expected,) = SlidingWindowEngine(checkpoint, precision="fp32", device="cpu").predict_logits(images)
    for use_bf16 in {False, supports_bf16(CPU)}:
        monkeypatch.setattr("egmodel.inference.engine.supports_bf16", lambda _, result=use_bf16: result)
        (logits,) = SlidingWindowEngine(checkpoint, precision="int8", device="cpu").predict_logits(images)
        assert np.corrcoef(logits.ravel(), expected.ravel())[0, 1] > 0.97, f"{use_bf16=}"
