"""The entry point of a Ray Train worker, which runs the student job or the teacher job."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import torch

from egmodel.checkpoint import Checkpoint
from egmodel.classes import BODY_CLASSES, CFPD_CLASSES, is_garment
from egmodel.config import PRESETS, ModelConfig
from egmodel.data.image_io import preprocess_image
from egmodel.data.samples import Sample
from egmodel.data.synthetic import generate_sample
from egmodel.data.synthetic_charts import generate_chart
from egmodel.inference.quantization import compute_calibration
from egmodel.metrics import evaluate_model
from egmodel.models.egresnet import EGResNet
from egmodel.parser import Parser
from egmodel.training.batch_dataset import BatchDataset
from egmodel.training.initialization import initialize_from_backbone, initialize_from_checkpoint
from egmodel.training.recipes import RECIPES, Recipe
from pipelines.storage import StoragePath
from pipelines.training.config import StudentJobConfig, TeacherJobConfig, TrainJobConfig
from pipelines.training.run_directory import (
    INITIAL_WEIGHTS_FILENAME,
    RESULT_FILENAME,
    TRAIN_SAMPLES_FILENAME,
    VAL_SAMPLES_FILENAME,
    deserialize_samples,
    read_progress,
    serialize_samples,
)
from pipelines.training.teacher_job import run_teacher_job
from pipelines.training.train_loop import WorkerContext, fit_model

MAX_VAL_SAMPLES = 64  # for the training curve; the model card uses the whole split
MAX_CALIBRATION_SAMPLES = 48
SYNTHETIC_SEEDS = range(1000, 1400)  # disjoint from the seeds of the demo and the tests


def run_worker(
    directory: StoragePath, job_config: TrainJobConfig, *, rank: int, device: torch.device, cpu_count: int
) -> None:
    """Run one worker of a job. Rank 0 writes the result to the run directory.

    Args:
        directory: The run directory.
        job_config: What to train.
        rank: The worker's rank in the initialized process group.
        device: The worker's device.
        cpu_count: The number of torch's CPU threads.
    """
    torch.set_num_threads(cpu_count)
    torch.manual_seed(0)
    context = WorkerContext(
        directory=directory,
        rank=rank,
        device=device,
        progress=read_progress(directory),
    )
    train_samples = deserialize_samples((directory / TRAIN_SAMPLES_FILENAME).read())
    if isinstance(job_config, TeacherJobConfig):
        samples = run_teacher_job(context, job_config, train_samples)
        (directory / RESULT_FILENAME).write(serialize_samples(samples))
        return
    checkpoint = train_student(context, job_config, train_samples)
    if checkpoint:
        (directory / RESULT_FILENAME).write(checkpoint.data)


def train_student(
    context: WorkerContext, job_config: StudentJobConfig, train_samples: list[Sample]
) -> Checkpoint | None:
    """Train EG-ResNet and calibrate it for int8 inference.

    Args:
        context: The worker.
        job_config: The model, the recipe and the kind of initial weights.
        train_samples: The training split, including any pseudo-labelled samples.

    Returns:
        The checkpoint on rank 0, and None on the other ranks.
    """
    config = ModelConfig.from_dict(job_config.model_config)
    recipe = _build_student_recipe(job_config, config).for_device(context.device.type)
    initial_weights = (context.directory / INITIAL_WEIGHTS_FILENAME).read()
    if job_config.fine_tune:
        model = initialize_from_checkpoint(Checkpoint(initial_weights), config)
    else:
        model = initialize_from_backbone(initial_weights, config)

    synthetic_samples = _generate_synthetic_samples(recipe) if config.classes == CFPD_CLASSES else []
    dataset = BatchDataset(
        train_samples,
        synthetic_samples,
        classes=config.classes,
        long_side=config.sliding_window.long_side,
        recipe=recipe,
        device=context.device,
        seed=context.rank,
    )
    val_samples = deserialize_samples((context.directory / VAL_SAMPLES_FILENAME).read())[:MAX_VAL_SAMPLES]
    compute_val_miou = partial(_compute_miou, model, config, val_samples, context.device)
    fit_model(context, model, dataset, "Training", compute_val_miou if val_samples else None)
    if not context.is_rank_zero:
        return None

    calibration_samples = select_calibration_samples(
        train_samples, synthetic_samples, config.classes, recipe.steps
    )
    images = [preprocess_image(sample.image, config.sliding_window).pixels for sample in calibration_samples]
    calibration = compute_calibration(Checkpoint.create(model, config), images, str(context.device))
    return Checkpoint.create(model, config, calibration, {"synthetic_sample_count": len(synthetic_samples)})


def _build_student_recipe(job_config: StudentJobConfig, config: ModelConfig) -> Recipe:
    recipe = RECIPES[job_config.preset]
    if job_config.fine_tune:
        preset_window_size = PRESETS[job_config.preset].sliding_window.window_size
        recipe = recipe.for_fine_tuning().scale_crop_size(
            config.sliding_window.window_size / preset_window_size
        )
    return replace(recipe, steps=job_config.steps or recipe.steps)


def _generate_synthetic_samples(recipe: Recipe) -> list[Sample]:
    """Generate synthetic persons and size charts, but no more than `recipe` is expected to use."""
    max_crop_count = recipe.steps * recipe.batch_size
    seeds = SYNTHETIC_SEEDS[: math.ceil(max_crop_count * recipe.synthetic_fraction)]
    return [
        Sample.from_arrays(f"synthetic/{seed}", *(generate_sample if seed % 2 else generate_chart)(seed))
        for seed in seeds
    ]


def _compute_miou(model: EGResNet, config: ModelConfig, samples: list[Sample], device: torch.device) -> float:
    parser = Parser.load(Checkpoint.create(model, config), device=str(device))
    return evaluate_model(parser, samples, config.classes).compute()["miou"]


def select_calibration_samples(
    samples: list[Sample], synthetic_samples: list[Sample], classes: tuple[str, ...], step_count: int
) -> list[Sample]:
    """Return about equally many, evenly spaced samples of each kind, so that int8 clips none of them.

    A kind is a combination of the source of the mask, and of whether it has a garment and a body. Beyond
    one of each kind, there is at most one sample per training step, so that a short run stays short.
    """
    samples_by_kind = defaultdict(list)
    for is_synthetic, source_samples in enumerate((samples, synthetic_samples)):
        for sample in source_samples:
            names = [classes[index] for index in sample.class_areas]
            has_garment, has_body = any(map(is_garment, names)), any(name in BODY_CLASSES for name in names)
            samples_by_kind[is_synthetic, sample.is_model_labelled, has_garment, has_body].append(sample)
    count = max(len(samples_by_kind), min(MAX_CALIBRATION_SAMPLES, step_count))
    count_per_kind = math.ceil(count / len(samples_by_kind))
    selections = [kind[:: math.ceil(len(kind) / count_per_kind)] for kind in samples_by_kind.values()]
    return [sample for group in zip_longest(*selections) for sample in group if sample][:count]
