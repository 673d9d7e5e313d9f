"""Time data augmentation against the training step of the `compact` recipe."""

import argparse
from dataclasses import replace

import torch

from benchmarks.timing import describe_machine, measure_seconds
from egmodel.checkpoint import load_checkpoint
from egmodel.devices import select_device
from egmodel.training.batch_dataset import Batch, BatchDataset
from egmodel.training.distillation.features import FEATURE_CHANNELS, FeatureEncoder
from egmodel.training.recipes import RECIPES
from egmodel.training.trainer import Trainer
from pipelines.datasets.factory import open_dataset

TEACHER_FEATURE_MAP_SIZE = (32, 21)  # (height, width) for a CCP image


def generate_teacher_features():
    """Return encoded random teacher features. Only their shape affects the timing."""
    features = torch.randn(FEATURE_CHANNELS, *TEACHER_FEATURE_MAP_SIZE)
    return FeatureEncoder(features.flatten(1).T).encode(features)


def benchmark_steps(trainer: Trainer, step_count: int) -> str:
    """Return the augmentation throughput, and the fraction of a step that augmentation takes."""

    def load_batches() -> list[Batch]:
        batches = [trainer.dataset[step] for step in range(step_count)]
        torch.get_device_module(trainer.device).synchronize()
        return batches

    batches = load_batches()
    trainer.train_step(batches[0]).item()
    loading_seconds = measure_seconds(load_batches)
    training_seconds = measure_seconds(lambda: [trainer.train_step(batch).item() for batch in batches])
    loading_fraction = loading_seconds / (loading_seconds + training_seconds)
    crop_count = step_count * trainer.recipe.batch_size
    return f"{crop_count / loading_seconds:.0f} crops/s; {loading_fraction:.0%} of a step"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ccp", help="the path or URL of the CCP dataset")
    parser.add_argument("--steps", type=int, default=8, help="training steps in each timing")
    arguments = parser.parse_args()

    print(describe_machine())
    checkpoint = load_checkpoint()
    long_side = checkpoint.config.sliding_window.long_side
    teacher_features = generate_teacher_features()
    with open_dataset(arguments.ccp) as dataset:
        samples = [
            replace(sample, teacher_features=teacher_features)
            for sample in dataset.iter_samples(dataset.get_records("train"))
        ]
    device = select_device()
    recipe = RECIPES["compact"].for_device(device.type)
    batch_dataset = BatchDataset(
        samples, classes=dataset.classes, long_side=long_side, recipe=recipe, device=device
    )
    trainer = Trainer(checkpoint.build_model().train(), batch_dataset)
    print(f"{recipe.batch_size} crops of {recipe.crop_size}: {benchmark_steps(trainer, arguments.steps)}")


if __name__ == "__main__":
    main()
