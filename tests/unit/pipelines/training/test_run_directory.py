from dataclasses import replace

from egmodel.data.samples import Sample
from egmodel.data.synthetic import generate_sample
from pipelines.training.run_directory import deserialize_samples, serialize_samples


def test_samples_round_trip():
    samples = [Sample.from_arrays(str(seed), *generate_sample(seed, (100, 150))) for seed in range(2)]
    samples[1] = replace(samples[1], teacher_features=b"features")
    assert deserialize_samples(serialize_samples(samples)) == samples
