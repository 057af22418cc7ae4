PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-desktop test-engines lint calibrate bench

.venv/.product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.product
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The peers pin their own versions, so they get their own environment.
.venv-bench/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable ".[bench]"
	touch $@

demo: .venv/.product
	$(BIN)/partialpool fit examples/rat_tumours.csv "tumours | trials(rats) ~ (1 | experiment)" \
		--family beta-binomial --prior "Intercept=logistic(0, 1)" --prior "dispersion=flat"

test: .venv/.dev
	$(BIN)/pytest -q -n auto

# With CI set, no test skips for want of Chromium or a font.
test-desktop: .venv/.dev
	CI=1 $(BIN)/pytest -q -n auto -m desktop

.venv/.engines: .venv/.dev
	$(BIN)/pip install --quiet --editable ".[engines]"
	touch $@

# Spark needs Java 17 or later.
test-engines: .venv/.engines
	$(BIN)/pytest -q -m cluster -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

calibrate: .venv/.dev
	$(BIN)/python tests/calibration.py

bench: .venv-bench/.ready
	.venv-bench/bin/python bench/run.py $(ROWS)
