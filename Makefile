SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
PYTHON ?= $(or $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done), \
	$(error Found no Python from 3.11 to 3.13. Name one: make PYTHON=/path/to/python))
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile

.PHONY: install demo test test-slow lint bench lock image

install: $(INSTALLED)

# Without compiled bytecode, importing TensorFlow takes twice as long. Much of what is installed is
# never imported, and a file that is meant for another Python does not compile.
NEVER_IMPORTED := /(tests|aiplatform\w*|vertexai|agentplatform|pip|mypy)/|_test\.py
$(INSTALLED): pyproject.toml requirements.lock
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet --constraint requirements.lock uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --requirement requirements.lock --editable .
	$(BIN)/python -m compileall -qq -j0 -x '$(NEVER_IMPORTED)' .venv/lib || true
	touch $@

demo: install
	$(BIN)/export-pipeline run configs/demo.yaml

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint requirements.lock --group bench
	$(BIN)/python -m benchmarks $(ARGS)

lock: install
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --no-header --no-annotate \
		--universal --python-version 3.11 --output-file requirements.lock

# A worker fails unless it has the launcher's Python and Beam. The others decide what it exports.
LAUNCHER ?= $(BIN)/python
IMAGE ?= export-pipeline
MATCHED := keras|ml-dtypes|numpy|pydantic|tensorflow(-text|-transform)?|tf-keras
FROZEN = $(BIN)/uv pip freeze --python $(LAUNCHER) 2>/dev/null

image: install
	docker build --tag $(IMAGE) \
		--build-arg PYTHON=$$($(LAUNCHER) -c 'import sys; print(*sys.version_info[:2], sep=".")') \
		--build-arg BEAM=$$($(FROZEN) | sed -n 's/^apache-beam==//p') \
		--build-arg VERSIONS="$$($(FROZEN) | grep -E '^($(MATCHED))==' | xargs)" .
