from dataclasses import replace

import pytest
import torch
from safetensors.torch import save
from torchvision.models import resnet34

from egmodel.checkpoint import load_checkpoint
from egmodel.classes import CFPD_CLASSES
from egmodel.config import PRESETS
from egmodel.errors import EgparseError
from egmodel.training.initialization import (
    download_backbone,
    initialize_from_backbone,
    initialize_from_checkpoint,
)


def test_initialize_from_backbone_loads_only_matching_weights():
    weights = resnet34().state_dict()
    data = save(weights)
    model = initialize_from_backbone(data, PRESETS["compact"])
    assert torch.equal(model.backbone.layer4[1].conv2.weight, weights["layer4.1.conv2.weight"])
    with pytest.raises(EgparseError, match="resnet50"):
        initialize_from_backbone(data, PRESETS["paper"])


def test_download_backbone_failure_names_backbone_weights_option(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(EgparseError, match="--backbone-weights"):
        download_backbone("resnet34")


def test_initialize_from_checkpoint_keeps_classifier_rows_of_shared_classes():
    bundled = load_checkpoint()
    config = replace(bundled.config, classes=("background", "kimono", "dress"))
    model = initialize_from_checkpoint(bundled, config)
    expected = bundled.build_model().classifier.weight[CFPD_CLASSES.index("dress")]
    assert torch.equal(model.classifier.weight[2], expected)
