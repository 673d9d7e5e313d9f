import json
from dataclasses import replace

import pytest

from egmodel.checkpoint import Checkpoint, load_checkpoint
from egmodel.classes import CFPD_CLASSES
from flows.cli.train import run_evaluate
from pipelines.class_names import align_class_names, find_class_index
from pipelines.training.config import TrainConfig
from pipelines.training.initial_weights import load_initial_weights
from tests.fixtures.datasets import write_dataset

TITLE_CASE_CLASSES = tuple(name.title() for name in CFPD_CLASSES)


@pytest.fixture(scope="module")
def title_case_model(small_model, tmp_path_factory):
    checkpoint = load_checkpoint(small_model)
    config = replace(checkpoint.config, classes=("background", *TITLE_CASE_CLASSES[1:]))
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    path.write_bytes(Checkpoint.create(checkpoint.build_model(), config, checkpoint.calibration).data)
    return str(path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[("DRESSES", "dress"), (" T Shirts ", "t-shirt"), ("tshirt", "t-shirt"), ("Scarves", "scarf")],
        *[("sunglasses", "sunglass"), ("sock", "socks"), ("shirt", None), ("", None)],
    ],
)
def test_find_class_index_ignores_case_separators_and_plurals(name, expected):
    assert find_class_index(name, CFPD_CLASSES) == (expected and CFPD_CLASSES.index(expected))


def test_align_class_names_keeps_custom_names_and_never_merges_classes():
    assert align_class_names(("Hats", "shoes", "shoe", "Kimono"), CFPD_CLASSES) == (
        ("hat", "shoes", "shoe", "Kimono")
    )


def test_evaluate_metrics_do_not_depend_on_letter_case(tmp_path, small_model, title_case_model, capsys):
    def evaluate(name, classes, model):
        run_evaluate(write_dataset(tmp_path / name, 3, classes), model=model, as_json=True)
        return json.loads(capsys.readouterr().out)

    expected = evaluate("lower", CFPD_CLASSES, small_model)
    assert evaluate("title", TITLE_CASE_CLASSES, small_model) == expected
    class_ious = evaluate("title-model", CFPD_CLASSES, title_case_model)["per_class_iou"]
    assert {name.lower(): iou for name, iou in class_ious.items()} == expected["per_class_iou"]
    assert sum(iou > 0 for iou in class_ious.values()) > 1


def test_fine_tuned_model_keeps_the_spelling_of_its_initial_checkpoint(title_case_model):
    config = TrainConfig("dataset", "registry", init=title_case_model)
    weights = load_initial_weights(config, ("background", "dress", "kimono"))
    assert weights.model_config.classes == ("background", "Dress", "kimono")
