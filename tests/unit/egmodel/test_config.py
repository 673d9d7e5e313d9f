import json

import pytest

from egmodel.config import PRESETS, ArchitectureConfig, ModelConfig, SlidingWindowConfig
from egmodel.errors import EgparseError


def test_from_dict_reads_format_1():
    stored = {
        "architecture": {"trunk": "resnet18", "width": 128, "epam": True, "gpm": True},
        "geometry": {"long_side": 480, "window": 320, "stride": 64},
        "classes": ["background", "dress"],
        "cleanup": {"min_area": 0.0004, "min_confidence": 0.6, "min_rival": 0.15},
    }
    config = ModelConfig.from_dict(stored)
    assert config.architecture == ArchitectureConfig(
        backbone="resnet18", width=128, output_stride=8, decoder=False
    )
    assert config.sliding_window == SlidingWindowConfig(
        long_side=480, window_size=320, stride=64, feature_stride=8
    )
    assert config.postprocessing.min_neighbor_probability == 0.15


def test_to_dict_round_trips_through_json():
    config = PRESETS["compact"]
    assert ModelConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config


def test_paper_preset_has_five_windows_at_any_resolution():
    sliding_window = PRESETS["paper"].sliding_window
    assert [rows.start for rows, _ in sliding_window.get_windows(600, 400)] == [0, 64, 128, 192, 200]
    assert sliding_window.get_input_size(6000, 4000) == (600, 400)


@pytest.mark.parametrize(
    ("window_size", "stride", "message"),
    [(60, 8, "window_size .* got 60"), (64, 0, "stride .* got 0"), (64, 72, r"stride \(72\)")],
)
def test_sliding_window_error_names_invalid_field(window_size, stride, message):
    with pytest.raises(EgparseError, match=message):
        SlidingWindowConfig(long_side=96, window_size=window_size, stride=stride)
