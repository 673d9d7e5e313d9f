import json
import pickle

import pytest
from safetensors import safe_open
from safetensors.torch import load, save

from egmodel.checkpoint import BUNDLED_CHECKPOINT_PATH, Checkpoint, load_checkpoint
from egmodel.classes import CFPD_CLASSES
from egmodel.config import ArchitectureConfig
from egmodel.errors import EgparseError
from tests.fixtures.inference import (
    build_fp32_engine,
    get_compact_checkpoint,
    make_random_checkpoint,
    make_random_image,
)


def test_bundled_checkpoint_is_small_and_round_trips_to_same_id():
    bundled = load_checkpoint()
    assert BUNDLED_CHECKPOINT_PATH.stat().st_size <= 32e6
    assert bundled.config.classes == CFPD_CLASSES
    first = Checkpoint.create(bundled.build_model(), bundled.config, bundled.calibration, bundled.card)
    second = Checkpoint.create(first.build_model(), first.config, first.calibration, first.card)
    assert second.id == first.id


def test_8bit_weights_shrink_the_file_with_error_below_half_the_scale():
    checkpoint = get_compact_checkpoint()
    model = checkpoint.build_model()
    compressed = Checkpoint.create(model, checkpoint.config, use_8bit_weights=True)
    assert len(compressed.data) < 32e6 < len(checkpoint.data)
    for restored, original in zip(compressed.build_model().parameters(), model.parameters(), strict=True):
        assert (restored - original).abs().max() <= original.abs().max() / 253


def test_stored_backbone_keys_are_renamed_on_load():
    with safe_open(BUNDLED_CHECKPOINT_PATH, "np") as file:
        stored_keys = file.keys()
    bundled = load_checkpoint()
    assert "trunk.conv1.weight" in stored_keys
    assert "backbone.conv1.weight" in bundled.build_model().state_dict()
    assert {"backbone.layer2.0.conv1", "head.merge"} <= bundled.calibration.keys()


def test_checkpoint_rejects_other_files_by_name():
    truncated = BUNDLED_CHECKPOINT_PATH.read_bytes()[:-100]
    for data in (b"", pickle.dumps({"a": 1}), truncated):
        with pytest.raises(EgparseError, match=r"x\.pt is not an egparse checkpoint"):
            Checkpoint(data, "x.pt")


def test_checkpoint_rejects_newer_format_version():
    data = BUNDLED_CHECKPOINT_PATH.read_bytes()
    with pytest.raises(EgparseError, match="format 9"):
        Checkpoint(data.replace(b'format_version\\": 2', b'format_version\\": 9'))


def test_format_1_checkpoint_gives_the_same_logits():
    checkpoint = make_random_checkpoint(ArchitectureConfig(backbone="resnet18", width=32))
    format_1_config = {
        "architecture": {"trunk": "resnet18", "width": 32, "epam": True, "gpm": True},
        "geometry": {"long_side": 96, "window": 64, "stride": 16},
        "classes": CFPD_CLASSES,
        "cleanup": {"min_area": 0.0004, "min_confidence": 0.6, "min_rival": 0.15},
    }
    metadata = {"format_version": 1, "spec": format_1_config, "calibration": {}, "card": {}}
    stored = Checkpoint(save(load(checkpoint.data), {"egparse": json.dumps(metadata)}))
    assert stored.config == checkpoint.config
    images = [make_random_image(96, 64)]
    (logits,) = build_fp32_engine(stored).predict_logits(images)
    assert logits.shape[:2] == (12, 8)
    assert (logits == build_fp32_engine(checkpoint).predict_logits(images)[0]).all()
