import pytest

from egmodel.errors import EgparseError
from pipelines.parsing.config import ParseConfig


def test_settings_id_equals_the_value_stored_in_existing_tables():
    assert ParseConfig("in", "out").settings_id == "ca1f51b69dade488"
    assert ParseConfig("in", "out", device="cuda").settings_id == "ca1f51b69dade488"
    assert ParseConfig("in", "out", windows="exact", precision="fp32").settings_id == "ea020637ffa09ee5"


@pytest.mark.parametrize("fraction", [-0.1, 5, float("nan")])
def test_max_failure_share_must_be_a_fraction(fraction):
    with pytest.raises(EgparseError, match=f"max_failure_share .* got {fraction}"):
        ParseConfig("in", "out", max_failure_share=fraction)
