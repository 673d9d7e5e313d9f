"""Pseudo-labeling: masks for weakly labelled images, from a teacher that is fine-tuned on all images."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from egmodel.checkpoint import load_checkpoint
from egmodel.classes import IGNORE_INDEX
from egmodel.data.annotations import Annotation
from egmodel.data.samples import Sample
from pipelines.datasets.directory import DatasetWriter
from pipelines.datasets.factory import open_dataset
from pipelines.progress import ProgressReporter
from pipelines.storage import StoragePath, resolve_path
from pipelines.storage.filenames import UniqueFilenameAllocator
from pipelines.training.config import TeacherConfig, TeacherJobConfig
from pipelines.training.run_directory import (
    ANNOTATIONS_FILENAME,
    OUTLINE_MODEL_FILENAME,
    TRAIN_SAMPLES_FILENAME,
    deserialize_samples,
    run_training_job,
    serialize_annotations,
    serialize_samples,
)
from pipelines.training.weak_labels import load_weak_labels

logger = logging.getLogger(__name__)

README_TEXT = "These masks are model-labelled, by `egparse label`. No person has checked them.\n"


@contextmanager
def generate_pseudo_labels(
    train_samples: list[Sample],
    annotations: list[Annotation],
    *,
    classes: tuple[str, ...],
    config: TeacherConfig,
    base_directory: StoragePath,
    run_id: str,
    reporter: ProgressReporter,
    include_train_samples: bool = False,
    extract_features: bool = False,
) -> Iterator[list[Sample]]:
    """Run the teacher job. Its result is kept for a rerun unless the `with` block succeeds.

    Args:
        train_samples: The labelled samples on which the teacher is fine-tuned.
        annotations: The images to pseudo-label.
        classes: The class names, background first.
        config: The teacher's weights, its step count and where it runs.
        base_directory: The directory that contains `_runs/`.
        run_id: The owner of the lease on the run directory.
        reporter: Receives the job's progress and log lines.
        include_train_samples: Whether to yield `train_samples` too, with faces split from skin.
        extract_features: Whether to compute teacher features for feature distillation.

    Yields:
        The pseudo-labelled samples, after `train_samples` if those are included.
    """
    # The job has another working directory, so a local path must be absolute.
    weights_path = resolve_path(config.teacher_weights)
    job_config = TeacherJobConfig(
        classes=list(classes),
        weights=weights_path.url if weights_path.exists() else config.teacher_weights,
        steps=config.teacher_steps,
        include_train_samples=include_train_samples,
        extract_features=extract_features,
        device=config.device,
    )
    input_files = {
        TRAIN_SAMPLES_FILENAME: serialize_samples(train_samples),
        OUTLINE_MODEL_FILENAME: load_checkpoint().data,
        ANNOTATIONS_FILENAME: serialize_annotations(annotations),
    }
    with run_training_job(
        job_config,
        input_files,
        base_directory=base_directory,
        ray_address=config.ray_address,
        run_id=run_id,
        reporter=reporter,
    ) as output:
        yield deserialize_samples(output.result)


def write_pseudo_labeled_dataset(
    dataset_url: str, destination: str, config: TeacherConfig, reporter: ProgressReporter
) -> int:
    """Pseudo-label weakly labelled images, and write them as a dataset that `egparse train` reads.

    Args:
        dataset_url: The labelled dataset, whose training split fine-tunes the teacher.
        destination: A new directory for the images and their masks.
        config: The sources of weak labels and the teacher's settings.
        reporter: Receives the job's progress and log lines.

    Returns:
        The number of images written.
    """
    with open_dataset(dataset_url, config.images) as dataset:
        train_samples = list(dataset.iter_samples(dataset.get_records("train"), for_training=True))
        annotations = load_weak_labels(dataset, config).annotations
    root = resolve_path(destination)
    writer = DatasetWriter(root, dataset.classes)
    allocator = UniqueFilenameAllocator()
    with generate_pseudo_labels(
        train_samples,
        annotations,
        classes=dataset.classes,
        config=config,
        base_directory=root,
        run_id=uuid.uuid4().hex,
        reporter=reporter,
    ) as samples:
        for sample in samples:
            writer.add_sample(allocator.allocate(sample.id), sample.image, _resolve_class_sets(sample))
        (root / "README.txt").write(README_TEXT.encode())
    logger.info("Wrote %d model-labelled images to %s", len(samples), root)
    return len(samples)


def _resolve_class_sets(sample: Sample) -> np.ndarray:
    """Return the mask of `sample`, with each key of `class_sets` replaced by its only class, or ignored."""
    lookup_table = np.arange(256, dtype=np.uint8)
    for value, class_set in sample.class_sets.items():
        lookup_table[value] = class_set[0] if len(class_set) == 1 else IGNORE_INDEX
    return lookup_table[np.asarray(sample.open_mask())]
