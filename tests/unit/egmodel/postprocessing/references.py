"""Hypothesis strategies and a dense reference implementation for the postprocessing tests."""

from hypothesis import strategies as st

from egmodel.models.layers import resize_bilinear

side_lengths = st.one_of(st.integers(1, 4), st.integers(1, 90))
seeds = st.integers(0, 999)


def upsample_logits(logits, size):
    """Resize a (rows, columns, classes) tensor to a (height, width, classes) array."""
    return resize_bilinear(logits.permute(2, 0, 1)[None], size)[0].permute(1, 2, 0).numpy()
