import pytest

from egmodel.data.samples import Sample
from egmodel.data.synthetic import generate_sample


@pytest.fixture(scope="session")
def samples():
    return [Sample.from_arrays(str(seed), *generate_sample(seed, (100, 150))) for seed in range(3)]
