import numpy as np
import pytest
import torch

from egmodel.config import ArchitectureConfig
from egmodel.errors import EgparseError
from egmodel.inference.engine import SlidingWindowEngine
from tests.fixtures.inference import (
    build_fp32_engine,
    get_compact_checkpoint,
    make_random_checkpoint,
    make_random_image,
    predict_with_naive_sliding_window,
)


@pytest.fixture(scope="module")
def checkpoint():
    return get_compact_checkpoint()


@pytest.fixture(scope="module")
def exact_engine(checkpoint):
    return build_fp32_engine(checkpoint, windows="exact")


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint.build_model()


@pytest.mark.parametrize("size", [(96, 64), (64, 96), (96, 40), (24, 16), (8, 96), (8, 8), (1, 1)])
def test_exact_mode_matches_naive_sliding_window(exact_engine, model, size):
    image = make_random_image(*size)
    (logits,) = exact_engine.predict_logits([image])
    np.testing.assert_allclose(logits, predict_with_naive_sliding_window(model, image), atol=2e-4)


@pytest.mark.parametrize(
    "architecture",
    [
        ArchitectureConfig(backbone="resnet18", width=32, epam=False, gpm=False),
        ArchitectureConfig(backbone="resnet18", width=32, epam=False, gpm=True),
        ArchitectureConfig(backbone="resnet18", width=32, epam=True, gpm=False),
    ],
    ids=["plain", "gpm", "epam"],
)
def test_exact_mode_matches_naive_sliding_window_for_each_architecture(architecture):
    checkpoint = make_random_checkpoint(architecture)
    image = make_random_image(64, 40)
    (logits,) = build_fp32_engine(checkpoint, windows="exact").predict_logits([image])
    expected = predict_with_naive_sliding_window(checkpoint.build_model(), image)
    np.testing.assert_allclose(logits, expected, atol=2e-4)


@pytest.mark.parametrize("windows", ["shared", "exact"])
def test_logits_do_not_depend_on_other_images_in_batch(checkpoint, windows):
    sizes = [(96, 64), (64, 96), (96, 64), (8, 8), (96, 64)]
    images = [make_random_image(*size, seed) for seed, size in enumerate(sizes)]
    engine = build_fp32_engine(checkpoint, windows=windows, batch_size=2)
    for image, batched_logits in zip(images, engine.predict_logits(images), strict=True):
        np.testing.assert_allclose(batched_logits, engine.predict_logits([image])[0], atol=2e-4)


def test_out_of_memory_error_halves_batch_size(checkpoint):
    def raise_if_batch_too_large(_module, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError

    engine = build_fp32_engine(checkpoint, batch_size=8)
    engine.backbone.register_forward_pre_hook(raise_if_batch_too_large)
    max_batch_size = 2
    assert len(engine.predict_logits([make_random_image(16, 16)] * 7)) == 7
    assert engine.batch_size == 2
    max_batch_size = 0
    with pytest.raises(torch.OutOfMemoryError):
        engine.predict_logits([make_random_image(16, 16)])


@pytest.mark.parametrize("name", ["windows", "precision"])
def test_unknown_option_value_error_names_parameter(checkpoint, name):
    with pytest.raises(EgparseError, match=f"Unknown {name} value 'fast'"):
        SlidingWindowEngine(checkpoint, **{name: "fast"})
