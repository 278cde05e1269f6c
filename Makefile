PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# xds-protos overwrites this package's files. It is installed again, to test spans in protobuf too.
OTEL_PROTO := grep '^opentelemetry-proto=='

.PHONY: test test-lowest lint

test: $(VENV)/.dev
	$(BIN)/pytest -q

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --force-reinstall --no-deps $$($(BIN)/pip freeze | $(OTEL_PROTO))
	touch $@

# The same tests, on the oldest libraries that pyproject.toml allows.
LOWEST := .venv-lowest
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(LOWEST)

test-lowest: $(LOWEST)/.dev
	$(LOWEST)/bin/pytest -q -p no:cacheprovider

$(LOWEST)/.dev: $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(UV_INSTALL) --resolution lowest-direct --requirement pyproject.toml --extra otel --extra picker
	$(BIN)/uv pip freeze --quiet --python $(LOWEST) > $(LOWEST)/oldest.txt
	$(UV_INSTALL) --constraint $(LOWEST)/oldest.txt --editable '.[dev]'
	$(UV_INSTALL) --reinstall --no-deps $$($(BIN)/uv pip freeze --quiet --python $(LOWEST) | $(OTEL_PROTO))
	touch $@

# The local engine's real model needs torch, so it gets an environment of its own.
LOCAL := .venv-local

.PHONY: demo test-local

# For example: make demo ARGS=--keep-running
demo: $(LOCAL)/.local
	$(LOCAL)/bin/warmroute demo $(ARGS)

test-local: $(LOCAL)/.tests
	OMP_WAIT_POLICY=PASSIVE $(LOCAL)/bin/pytest -q tests/local

$(LOCAL)/bin/python:
	$(PYTHON) -m venv $(LOCAL)

$(LOCAL)/.local: pyproject.toml | $(LOCAL)/bin/python
	$(LOCAL)/bin/pip install --editable '.[local]' torch==2.13.0
	touch $@

$(LOCAL)/.tests: $(LOCAL)/.local
	$(LOCAL)/bin/pip install --quiet msgpack pytest pytest-asyncio pytest-timeout
	touch $@

# These install vLLM under ~/.cache/warmroute on first use, and run it on the CPU.
.PHONY: test-vllm test-vllm-full

test-vllm: $(VENV)/.dev
	$(BIN)/pytest -q tests/vllm/quick

test-vllm-full: test-vllm
	$(BIN)/pytest -q tests/vllm/full

# The same for SGLang.
.PHONY: test-sglang

test-sglang: $(VENV)/.dev
	$(BIN)/pytest -q tests/sglang

# Installs helm, an API server and Prometheus with micromamba, and Chromium with apt, unless they
# are on PATH.
.PHONY: test-deploy

test-deploy: $(VENV)/.dev
	$(BIN)/python -m tests.deploy.tools
	$(BIN)/pytest -q tests/deploy

# atheris gets an environment of its own. For example: make fuzz FUZZ=frames FUZZ_S=600
FUZZ ?= frames layouts usage status requests
FUZZ_S ?= 60

.PHONY: fuzz

fuzz: .venv-fuzz/.atheris
	set -e; for target in $(FUZZ); do \
		nice .venv-fuzz/bin/python -m fuzz $$target -max_total_time=$(FUZZ_S); done

.venv-fuzz/.atheris: pyproject.toml
	$(PYTHON) -m venv .venv-fuzz
	.venv-fuzz/bin/pip install --quiet --editable . atheris msgpack
	touch $@
