"""The teacher job: fine-tunes the teacher on full and weak labels, and then resolves the weak ones."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from egmodel.checkpoint import Checkpoint
from egmodel.classes import BACKGROUND_INDEX
from egmodel.data.annotations import Annotation
from egmodel.data.samples import Sample
from egmodel.parser import Parser
from egmodel.training.batch_dataset import BatchDataset
from egmodel.training.distillation.faces import split_face_from_skin
from egmodel.training.distillation.pseudo_labels import generate_pseudo_labels
from egmodel.training.distillation.teacher import Teacher
from egmodel.training.distillation.weak_labels import build_weak_sample
from egmodel.training.recipes import TEACHER_LONG_SIDE, TEACHER_RECIPE
from pipelines.training.config import TeacherJobConfig
from pipelines.training.run_directory import (
    ANNOTATIONS_FILENAME,
    OUTLINE_MODEL_FILENAME,
    deserialize_annotations,
)
from pipelines.training.train_loop import WorkerContext, fit_model

CPU_STEP_COUNT = 400  # the default where there is no GPU


def run_teacher_job(
    context: WorkerContext, job_config: TeacherJobConfig, train_samples: list[Sample]
) -> list[Sample]:
    """Train the teacher, and label the annotated images in the run directory with it.

    Args:
        context: The worker.
        job_config: The teacher's weights and step count, and what to return.
        train_samples: The samples that have full masks.

    Returns:
        The model-labelled samples, after `train_samples` if `include_train_samples` is set.
    """
    classes = tuple(job_config.classes)
    teacher = Teacher(job_config.weights, len(classes))
    annotations = deserialize_annotations((context.directory / ANNOTATIONS_FILENAME).read())
    labelled_classes = {classes[index] for sample in train_samples for index in sample.class_areas}
    with ThreadPoolExecutor() as executor:
        if "face" in classes and "face" not in labelled_classes and "skin" in labelled_classes:
            train_samples = list(executor.map(partial(split_face_from_skin, classes=classes), train_samples))
        weak_samples = list(executor.map(partial(build_weak_sample, classes=classes), annotations))

    default_step_count = CPU_STEP_COUNT if context.device.type == "cpu" else TEACHER_RECIPE.steps
    recipe = replace(TEACHER_RECIPE, steps=job_config.steps or default_step_count)
    dataset = BatchDataset(
        train_samples + _add_outlines(context, annotations, weak_samples, classes),
        classes=classes,
        long_side=TEACHER_LONG_SIDE,
        recipe=recipe.for_device(context.device.type),
        device=context.device,
    )
    fit_model(context, teacher, dataset, "Training the teacher")

    # The outlines are left out here, so that the teacher can correct them.
    inputs = (train_samples if job_config.include_train_samples else []) + weak_samples
    samples = []
    for sample in generate_pseudo_labels(teacher, inputs, classes, with_features=job_config.extract_features):
        samples.append(sample)
        context.report_progress("Pseudo-labeling", len(samples), len(inputs))
    input_positions = {sample.id: position for position, sample in enumerate(inputs)}
    return sorted(samples, key=lambda sample: input_positions[sample.id])


def _add_outlines(
    context: WorkerContext,
    annotations: list[Annotation],
    weak_samples: list[Sample],
    classes: tuple[str, ...],
) -> list[Sample]:
    """Constrain product-only images by the bundled model's outlines.

    With only a tag and a minimum area, the teacher drifts toward labelling a flat garment as background.
    """
    indices = [
        index
        for index, (annotation, sample) in enumerate(zip(annotations, weak_samples, strict=True))
        if annotation.is_product_only and BACKGROUND_INDEX not in sample.class_areas  # no plain backdrop
    ]
    samples = list(weak_samples)
    if indices:
        checkpoint = Checkpoint((context.directory / OUTLINE_MODEL_FILENAME).read())
        parser = Parser.load(checkpoint, device=str(context.device))
        results = parser.parse(annotations[index].image for index in indices)
        for index, result in zip(indices, results, strict=True):
            outline = result.run_length_map.to_array() != BACKGROUND_INDEX
            samples[index] = build_weak_sample(annotations[index], classes, outline)
    return samples
