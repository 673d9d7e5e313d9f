import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from egmodel import Parser
from flows.cli import main
from tests.fixtures.datasets import make_jpeg
from tests.fixtures.models import write_small_model


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "look.jpg").write_bytes(make_jpeg(1, (200, 300)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_small_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def expected(model):
    return Parser.load(model).parse(make_jpeg(1, (200, 300)))[0]


def test_json_equals_parser_result(model, expected, capsys):
    main(["predict", "look.jpg", "--json", "--model", model])
    row = json.loads(capsys.readouterr().out)
    assert expected.items
    assert row["items"] == [vars(item) for item in expected.items]
    assert row.items() >= (vars(expected.checks) | {"image": "look.jpg", "width": 200, "height": 300}).items()


def test_text_lists_items_by_descending_area(model, expected, capsys):
    main(["predict", "look.jpg", "--model", model])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith(f"look.jpg: 200x300, {expected.checks.shot_type}")
    items = sorted(expected.items, key=lambda item: -item.area_px)
    assert [line.split()[0] for line in lines[3:]] == [item.label for item in items]


def test_overlays_of_images_with_equal_names_are_distinct_files(model, expected, tmp_path):
    Image.new("RGB", (50, 40), "white").save("look.png")
    main(["predict", "look.jpg", "look.png", "--overlay", "out", "--model", model])
    assert Image.open(tmp_path / "out/look-2.overlay.png").size == (50, 40)
    overlay = np.asarray(Image.open(tmp_path / "out/look.overlay.png"))
    is_changed = (overlay != np.asarray(Image.open("look.jpg"))).any(axis=2)
    assert np.array_equal(is_changed, expected.label_map > 0)


def test_invalid_images_are_reported_and_do_not_stop_the_others(model, tmp_path, capsys):
    (tmp_path / "page.jpg").write_text("<html>")
    with pytest.raises(SystemExit, match="3 of 4 images could not be parsed"):
        main(["predict", "missing.jpg", "page.jpg", ".", "look.jpg", "--json", "--model", model])
    output = capsys.readouterr()
    assert json.loads(output.out)["image"] == "look.jpg"
    assert [line.partition(":")[0] for line in output.err.splitlines()] == ["missing.jpg", "page.jpg", "."]


def test_predict_imports_neither_ray_nor_prefect_nor_table_libraries(model):
    script = "import sys; from flows.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "predict", "look.jpg", "--model", model]
    modules = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "egmodel.parser" in modules
    assert not modules & {"ray", "prefect", "pandas", "pyarrow"}
