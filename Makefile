PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest
WINDOWS := .venv-windows
ALBUMENTATIONS := albumentations==2.0.8 albucore==0.0.24
TESTS ?= tests

.PHONY: demo test test-slow test-backends test-oldest test-newest test-windows lint docs bench soak

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.dev
	@# Bytecode is kept even where the environment says otherwise, or each of hundreds of workers would compile the package.
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: .venv/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal -m slow

test-backends: .venv/.dev
	KERAS_BACKEND=jax $(BIN)/python -m pytest -n 2 --dist worksteal tests/keras_side
	KERAS_BACKEND=torch $(BIN)/python -m pytest -n 2 --dist worksteal tests/keras_side
	$(BIN)/python -m pytest tests/keras_side/in_two_processes.py tests/backends/in_a_ray_cluster.py

test-oldest: $(OLDEST)/.dev
	PYTHONDONTWRITEBYTECODE= $(OLDEST)/bin/python -m pytest -n 2 --dist worksteal $(TESTS)

test-newest:
	$(PYTHON) tests/newest.py

test-windows: $(WINDOWS)/.dev
	PYTHONDONTWRITEBYTECODE= $(PYTHON) tests/windows.py $(WINDOWS) -m pytest -n 2 --dist worksteal --timeout 600 $(TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

bench: .venv/.bench
	$(BIN)/python benchmarks/native.py
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/targets.py
	$(BIN)/python benchmarks/mfcc.py
	$(BIN)/python benchmarks/cache.py
	$(BIN)/python benchmarks/formats.py
	$(BIN)/python benchmarks/video.py
	$(BIN)/python benchmarks/py_dataset.py

soak: .venv/.dev
	$(BIN)/python tests/soak.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e ".[demo]"
	touch $@

.venv/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	@# Without its dependencies, as it would put a second build of OpenCV over ours.
	$(BIN)/python -m pip install --no-deps $(ALBUMENTATIONS)
	touch $@

$(OLDEST)/.dev: setup.cfg tests/oldest.py
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python tests/oldest.py > $(OLDEST)/requirements.txt
	$(OLDEST)/bin/python -m pip install -r $(OLDEST)/requirements.txt -e .
	$(OLDEST)/bin/python -m pip install --no-deps $(ALBUMENTATIONS)
	touch $@

$(WINDOWS)/.dev: setup.cfg tests/windows.py
	$(PYTHON) tests/windows.py $(WINDOWS)
	touch $@

.venv/.bench: .venv/.dev
	$(BIN)/python -m pip install -e ".[bench]"
	touch $@
