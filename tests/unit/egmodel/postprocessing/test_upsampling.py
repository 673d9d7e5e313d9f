import numpy as np
import torch
from hypothesis import given

from egmodel.postprocessing.batched_rle import ColumnIndex
from egmodel.postprocessing.upsampling import upsample_argmax
from tests.unit.egmodel.postprocessing.references import seeds, side_lengths, upsample_logits


@given(side_lengths, side_lengths, seeds)
def test_upsample_argmax_matches_dense_argmax_for_two_classes(height, width, seed):
    logits = torch.from_numpy(np.random.default_rng(seed).normal(0, 1, (6, 5, 2)).astype(np.float32))
    (label_map,) = upsample_argmax(logits[None], ColumnIndex([(height, width)], logits.device)).to_maps()
    dense_logits = upsample_logits(logits, (height, width))
    is_untied = np.abs(dense_logits[..., 0] - dense_logits[..., 1]) > 1e-4
    assert (label_map.to_array() == dense_logits.argmax(axis=2))[is_untied].all()
