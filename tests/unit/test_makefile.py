"""The Makefile's interpreter search, checked with `make --dry-run` so that nothing is installed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[2]
PYTHON_VERSION = (PROJECT_ROOT / ".python-version").read_text().strip()
CREATE_VENV_COMMAND = f"'{sys._base_executable}' -m venv .venv"
RUN_PYTHON = f'exec "{sys.executable}" "$@"'

pytestmark = pytest.mark.skipif(
    not shutil.which("make") or not sys.version.startswith(f"{PYTHON_VERSION}."),
    reason=f"needs make and Python {PYTHON_VERSION}",
)


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def run_make(tmp_path):
    """Run `make demo` in `tmp_path`, with a PATH of `shims` (a failing interpreter) and then `bin`."""
    for filename in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(PROJECT_ROOT / filename, tmp_path)
    write_script(tmp_path / f"shims/python{PYTHON_VERSION}", "echo 'command not found' >&2; exit 127")
    for program in ("cat", "grep"):
        (tmp_path / "shims" / program).symlink_to(shutil.which(program))

    def run(*variables):
        command = [shutil.which("make"), "--dry-run", "demo", *variables]
        environment = {"PATH": f"{tmp_path}/shims:{tmp_path}/bin"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("executable_name", [f"python{PYTHON_VERSION}", "python3"])
def test_make_finds_interpreter_after_failing_shim(run_make, tmp_path, executable_name):
    write_script(tmp_path / "bin" / executable_name, RUN_PYTHON)
    assert CREATE_VENV_COMMAND in run_make().stdout


def test_make_finds_interpreter_through_uv(run_make, tmp_path):
    write_script(tmp_path / "bin/uv", f'echo "{sys.executable}"')
    assert CREATE_VENV_COMMAND in run_make().stdout


def test_make_prints_one_line_error_without_interpreter(run_make):
    result = run_make()
    (error_line,) = result.stderr.splitlines()
    assert f"needs Python {PYTHON_VERSION}" in error_line
    assert result.returncode != 0
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("pip_script", "is_rebuilt"),
    [
        (f"echo 'pip 26 from .venv (python {PYTHON_VERSION})'", False),
        ("echo 'pip 26 from .venv (python 3.11)'", True),
        ("exit 1", True),
    ],
)
def test_make_rebuilds_only_unusable_venv(run_make, tmp_path, pip_script, is_rebuilt):
    write_script(tmp_path / ".venv/bin/pip", pip_script)
    (tmp_path / ".venv/pyvenv.cfg").touch()
    (tmp_path / ".venv/.installed").touch()
    commands = run_make(f"PYTHON={sys.executable}").stdout
    assert "egparse demo" in commands
    assert (CREATE_VENV_COMMAND in commands) == is_rebuilt
    assert ("pip install" in commands) == is_rebuilt
