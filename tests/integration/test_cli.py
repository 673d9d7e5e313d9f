import os

import pytest

from flows.cli import main
from tests.fixtures.processes import run_command
from tests.fixtures.tables import read_table


def test_demo_parses_catalog_and_writes_report(tmp_path):
    result = run_command("egparse", "demo", cwd=tmp_path)
    assert result.stderr == ""
    assert read_table(tmp_path / "egparse-demo/tables", "images").status.tolist() == ["ok"] * 24
    assert "look-01.jpg" in result.stdout
    page = (tmp_path / "egparse-demo/report.html").read_text()
    assert page.count("<figure>") == 24
    assert page.count('class="total flagged"') == 4


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("s3://no-such-bucket/x", "bucket of s3://no-such-bucket/x does not exist"),
        ("s3://denied/x", "Check your credentials"),
    ],
)
def test_parse_exits_with_one_line_error_on_s3_failure(monkeypatch, tmp_path, s3, source, expected_message):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    s3.request_hook = lambda method, path: (403, "SignatureDoesNotMatch") if "denied" in path else None
    with pytest.raises(SystemExit) as exit_info:
        main(["parse", source, str(tmp_path / "out")])
    assert expected_message in exit_info.value.code
    assert "\n" not in exit_info.value.code
    assert not (tmp_path / "out").exists()


def test_parse_without_credentials_sends_no_metadata_request(s3, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {
        "HOME": str(tmp_path),
        "AWS_ENDPOINT_URL": s3.url,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": s3.url,
    }
    s3.requests.clear()
    result = run_command("egparse", "parse", "s3://bucket/images", tmp_path, env=environment, check=False)
    assert result.stderr.startswith("Error: No credentials for s3://bucket/images")
    assert s3.requests == []
