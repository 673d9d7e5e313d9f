import html
import json

import pandas as pd
import pytest
from PIL import Image

from egmodel.errors import EgparseError
from flows.cli import main
from pipelines.exports.export import export_tables
from pipelines.exports.report import write_report
from pipelines.exports.selection import RowSelection
from pipelines.progress import NullProgressReporter
from tests.fixtures.datasets import write_images
from tests.fixtures.parsed_catalog import HTML_INJECTION
from tests.fixtures.tables import read_table


@pytest.fixture
def feed_output(run_parse, tmp_path):
    write_images(tmp_path / "in", [0, 8], (400, 600))  # an orange dress; a red top and a skirt
    (tmp_path / "feed.csv").write_text(
        "id,image,title,category,color\n"
        f"007,in/000.jpg,{HTML_INJECTION},Dresses,Green\n"
        "../skirt,in/008.jpg,Skirt,Skirts,\n"
    )
    return run_parse(tmp_path / "feed.csv", tmp_path / "out", model="bundled").output


def test_exports_and_report_select_rows(feed_output, tmp_path):
    def export_annotations(selection):
        export_tables(feed_output, str(tmp_path / "coco.json"), "coco", selection, NullProgressReporter())
        coco = json.loads((tmp_path / "coco.json").read_text())
        return len(coco["images"]), len(coco["annotations"])

    def render_report(selection):
        write_report(feed_output, str(tmp_path / "report.html"), selection)
        return (tmp_path / "report.html").read_text()

    items = read_table(feed_output, "items")
    image_id = pd.read_parquet(f"{feed_output}/products").set_index("product_id").image_id["007"]
    assert export_annotations(RowSelection(product_ids=("007",))) == (1, (items.image_id == image_id).sum())
    expected_count = ((items.label == "dress") | (items.label_group == "body")).sum()
    assert export_annotations(RowSelection(labels=("dress",), groups=("body",))) == (2, expected_count)

    page = render_report(RowSelection(product_ids=("007",)))
    assert page.count("<figure>") == 1
    assert "Feed: Green" in page
    assert HTML_INJECTION not in page
    assert HTML_INJECTION in html.unescape(page)
    page = render_report(RowSelection(groups=("bottom",)))
    assert page.count("<figure>") == 1
    assert "Feed: Green" not in page
    assert "<b>0</b>images" in render_report(RowSelection(product_ids=("007",), groups=("bottom",)))
    with pytest.raises(EgparseError, match="no product '7'"):
        render_report(RowSelection(product_ids=("7",)))


def test_cutout_subjects_and_canvas_options(feed_output, tmp_path):
    command = ["export", feed_output, str(tmp_path / "cutouts"), "--format", "cutouts", "--square"]
    main([*command, "--subject", "product", "--background", "white"])
    main([*command, "--subject", "figure", "--product", "007"])
    images = {
        file.relative_to(tmp_path / "cutouts").parts[0]: Image.open(file).copy()
        for file in tmp_path.rglob("*.png")
    }
    assert {name: image.mode for name, image in images.items()} == {
        "007": "RGB",
        "_._skirt": "RGB",
        "figure": "RGBA",
    }
    assert images["007"].width == images["007"].height < 0.7 * images["figure"].height


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "cutouts", "--subject", "product"], "has no products"),
        (["--format", "coco", "--product", "007"], "has no products"),
        (["--format", "coco", "--group", "tops"], "no group 'tops'. Choose from: top, "),
        (["--format", "coco", "--square"], "only to the format cutouts"),
    ],
)
def test_export_rejects_options_that_do_not_apply(empty_output, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        main(["export", empty_output, str(tmp_path / "export"), *options])
