import pytest
import torch

from egmodel.devices import supports_int8
from egmodel.errors import EgparseError
from egmodel.inference.engine import SlidingWindowEngine
from egmodel.inference.quantization import round_preserving_sums
from tests.fixtures.inference import (
    get_compact_checkpoint,
)


@pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="int8 requires AVX2")
def test_int8_requires_calibration():
    with pytest.raises(EgparseError, match="calibrated"):
        SlidingWindowEngine(get_compact_checkpoint(), precision="int8", device="cpu")


def test_round_preserving_sums_bounds_error_of_each_weight_and_kernel():
    weight = 20 * torch.randn(16, 16, 3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rounded = round_preserving_sums(weight)
    assert torch.equal(rounded, rounded.round())
    assert (rounded - weight).abs().max() < 1
    assert (rounded - weight).sum(dim=(2, 3)).abs().max() <= 0.5
