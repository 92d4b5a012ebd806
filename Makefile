PYTHON ?= python3

.PHONY: demo test lint bench peers

demo: .venv-demo/ready
	.venv-demo/bin/python examples/code_search.py $(ARGS)

test: .venv-test/ready
	.venv-test/bin/python -m pytest $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/python -m pip install --quiet --editable ".[lint]"
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

# The libraries that `make bench` compares with: several gigabytes.
peers: .venv-bench/ready
	.venv-bench/bin/python -m pip install --editable ".[peers]"

# Each job gets an environment with the extra of the same name.
.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
