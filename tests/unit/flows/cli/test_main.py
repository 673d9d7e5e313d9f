import json
import os
import socket

import pytest
import torch

from flows.cli import main
from tests.fixtures.datasets import write_dataset, write_images

requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is available")


@pytest.fixture(autouse=True)
def isolate_process_state(monkeypatch, tmp_path):
    """Run in `tmp_path`, and keep the commands from changing signal handlers or the environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("os.environ", dict(os.environ))


@pytest.mark.filterwarnings("error:Cyclopts")
def test_main_reads_sys_argv_without_warning(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["egparse", "--help"])
    main()
    help_words = capsys.readouterr().out.split()
    for command in ("demo", "parse", "report", "export", "serve", "train", "label", "evaluate", "models"):
        assert command in help_words


def test_evaluate_prints_documented_json_keys(tmp_path, small_model, capsys):
    main(["evaluate", write_dataset(tmp_path, 3), "--model", str(small_model), "--split", "all", "--json"])
    metrics = json.loads(capsys.readouterr().out)
    assert list(metrics) == ["miou", "pixel_accuracy", "item_f1", "per_class_iou", "images"]
    assert metrics["images"] == 3


def test_parse_dry_run_prints_plan_and_writes_nothing(tmp_path, capsys):
    write_images(tmp_path / "in", [0, 1])
    main(["parse", "in", "out", "--dry-run"])
    assert capsys.readouterr().out.startswith("Plan: 2 new")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("parse typo out", "typo does not exist"),
        ("parse in /proc/out", "Cannot write /proc/out"),
        ("parse in in", "both source and output"),
        ("parse in out --model in/000.jpg", "000.jpg is not an egparse checkpoint"),
        ("parse in out --model typo", "No model at"),
        ("parse in out --ray-address ray://127.0.0.1:1", "not the address of Ray's Jobs API"),
        ("parse nothing://x out", "Cannot open nothing://x"),
        ("report in r.html", "no egparse tables in"),
        ("evaluate in", "does not contain exactly one dataset"),
        ("train in registry --max-steps 0", "max_steps is 0, but must be at least 1"),
        ("models list typo", "no registry at"),
        ("serve --cron *", "needs all of"),
        ("serve --port {used_port}", "is in use"),
        pytest.param("evaluate data --device cuda", "sees no GPU", marks=requires_no_gpu),
    ],
)
def test_invalid_input_exits_with_one_line_error(tmp_path, command_line, expected_message):
    write_images(tmp_path / "in", [0])
    write_dataset(tmp_path / "data", 3)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(SystemExit) as exit_info:
        main(command_line.format(used_port=listener.getsockname()[1]).split())
    assert expected_message in exit_info.value.code
    assert "\n" not in exit_info.value.code
    assert not (tmp_path / "out").exists()


def test_demo_rejects_directory_with_other_files(tmp_path):
    write_images(tmp_path / "catalog/photos", [0])
    with pytest.raises(SystemExit, match="contains files that the demo did not write"):
        main(["demo", "catalog"])
    assert os.listdir(tmp_path / "catalog/photos") == ["000.jpg"]
