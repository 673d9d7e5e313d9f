"""Train five heads on the same backbone with an equal budget, and print their test metrics."""

import argparse
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torchvision.models.segmentation.deeplabv3 import DeepLabHead

from benchmarks.baseline_models import NaiveSlidingWindow
from egmodel.config import ArchitectureConfig, ModelConfig, SlidingWindowConfig
from egmodel.data.samples import Sample
from egmodel.devices import select_device
from egmodel.metrics import SegmentationMetrics
from egmodel.models.egresnet import EGResNet
from egmodel.training.batch_dataset import BatchDataset
from egmodel.training.initialization import download_backbone, initialize_from_backbone
from egmodel.training.recipes import RECIPES, Augmentation, Recipe
from egmodel.training.trainer import Trainer
from pipelines.datasets.factory import open_dataset

DEEPLAB_HEAD = "DeepLabv3 head"
HEADS = {
    "baseline": {"epam": False, "gpm": False},
    "with EPAM": {"epam": True, "gpm": False},
    "with GPM": {"epam": False, "gpm": True},
    "with both": {"epam": True, "gpm": True},
    DEEPLAB_HEAD: {"epam": False, "gpm": False},
}
# A reduced input size, so that a small step budget still covers a few epochs.
MODEL_CONFIG = ModelConfig(
    architecture=ArchitectureConfig(backbone="resnet18", width=128),
    sliding_window=SlidingWindowConfig(long_side=192, window_size=128, stride=32),
)


def build_recipe(step_count: int) -> Recipe:
    return replace(
        RECIPES["compact"],
        steps=step_count,
        batch_size=8,
        crop_size=(128, 128),
        augmentation=Augmentation(scale=(0.8, 1.3), color_jitter=1),
        loss_stride=2,
        muon_prefixes=(),  # AdamW for all parameters, so that every head has the same optimizer.
        backbone_lr=1e-3,
    )


def build_model(head_name: str, backbone_weights: bytes) -> EGResNet:
    torch.manual_seed(0)
    architecture = replace(MODEL_CONFIG.architecture, **HEADS[head_name])
    model = initialize_from_backbone(backbone_weights, replace(MODEL_CONFIG, architecture=architecture))
    if head_name == DEEPLAB_HEAD:
        # DeepLabHead ends in its own classifier.
        model.gpm = DeepLabHead(model.backbone.stage5_channels, len(MODEL_CONFIG.classes))
        model.classifier = nn.Identity()
    return model


def train_model(model: EGResNet, samples: list[Sample], recipe: Recipe, device: torch.device) -> None:
    long_side = MODEL_CONFIG.sliding_window.long_side
    dataset = BatchDataset(
        samples, classes=MODEL_CONFIG.classes, long_side=long_side, recipe=recipe, device=device
    )
    for _ in Trainer(model, dataset).train():
        pass


def compute_metrics(model: EGResNet, samples: list[Sample], device: torch.device) -> dict:
    """Evaluate with the naive sliding window, because the engine cannot run a DeepLabv3 head."""
    predictor = NaiveSlidingWindow(model.eval(), MODEL_CONFIG.sliding_window, device=str(device))
    metrics = SegmentationMetrics(MODEL_CONFIG.classes)
    for sample in samples:
        metrics.update(np.asarray(sample.open_mask()), predictor.predict_label_map(sample.open_image()))
    return metrics.compute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ccp", help="the path or URL of the CCP dataset")
    parser.add_argument("steps", type=int, nargs="?", default=200, help="training steps for each head")
    arguments = parser.parse_args()

    with open_dataset(arguments.ccp) as dataset:
        train_samples = list(dataset.iter_samples(dataset.get_records("train")))
        test_samples = list(dataset.iter_samples(dataset.get_records("test")))
    recipe = build_recipe(arguments.steps)
    backbone_weights = download_backbone(MODEL_CONFIG.architecture.backbone)
    device = select_device()
    for head_name in HEADS:
        model = build_model(head_name, backbone_weights)
        train_model(model, train_samples, recipe, device)
        metrics = compute_metrics(model, test_samples, device)
        print(f"| {head_name} | {metrics['miou']:.3f} | {metrics['pixel_accuracy']:.3f} |", flush=True)


if __name__ == "__main__":
    main()
