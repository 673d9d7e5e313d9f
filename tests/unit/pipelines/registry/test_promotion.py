import torch

from egmodel.checkpoint import Checkpoint, load_checkpoint
from egmodel.data.samples import Sample
from egmodel.data.synthetic import generate_sample
from pipelines.registry.promotion import PRIMARY_VIEW, MiouPair, compare_models, get_rejection_reason


def test_compare_models_accepts_only_better_candidate(small_model):
    trained = load_checkpoint(small_model)
    model = trained.build_model()
    torch.nn.init.zeros_(model.classifier.weight)
    degraded = Checkpoint.create(model, trained.config, trained.calibration, trained.card)
    samples = [Sample.from_arrays("0", *generate_sample(0))]
    assert compare_models(trained, degraded, samples).rejection_reason is None
    assert (
        compare_models(degraded, trained, samples).rejection_reason == "it is worse on the validation images"
    )
    assert compare_models(trained, degraded, []).rejection_reason == "the dataset has no validation images"


def test_tie_on_primary_view_is_rejected():
    assert (
        get_rejection_reason({PRIMARY_VIEW: MiouPair(0.5, 0.5)}) == "it is no better on the validation images"
    )


def test_other_views_may_tie_but_not_regress():
    mious_by_view = {PRIMARY_VIEW: MiouPair(0.6, 0.5), "studio views": MiouPair(0.4, 0.4)}
    assert get_rejection_reason(mious_by_view) is None
    mious_by_view["garment-only views"] = MiouPair(0.1, 0.2)
    assert get_rejection_reason(mious_by_view) == "it is worse on the garment-only views"
