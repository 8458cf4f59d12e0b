PYTHON ?= python3
BIN := .venv/bin
LITELLM := tests/sdks/litellm

.PHONY: demo demo-web test test-long test-sdks test-streaming simulate bench lint check docs screenshot pins

demo: .venv/run
	$(BIN)/meterbook bill examples/ai-api/usage.jsonl --config examples/ai-api/billing.toml

demo-web: .venv/run
	$(BIN)/python tools/demo_web.py $(ARGS)

# One worker more than there are cores, since some tests wait. Many start Python, so compile first.
WORKERS ?= $(shell $(BIN)/python -c 'import os; print(min(os.cpu_count() + 1, 9))')

test: .venv/dev
	@$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

test-long:
	$(MAKE) test ARGS="-m long --timeout 600 $(ARGS)"

# Our SDKs and the vendors' for Node and Go, with their linters; and LiteLLM.
test-sdks: .venv/dev .venv/litellm/installed
	cd sdks/typescript && npm ci --ignore-scripts --no-audit --no-fund && npm run --silent lint
	cd sdks/typescript && npm test --silent
	cd tests/sdks/node && npm ci --ignore-scripts --no-audit --no-fund && npm run --silent lint
	cd tests/sdks/go && go vet . && test -z "$$(gofmt -l .)"
	cd sdks/go && go vet ./... && test -z "$$(gofmt -l .)" && go test -race -count=1 ./...
	cd examples/gateway/go && go vet . && test -z "$$(gofmt -l .)"
	$(BIN)/pytest -m sdks $(ARGS)

# Apache Kafka, Pulsar and Flink themselves, which Maven fetches.
test-streaming: .venv/dev
	mvn --batch-mode --quiet --file src/meterbook/integrations/flink/job compile pmd:check
	$(BIN)/pytest -m streaming --timeout 900 $(ARGS)

simulate: .venv/dev
	PYTHONPATH=tests/support $(BIN)/python tools/simulate.py $(SEED) $(ARGS)

bench: .venv/dev
	PYTHONPATH=tests/support $(BIN)/python bench/run.py $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test

# Rewrites the generated parts of the docs.
docs: .venv/dev
	$(BIN)/python tools/command_reference.py > docs/commands.md
	$(BIN)/python tools/catalog_reference.py > docs/catalog-keys.md

screenshot: .venv/dev
	PYTHONPATH=tests/support $(BIN)/python tools/screenshot.py docs/console.png

# Pins every dependency at its newest version. Needs uv.
pins:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--upgrade --no-header --no-annotate --quiet --output-file constraints.txt
	uv pip compile $(LITELLM)/requirements.in --universal --python-version 3.11 \
		--upgrade --no-header --no-annotate --quiet --output-file $(LITELLM)/requirements.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Meterbook needs Python 3.11 or later; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/run: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	@touch $@ .venv/run

.venv/litellm/installed: $(LITELLM)/requirements.txt | $(BIN)/python
	$(BIN)/python -m venv .venv/litellm
	.venv/litellm/bin/pip install --quiet --requirement $<
	.venv/litellm/bin/pip install --quiet --no-deps --editable .
	@touch $@
