PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
SIDE_BY_SIDE := --numprocesses 2 --dist loadfile
ORDER = $(if $(SHUFFLE),--random-order-seed $(SHUFFLE) --no-loadscope-reorder)
TWO_CLIENTS := client/shardkv client/shardkv/administration
MACHINE := $(subst arm64,aarch64,$(shell uname -m))

# Generates the code of the .proto files under the directory $(1).
protoc = PATH="$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --mypy_out=quiet:$(1) --grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1) \
	proto/shardkv_proto/v1/*.proto

.PHONY: help demo test lint proto blocking soak bench bench-growth bench-dynamodb bench-transactions wheels test-compose zookeeper browser swift

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-18s %s\n", $$1, $$2 }' Makefile

demo: .venv/has-runtime ## Start a cluster on this machine, load real data and take a tour
	@$(BIN)/shardkv demo $(ARGS)

test: zookeeper browser swift ## Run the tests; ARGS go to pytest, and SHUFFLE=N mixes their order
	$(PYTEST) $(SIDE_BY_SIDE) $(ORDER) $(ARGS)

lint: .venv/has-dev ## Check style, types, layers and generated code
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy deploy/healthcheck.py
	$(BIN)/lint-imports --no-logo
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call protoc,"$$fresh") && \
	diff -rq -x '*.proto' -x '__*' "$$fresh/shardkv_proto/v1" proto/shardkv_proto/v1 || \
	{ echo "Generated code is out of date: run 'make proto'." >&2; exit 1; }
	@for folder in $(TWO_CLIENTS); do \
	$(BIN)/python client/generate_blocking.py $$folder/aio.py | cmp -s - $$folder/blocking.py || \
	{ echo "The blocking client is out of date: run 'make blocking'." >&2; exit 1; }; done

blocking: .venv/has-dev ## Regenerate the blocking client from the asyncio one
	for folder in $(TWO_CLIENTS); do \
	fresh=$$($(BIN)/python client/generate_blocking.py $$folder/aio.py) && \
	printf '%s\n' "$$fresh" > $$folder/blocking.py || exit 1; done

proto: .venv/has-dev ## Regenerate code from the .proto files
	$(call protoc,proto)

soak: zookeeper ## Run the long tests that `make test` leaves out
	$(PYTEST) $(SIDE_BY_SIDE) $(ORDER) -m soak --timeout 7200 $(ARGS)

bench: .venv/has-bench ## Compare with etcd and Valkey; see ARGS=--help
	@$(BIN)/python -m benchmarks.compare $(ARGS)

bench-growth: .venv/has-bench ## Measure what growth costs; see ARGS=--help
	@$(BIN)/python -m benchmarks.growth $(ARGS)

bench-dynamodb: .venv/has-bench ## Compare the DynamoDB API with etcd and moto; see ARGS=--help
	@$(BIN)/python -m benchmarks.dynamodb $(ARGS)

bench-transactions: .venv/has-bench ## Compare transactions with etcd and PostgreSQL; see ARGS=--help
	@$(BIN)/python -m benchmarks.transactions $(ARGS)

# For the image's Python and C library (Debian 12), whatever this machine's are.
wheels: | $(BIN)/pip ## Fetch what an offline build of the image needs
	rm -rf deploy/wheels
	$(BIN)/pip download --quiet --dest deploy/wheels --only-binary :all: --python-version 3.11 \
		$(foreach libc,2014 _2_24 _2_26 _2_27 _2_28 _2_34,--platform manylinux$(libc)_$(MACHINE)) \
		'.[s3]' hatchling

test-compose: .venv/has-dev ## Test the Compose cluster, on whichever Docker engine is running
	$(PYTEST) -m compose --timeout 900 tests/compose $(ARGS)

zookeeper: .venv/has-dev
	$(BIN)/python -m tests.zookeeper

swift: .venv/has-dev
	$(BIN)/python -m tests.swift

browser: .venv/has-dev
	$(BIN)/python -m tests.dashboard.browser

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "shardkv needs Python 3.11 or later, but $(PYTHON) is" \
			"$$($(PYTHON) -V 2>/dev/null || echo "missing or too old")." \
			"Name another: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/has-runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/has-bench: pyproject.toml benchmarks/requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --editable . --requirement benchmarks/requirements.txt
	@touch $@ .venv/has-runtime

.venv/has-dev: pyproject.toml benchmarks/requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]' --requirement benchmarks/requirements.txt
	@touch $@ .venv/has-bench .venv/has-runtime
