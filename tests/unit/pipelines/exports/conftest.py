import pytest

from tests.fixtures.parsed_catalog import write_parsed_catalog


@pytest.fixture
def output(run_parse, tmp_path):
    return write_parsed_catalog(run_parse, tmp_path)


@pytest.fixture
def empty_output(run_parse, tmp_path):
    (tmp_path / "in").mkdir()
    return run_parse(tmp_path / "in", tmp_path / "out").output
