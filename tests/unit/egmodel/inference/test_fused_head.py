from itertools import product

import pytest
import torch

from egmodel.inference.fused_head import FusedHead, fold_batch_norm
from egmodel.models.layers import normalize_images
from tests.fixtures.inference import (
    get_compact_checkpoint,
    make_random_image,
)


@pytest.mark.parametrize(("height", "width"), [(80, 48), (48, 96), (96, 80)])
@torch.no_grad()
def test_fused_head_averages_merge_inputs_over_windows(height, width):
    model = get_compact_checkpoint().build_model()
    sliding_window = get_compact_checkpoint().config.sliding_window
    images = normalize_images(torch.from_numpy(make_random_image(height, width))[None])
    stage2_features, stage3_features, stage4_features, stage5_features = model.backbone(images)

    merge = model.gpm.merge
    model.gpm.merge = torch.nn.Identity()
    feature_map_size = stage5_features.shape[2:]
    input_sums = torch.zeros(1, merge[0].in_channels, *feature_map_size)
    window_counts = torch.zeros(feature_map_size)
    slices_by_axis = [
        sliding_window.get_window_slices(length, sliding_window.feature_stride) for length in feature_map_size
    ]
    for rows, columns in product(*slices_by_axis):
        attention = model.epam(stage4_features[..., rows, columns])
        input_sums[..., rows, columns] += model.gpm(stage5_features[..., rows, columns] * attention)
        window_counts[rows, columns] += 1
    expected = model.classifier(
        model.decoder(merge(input_sums / window_counts), [stage3_features, stage2_features])
    )
    assert window_counts.max() > 1

    model.gpm.merge = merge
    fold_batch_norm(model)
    logits = FusedHead(model, sliding_window)(model.backbone(images))
    torch.testing.assert_close(logits, expected, rtol=1e-7, atol=2e-4)
