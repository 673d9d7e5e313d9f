import pytest
import torch

from egmodel.config import PRESETS
from egmodel.models.egresnet import EGResNet
from egmodel.training.optimizers import build_optimizers, orthogonalize
from egmodel.training.recipes import RECIPES


@pytest.mark.parametrize("shape", [(16, 90), (90, 16)])
def test_orthogonalize_moves_singular_values_toward_one(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    update = orthogonalize((left * torch.logspace(0, -1.3, 16) @ right)[None])[0]
    torch.testing.assert_close(left.T @ update @ right.T, torch.eye(16), atol=0.35, rtol=0)


def test_recipe_prefixes_select_frozen_and_muon_parameters():
    model = EGResNet(PRESETS["compact"].architecture, 3)
    optimizers = build_optimizers(model.named_parameters(), RECIPES["compact"], torch.float32)
    muon_parameters = set(optimizers["muon"].param_groups[0]["params"])
    assert not model.backbone.conv1.weight.requires_grad
    assert model.backbone.layer4[1].conv2.weight in muon_parameters
    assert model.classifier.weight not in muon_parameters
    for prefix in RECIPES["compact"].frozen_prefixes + RECIPES["compact"].muon_prefixes:
        assert any(name.startswith(prefix) for name, _ in model.named_parameters()), prefix
