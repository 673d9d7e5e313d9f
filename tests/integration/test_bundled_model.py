import pytest

from egmodel.checkpoint import load_checkpoint
from egmodel.classes import CFPD_CLASSES
from egmodel.data.samples import Sample
from egmodel.data.synthetic import generate_sample
from egmodel.metrics import evaluate_model
from pipelines.datasets.factory import open_dataset
from tests.fixtures.datasets import CCP_DIRECTORY, requires_ccp


@requires_ccp
def test_bundled_model_reproduces_validation_miou_of_its_card(parser):
    with open_dataset(str(CCP_DIRECTORY)) as dataset:
        samples = dataset.iter_samples(dataset.get_records("val"))
        metrics = evaluate_model(parser, samples, dataset.classes).compute()
    assert metrics["miou"] == pytest.approx(load_checkpoint().card["scores"]["val"]["miou"], abs=0.015)
    assert metrics["pixel_accuracy"] > 0.88


def test_bundled_model_is_accurate_on_synthetic_images(parser):
    samples = [Sample.from_arrays(str(seed), *generate_sample(seed)) for seed in range(12)]
    metrics = evaluate_model(parser, samples, CFPD_CLASSES).compute()
    assert metrics["pixel_accuracy"] > 0.97
    assert metrics["item_f1"] > 0.9
