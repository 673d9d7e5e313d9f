"""Dependency direction between packages, and the cost of importing them."""

import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[1]
PACKAGES = ("egmodel", "pipelines", "flows")
FORBIDDEN_IMPORTS = {
    "egmodel": {"pipelines", "flows", "ray", "prefect", "pydantic", "pycocotools"},
    "pipelines": {"flows", "prefect"},
}


def list_imports(file, root):
    """Return the dotted names that `file` imports, including in functions and under TYPE_CHECKING."""
    package_parts = file.relative_to(root).parts[:-1]
    names = []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base_parts = package_parts[: len(package_parts) - node.level + 1] if node.level else ()
            names += [".".join(filter(None, [*base_parts, node.module, alias.name])) for alias in node.names]
    return names


def build_dependency_graph(root, packages):
    """Map each subpackage and top-level module, such as "pipelines.tables", to those that it imports."""
    graph = defaultdict(set)
    for package in packages:
        for file in (root / package).rglob("*.py"):
            importer = ".".join(file.relative_to(root).with_suffix("").parts[:2])
            for name in list_imports(file, root):
                parts = name.split(".")[:2]
                if parts[0] not in packages:
                    continue
                path = root.joinpath(*parts)
                is_module = len(parts) == 2 and (path.is_dir() or path.with_suffix(".py").exists())
                imported = ".".join(parts) if is_module else f"{parts[0]}.__init__"
                if imported != importer:
                    graph[importer].add(imported)
    return graph


def find_cycle(graph):
    """Return the nodes of one cycle, or an empty list."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_package_has_no_forbidden_import(package):
    imported_packages = {
        name.partition(".")[0]
        for file in (PROJECT_ROOT / package).rglob("*.py")
        for name in list_imports(file, PROJECT_ROOT)
    }
    assert package in imported_packages
    assert not imported_packages & FORBIDDEN_IMPORTS[package]


def test_subpackages_have_no_import_cycle():
    graph = build_dependency_graph(PROJECT_ROOT, PACKAGES)
    assert "pipelines.storage" in graph["pipelines.tables"]
    assert find_cycle(graph) == []


@pytest.mark.parametrize(
    "statement", ["import app.first.a", "from app import first", "from ..first.a import function"]
)
def test_cycle_check_detects_deferred_import_between_different_modules(tmp_path, statement):
    sources = {
        "first/a.py": "",
        "first/b.py": "from app.second import c",
        "second/c.py": "",
        "second/d.py": f"def load():\n    {statement}",
    }
    for name, source in sources.items():
        file = tmp_path / "app" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    graph = build_dependency_graph(tmp_path, ["app"])
    assert set(find_cycle(graph)) == {"app.first", "app.second"}


def test_cli_planning_and_exports_do_not_import_torch_ray_or_prefect():
    script = (
        "import sys\n"
        "from pipelines import decode_mask\n"
        "import flows.cli, pipelines.parsing.pipeline, pipelines.exports.report, pipelines.exports.export\n"
        "print(*sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    imported_modules = set(result.stdout.split())
    assert not imported_modules & {"torch", "ray", "prefect"}
