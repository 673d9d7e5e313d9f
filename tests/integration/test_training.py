"""The training pipeline and `egparse label`, from a dataset to a registry."""

import subprocess
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

from egmodel.classes import CFPD_CLASSES
from egmodel.training.recipes import RECIPES
from pipelines.datasets.factory import open_dataset
from pipelines.progress import NullProgressReporter
from pipelines.registry.store import ModelRegistry
from pipelines.storage import resolve_path
from pipelines.training import pipeline, run_directory, teacher_job
from pipelines.training.config import TrainConfig, deserialize_job_config
from pipelines.training.initial_weights import load_initial_weights
from pipelines.training.worker import run_worker
from tests.fixtures.datasets import make_cfpd_zip, write_dataset, write_images
from tests.fixtures.processes import BIN_DIRECTORY, run_command, wait_until
from tests.unit.pipelines.datasets.masks import read_masks


@pytest.fixture
def teacher_config(tmp_path):
    """The TeacherConfig fields for a tiny teacher and two tag-only images."""
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=8, num_attention_heads=1)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dino")
    write_images(tmp_path / "shop", [0, 1])
    # A plain backdrop is background whatever the teacher predicts, and this teacher is almost untrained.
    ImageOps.expand(Image.open(tmp_path / "shop/001.jpg"), 32, "white").save(tmp_path / "shop/001.jpg")
    (tmp_path / "tags.csv").write_text("uri,tags\nshop/000.jpg,Dress; shoe\nshop/001.jpg,coat|sweater\n")
    return {"tags": str(tmp_path / "tags.csv"), "teacher_weights": str(tmp_path / "dino"), "teacher_steps": 3}


@pytest.fixture
def in_process_jobs(monkeypatch):
    """Run the single worker of each training job in this process, to test what it computes."""

    @contextmanager
    def submit_job(module, config_file, **_):
        directory = resolve_path(config_file.url.rpartition("/")[0])
        job_config = deserialize_job_config(config_file.read())
        run_worker(
            directory, job_config, rank=0, device=torch.device("cpu"), cpu_count=torch.get_num_threads()
        )
        yield SimpleNamespace(is_running=lambda: False)

    monkeypatch.setattr(run_directory, "submit_job", submit_job)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_cfpd_archive_on_s3_has_exact_masks(s3):
    data, expected = make_cfpd_zip([7, 1203, 45])
    archive = resolve_path(s3.create_bucket()) / "cfpd.zip"
    archive.write(data)
    np.testing.assert_equal(read_masks(archive, for_training=True), expected)


def test_two_workers_resume_after_kill_and_end_with_equal_weights(tmp_path, small_model, monkeypatch):
    classes = ("background", "person")
    dataset = write_dataset(tmp_path / "data", 5, classes, lambda mask: mask.clip(0, 1))
    registry = tmp_path / "registry"
    options = ["--init", small_model, "--max-steps", "2", "--workers", "2"]
    with subprocess.Popen([BIN_DIRECTORY / "egparse", "train", dataset, registry, *options]) as process:
        wait_until(lambda: list(registry.glob("_runs/*/state.safetensors")) or process.poll())
        process.kill()

    trained_models = []
    train_model = pipeline.train_model

    def record_trained_model(*args):
        trained_models.append(train_model(*args))
        return trained_models[-1]

    monkeypatch.setattr(pipeline, "train_model", record_trained_model)
    config = TrainConfig(dataset, str(registry), init=small_model, max_steps=2, workers=2)
    result = pipeline.run_training(config, NullProgressReporter())

    progress = trained_models[0].progress
    assert progress.resumed_at_step == 1
    assert len(progress.weight_digests) == 2
    assert len(set(progress.weight_digests)) == 1
    assert ModelRegistry(str(registry)).load_version("v1").config.classes == classes
    assert "Not promoted over bundled: it has different classes" in result.format_summary()
    assert "| person |" in (registry / "versions/v1/card.md").read_text()
    assert not list(registry.glob("_runs/*"))


def test_label_command_writes_masks_constrained_by_tags(tmp_path, teacher_config):
    teacher_config["negatives"] = write_images(tmp_path / "scenes", [2])
    options = [f"--{name.replace('_', '-')}={value}" for name, value in teacher_config.items()]
    run_command("egparse", "label", write_dataset(tmp_path / "data", 5), tmp_path / "labelled", *options)
    with open_dataset(str(tmp_path / "labelled")) as dataset:
        negative_classes, outfit_classes, garment_only_classes = (
            {dataset.classes[index] for index in sample.class_areas}
            for sample in dataset.iter_samples(dataset.records)
        )
    assert negative_classes == {"background"}
    assert outfit_classes <= {"background", "dress", "shoe", "face", "hair", "skin"}
    assert garment_only_classes in ({"background", "coat"}, {"background", "sweater"})
    assert "model-labelled" in (tmp_path / "labelled/README.txt").read_text()


@pytest.mark.usefixtures("in_process_jobs")
@pytest.mark.parametrize("uses_distillation", [True, False])  # the `paper` recipe does not
def test_student_receives_pseudo_labels_and_features_if_recipe_distills(
    tmp_path, teacher_config, small_model, monkeypatch, uses_distillation
):
    recipe = replace(RECIPES["compact"], batch_size=2, distillation_weight=float(uses_distillation))
    monkeypatch.setitem(RECIPES, "compact", recipe)
    monkeypatch.setattr(teacher_job, "TEACHER_RECIPE", replace(teacher_job.TEACHER_RECIPE, batch_size=2))
    face_index, skin_index = map(CFPD_CLASSES.index, ("face", "skin"))
    dataset = write_dataset(
        tmp_path / "data", 5, remap_mask=lambda mask: np.where(mask == face_index, skin_index, mask)
    )
    config = TrainConfig(dataset, str(tmp_path / "registry"), init=small_model, max_steps=1, **teacher_config)
    with pipeline.open_training_run(config, NullProgressReporter(), "test-run") as context:
        data = pipeline.prepare_data(context)
        initial_weights = load_initial_weights(config, data.dataset.classes)
        data = pipeline.add_pseudo_labels(context, data, initial_weights)
        model = pipeline.train_model(context, data, initial_weights)
        candidate = pipeline.evaluate_candidate(context, data, initial_weights, model)

        (weights_path,) = tmp_path.glob(f"registry/_runs/*/{run_directory.INITIAL_WEIGHTS_FILENAME}")
        directory = weights_path.parent
        samples = run_directory.deserialize_samples(
            (directory / run_directory.TRAIN_SAMPLES_FILENAME).read_bytes()
        )
        trainer_state = load_file(directory / run_directory.TRAINER_STATE_FILENAME)

    assert [sample.id for sample in samples] == ["0.jpg", "1.jpg", "2.jpg", "shop/000.jpg", "shop/001.jpg"]
    assert [bool(sample.teacher_features) for sample in samples] == [uses_distillation] * 5
    assert "face" in candidate.checkpoint.trained_classes  # only the teacher labelled it
    assert ("module/projection.weight" in trainer_state) == uses_distillation
