"""Checks the documentation against the code: runs its examples, and resolves its links and paths."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from pipelines.tables.schema import TABLE_SCHEMAS
from tests.fixtures.datasets import make_jpeg, write_images

PROJECT_ROOT = Path(__file__).parents[1]
PAGES = [
    PROJECT_ROOT / "README.md",
    PROJECT_ROOT / "CONTRIBUTING.md",
    *sorted(PROJECT_ROOT.glob("docs/*.md")),
]


def find_in_pages(pattern):
    """Return (page, match) for every match of `pattern` in `PAGES`."""
    matches = [(page, match) for page in PAGES for match in re.findall(pattern, page.read_text())]
    assert matches
    return matches


def run_python_examples(*page_names):
    """Execute the Python code blocks of the pages in one namespace, and return that namespace."""
    namespace = {}
    for page_name in page_names:
        for example in re.findall(r"```python\n(.*?)```", (PROJECT_ROOT / page_name).read_text(), re.DOTALL):
            exec(example, namespace)
    return namespace


def list_heading_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("table_name", TABLE_SCHEMAS)
def test_tables_page_matches_schema_descriptions(table_name):
    expected_rows = [
        f"| `{field.name}` | {field.metadata[b'description'].decode()} |"
        for field in TABLE_SCHEMAS[table_name]
    ]
    assert "\n".join(expected_rows) in (PROJECT_ROOT / "docs/tables.md").read_text()


def test_python_examples_return_expected_results(run_parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tmp_path / "catalog"
    write_images(source, [8], (400, 600))  # a red top and a skirt
    (source / "look-01.jpg").write_bytes(make_jpeg(0, (400, 600)))  # an orange dress
    (source / "empty.jpg").touch()
    run_parse(source, "egparse-demo/tables", model="bundled")

    variables = run_python_examples("README.md", "docs/queries.md")

    items = variables["items"]
    assert len(variables["large_dresses"]) == ((items.label == "dress") & (items.area_frac > 0.2)).sum()
    assert variables["red_tops"].image_id.tolist() == ["008.jpg"]
    assert 0.2 < variables["hems"].hem.item() < 0.5
    assert variables["by_sku"].iloc[0].tolist() == ["007", "look-01.jpg", "dress", "orange"]
    assert variables["failed"].error_kind.tolist() == ["empty"]
    expected_label_counts = items.label.value_counts().to_dict()
    assert dict(variables["in_duckdb"].values) == expected_label_counts
    assert dict(variables["in_polars"].rows()) == expected_label_counts
    assert variables["area_by_label"] == dict(variables["image_items"][["label", "area_px"]].values)


def test_relative_links_resolve():
    for page, (path, anchor) in find_in_pages(r"\]\((?!http)([^)#]*)#?([^)]*)\)"):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        if anchor:
            assert anchor in list_heading_anchors(target), f"{page.name} links to {path}#{anchor}"


def test_cited_source_paths_exist():
    for page, path in find_in_pages(r"`((?:benchmarks|egmodel|flows|pipelines|tests)/[\w/.]*)`"):
        assert (PROJECT_ROOT / path).exists(), f"{page.name} cites {path}"


def test_cited_benchmark_modules_exist():
    for page, module_name in find_in_pages(r"python -m (benchmarks(?:\.[a-z_]+)?)"):
        assert find_spec(module_name), f"{page.name} cites {module_name}"
