DATA ?= ../shared/data
BIN := .venv/bin
PYTHON_VERSION := $(shell cat .python-version)
# Two pytest workers, because most of the time goes to starting servers. Torch's idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test test-unit lint model

demo: .venv/.installed
	$(BIN)/egparse demo

test: .venv/.tools
	$(PYTEST)

test-unit: .venv/.tools
	$(PYTEST) tests/unit

# The second mypy run rejects standard library features that Python 3.12 lacks; see pyproject.toml.
lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --python-version 3.12 egmodel pipelines flows/cli

# Rebuilds the bundled model from the datasets in DATA; docs/training.md has the details.
model: .venv/.tools
	$(BIN)/python -m scripts.build_model $(DATA)

.venv/.installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.tools: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.installed

# .venv is rebuilt unless its pip runs on PYTHON_VERSION. That covers another Python version, an
# interrupted creation and a moved checkout.
ifeq ($(findstring (python $(PYTHON_VERSION)),$(shell $(BIN)/pip --version 2>/dev/null)),)
.PHONY: .venv/pyvenv.cfg
endif

# Prints the interpreter's path outside any virtual environment, if it has the version and can create one.
PYTHON_PROBE := import ensurepip, sys; \
	"%d.%d" % sys.version_info[:2] == "$(PYTHON_VERSION)" and print(sys._base_executable)

# Tries PYTHON, every directory on PATH, and then uv. Each candidate is executed, because a pyenv or asdf
# shim can exist and fail, and can hide a working interpreter later on PATH.
FIND_PYTHON = probe() { "$$1" -c '$(PYTHON_PROBE)' 2>/dev/null | grep . && exit; }; \
	probe '$(PYTHON)'; \
	IFS=:; \
	for name in python$(PYTHON_VERSION) python3; do \
		for directory in $$PATH; do probe "$$directory/$$name"; done; \
	done; \
	probe "$$(uv python find --system --no-project $(PYTHON_VERSION) 2>/dev/null)"

PYTHON_NOT_FOUND = egparse needs Python $(PYTHON_VERSION) with its venv module: install it \
	(for example with `uv python install $(PYTHON_VERSION)`) or set PYTHON to its path

.venv/pyvenv.cfg:
	$(eval INTERPRETER := $(or $(shell $(FIND_PYTHON)),$(error $(PYTHON_NOT_FOUND))))
	rm -rf .venv
	'$(INTERPRETER)' -m venv .venv
