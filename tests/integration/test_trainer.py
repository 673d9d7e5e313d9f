"""Training steps of the full models, which are too slow for the unit tests."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, save

from egmodel.classes import CFPD_CLASSES
from egmodel.config import PRESETS
from egmodel.data.samples import Sample
from egmodel.data.synthetic import generate_sample
from egmodel.models.egresnet import EGResNet
from egmodel.training.batch_dataset import BatchDataset
from egmodel.training.distillation.features import FeatureEncoder
from egmodel.training.recipes import RECIPES
from egmodel.training.trainer import Trainer


@pytest.fixture(scope="module")
def samples():
    return [Sample.from_arrays(str(seed), *generate_sample(seed, (100, 150))) for seed in range(3)]


def build_trainer(preset, samples, *, steps, batch_size=1):
    torch.manual_seed(0)
    architecture = PRESETS[preset].architecture
    if preset == "compact":
        architecture = replace(architecture, backbone="resnet18")  # the same blocks, and faster
    recipe = replace(RECIPES[preset], steps=steps, batch_size=batch_size, crop_size=(32, 32))
    dataset = BatchDataset(
        samples, classes=CFPD_CLASSES, long_side=48, recipe=recipe, device=torch.device("cpu")
    )
    return Trainer(EGResNet(architecture, len(CFPD_CLASSES)), dataset)


def add_teacher_features(samples):
    features = torch.randn(6, 4, 8, generator=torch.Generator().manual_seed(0))
    encoded = FeatureEncoder(features.flatten(1).T).encode(features)
    return [replace(sample, teacher_features=encoded) for sample in samples]


def test_train_step_reduces_loss_of_paper_preset(samples):
    trainer = build_trainer("paper", samples, steps=100, batch_size=2)
    losses = [trainer.train_step(trainer.dataset[0]) for _ in range(4)]
    assert losses[-1] < losses[0] - 0.1


def test_resumed_trainer_matches_uninterrupted_trainer(samples):
    samples = add_teacher_features(samples)  # so that the state includes the projection
    uninterrupted = build_trainer("compact", samples, steps=3)
    resumed = build_trainer("compact", samples, steps=3)
    losses = uninterrupted.train()
    next(losses)
    resumed.load_state_dict(load(save(uninterrupted.state_dict())))
    assert resumed.step == 1
    assert [loss.item() for loss in resumed.train()] == pytest.approx(
        [loss.item() for loss in losses], rel=1e-5
    )


def test_teacher_features_change_backbone_update(samples):
    weights = []
    for train_samples in (samples, add_teacher_features(samples)):
        trainer = build_trainer("compact", train_samples, steps=3)
        next(trainer.train())
        weights.append(trainer.module.model.backbone.layer4[1].conv2.weight)
    assert not torch.equal(*weights)
