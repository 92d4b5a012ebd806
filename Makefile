PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint bench peers

demo: $(VENV)-demo/ready
	$(VENV)-demo/bin/python examples/code_search.py $(ARGS)

test: $(VENV)-test/ready
	$(VENV)-test/bin/python -m pytest $(ARGS)

lint: $(VENV)-test/ready
	$(VENV)-test/bin/python -m pip install --quiet --editable ".[lint]"
	$(VENV)-test/bin/ruff check .
	$(VENV)-test/bin/ruff format --check .
	$(VENV)-test/bin/mypy
	$(VENV)-test/bin/lint-imports

bench: $(VENV)-bench/ready
	$(VENV)-bench/bin/python -m benchmarks $(ARGS)

# The libraries that `make bench` compares with: several gigabytes.
peers: $(VENV)-bench/ready
	$(VENV)-bench/bin/python -m pip install --editable ".[peers]"

# Each job gets an environment with the extra of the same name.
$(VENV)-%/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)-$*
	$(VENV)-$*/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
