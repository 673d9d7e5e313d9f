"""Exports to disk and S3, and the report in a browser."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from egmodel.errors import EgparseError
from pipelines import label_map
from pipelines.datasets.factory import open_dataset
from pipelines.exports.export import export_tables
from pipelines.exports.report import write_report
from pipelines.exports.selection import RowSelection
from pipelines.progress import NullProgressReporter
from tests.fixtures.parsed_catalog import write_parsed_catalog
from tests.fixtures.tables import read_table

OFFLINE_CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
def output(run_parse, tmp_path):
    return write_parsed_catalog(run_parse, tmp_path)


def render_body_text(page_file, profile_directory):
    """Load a page in Chromium, and return the content of its body after its scripts have run."""
    flags = [*OFFLINE_CHROMIUM_FLAGS, f"--user-data-dir={profile_directory}", "--dump-dom"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    browser = subprocess.run(
        ["chromium", *flags, page_file.as_uri()], capture_output=True, text=True, timeout=120, check=True
    )
    return html.unescape(re.search(r"<body>(.*)</body>", browser.stdout, re.DOTALL)[1])


def test_label_map_export_opens_as_a_dataset_and_is_never_overwritten(output, storage_root):
    destination = f"{storage_root}/parent/png"
    assert export_tables(output, destination, "png", RowSelection(), NullProgressReporter()).image_count == 5
    with open_dataset(destination) as dataset:
        samples = dataset.iter_samples(dataset.records)
        masks = {sample.id: np.asarray(sample.open_mask()) for sample in samples}
    items = read_table(output, "items")
    assert len(masks) == 5
    for image_id in ("a.jpg", "a.png"):
        assert (masks[image_id] == label_map(items[items.image_id == image_id])).all()
    with pytest.raises(EgparseError, match="already contains"):
        export_tables(output, destination, "png", RowSelection(), NullProgressReporter())


@pytest.mark.skipif(not shutil.which("chromium"), reason="requires Chromium")
def test_report_gallery_filters_by_class_and_sorts_by_confidence(output, tmp_path):
    items = read_table(output, "items")
    label_counts = items.label.value_counts()
    label = label_counts[label_counts.between(2, 4)].index[0]
    page_file = tmp_path / "report.html"
    write_report(output, str(page_file))
    test_script = f"""<script>
        label.value = "{label}";
        order.value = "1";
        order.dispatchEvent(new Event("change"));
        const visible = [...gallery.children].filter(card => card.offsetWidth && card.querySelector("img"));
        const imageIds = visible.map(card => card.querySelector("b").textContent);
        document.body.textContent = JSON.stringify([document.title, ...imageIds]);
    </script>"""
    page_file.write_text(page_file.read_text() + test_script)

    title, *visible_ids = json.loads(render_body_text(page_file, tmp_path / "profile"))

    assert title == "Catalog report"
    assert visible_ids == items[items.label == label].sort_values("confidence").image_id.tolist()
