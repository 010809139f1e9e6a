# Needs Python 3.11 or later. Uses uv if it is installed, and otherwise fetches it into .tools.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.tools/bin/uv)

.PHONY: demo test lint check schema

demo: $(UV)
	@$(UV) run --quiet --no-dev straywatch demo

test: $(UV)
	$(UV) run pytest -n 2 --dist loadfile

lint: $(UV)
	$(UV) run ruff check .
	$(UV) run ruff format --check .
	$(UV) run mypy

check: lint test

schema: $(UV)
	$(UV) run straywatch schema > docs/records.schema.json

.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet --disable-pip-version-check uv
