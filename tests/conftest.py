"""Fixtures and environment settings shared by all tests."""

import os
import socket
from functools import cache

import pytest
from hypothesis import settings

from egmodel.parser import Parser
from pipelines.parsing import pipeline
from tests.fixtures.crashes import frequent_commits, write_hook  # noqa: F401
from tests.fixtures.in_process import InProcessParseRunner
from tests.fixtures.models import write_small_model
from tests.fixtures.s3_server import S3Server, set_s3_environment

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_OFFLINE"] = "1"
for variable_name in list(os.environ):
    if variable_name.startswith(("PREFECT_API", "AWS_PROFILE", "RAY_ADDRESS")):
        del os.environ[variable_name]


@pytest.fixture(scope="session", autouse=True)
def s3_socket():
    """Reserve a loopback port as the S3 endpoint, so that no test can reach a real endpoint.

    The port refuses connections until a test requests `s3_server`.
    """
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        set_s3_environment(bound_socket.getsockname()[1])
        yield bound_socket


@pytest.fixture(scope="session")
def s3_server(s3_socket):
    return S3Server(s3_socket)


@pytest.fixture
def s3(s3_server):
    """The S3 server, with its fault injection reset after the test."""
    yield s3_server
    s3_server.reset_faults()


@pytest.fixture(params=["disk", "s3"])
def storage_root(request, tmp_path, s3):
    """The URL of an empty directory. The test runs once on the local disk and once on S3."""
    return str(tmp_path) if request.param == "disk" else s3.create_bucket()


@pytest.fixture(scope="session")
def parser():
    """A parser with the bundled model."""
    return Parser.load()


@pytest.fixture(scope="session")
def small_models(tmp_path_factory):
    """The paths of two fast checkpoints with different model ids."""
    return [write_small_model(tmp_path_factory.mktemp("model"), long_side) for long_side in (240, 224)]


@pytest.fixture(scope="session")
def small_model(small_models):
    return small_models[0]


@pytest.fixture
def run_parse(monkeypatch, small_model):
    """A callable `(source, output, **options)` that runs the parse pipeline without Ray."""
    runner = InProcessParseRunner(default_model=small_model)
    load_model = pipeline.load_model
    load_cached_model = cache(load_model)

    def load_model_with_cache(model):
        is_immutable = "small-" in model  # other paths can be overwritten during a test
        return load_cached_model(model) if is_immutable else load_model(model)

    monkeypatch.setattr(pipeline, "load_model", load_model_with_cache)
    monkeypatch.setattr(pipeline, "submit_job", runner.submit_job)
    monkeypatch.setattr(pipeline, "POLL_INTERVAL_SECONDS", 0)
    return runner
