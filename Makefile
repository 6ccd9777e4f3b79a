# Each target installs what it needs into .venv. Everything uses Cargo's release profile, so that
# crates compile once.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := .venv/bin
export PYO3_PYTHON := $(VENV)/bin/python

SOURCES := Cargo.toml Cargo.lock pyproject.toml $(shell find rust)

# The Python tests run in four parts, two at a time. The last part is whatever the others leave.
TESTS_data := tests/storage tests/transforms tests/metrics tests/data tests/trainer
TESTS_files := tests/checkpoints tests/cuda tests/remote
TESTS_jobs := tests/distributed
TESTS_rest := $(addprefix --ignore=,$(TESTS_data) $(TESTS_files) $(TESTS_jobs))
PYTEST_PARTS := pytest-data pytest-files pytest-jobs pytest-rest

# Test modules from most areas that start few processes and no server.
QUICK := archives convert_edits diff dtype folders gguf kinds lazy_edits load_into numpy_files save \
	trust values zero torch_parity views loader_retry loader_set_up restore fallback overlap \
	floatpack damaged_streams golden golden_deltas metrics_api cuda_storage

.PHONY: $(PYTEST_PARTS)
.PHONY: build demo test test-quick test-wheel test-versions test-oldest test-newest
.PHONY: lint format docs bench wheel clean

# The package, editable, with its extension module.
build: .venv/.extension

# Converts a generated model, or your own: make demo CHECKPOINT=path
demo: build
	$(BIN)/python examples/demo/demo.py $(if $(CHECKPOINT),"$(CHECKPOINT)")

test: build .venv/.group-test
	cargo test --release --workspace
	$(MAKE) --no-print-directory --keep-going --jobs=2 $(PYTEST_PARTS)

$(PYTEST_PARTS): pytest-%:
	$(BIN)/pytest $(TESTS_$*)

test-quick: build .venv/.group-test
	$(BIN)/pytest --quiet $(foreach name,$(QUICK),tests/*/test_$(name).py)

test-wheel: build
	.ci/wheel

# The Python tests on the oldest and the newest pair of Python and torch. PYTEST_ARGS go to pytest:
# make test-versions PYTEST_ARGS="tests/storage -x"
test-versions: test-oldest test-newest

# The newest torchao does not import with this torch.
test-oldest: build .venv/.group-versions
	.ci/versions 3.11 "torch==2.7.0 torchao==0.11.0" $(PYTEST_ARGS)

test-newest: build .venv/.group-versions
	.ci/versions 3.14 torch $(PYTEST_ARGS)

# mypy and stubtest read the types of torch and the other test dependencies.
lint: build .venv/.group-test .venv/.group-lint
	cargo fmt --all --check
	cargo clippy --release --workspace --all-targets -- -D warnings
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --release --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml \
		--allowlist tests/stubtest-allowlist.txt tensorkeep._native

format: .venv/.group-lint
	cargo fmt --all
	cargo fmt --manifest-path fuzz/Cargo.toml
	$(BIN)/ruff format

# The manual, as a web site in build/site. A broken link fails it.
docs: .venv/.group-docs
	mkdir -p build/pages
	ln -sfn ../../README.md ../../docs ../../examples build/pages/
	PATH="$(VENV)/bin:$$PATH" mkdocs build

# Measures beside the peers, all rows or some: make bench ROWS="import cast*"
bench: build .venv/.group-test .venv/.group-bench
	set -f; $(BIN)/python benches/compare.py $(ROWS)

# The wheel is built from the sdist, which shows that the sdist is complete. Zig links it against
# an old glibc, whatever this machine has.
wheel: .venv/.group-wheel
	PATH="$(VENV)/bin:$$PATH" CARGO_TARGET_DIR="$(CURDIR)/target" \
		maturin build --sdist --zig --compatibility manylinux_2_28 --out dist

clean:
	rm -rf .venv target build dist python/tensorkeep/*.so

# Dependency groups came with pip 25.1.
.venv/.pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

.venv/.group-%: pyproject.toml .venv/.pip
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

# The module itself is ignored by git, so it can vanish while the stamp stays.
MODULE := python/tensorkeep/_native.abi3.so
$(MODULE):

.venv/.extension: $(SOURCES) $(MODULE) .venv/.group-build
	VIRTUAL_ENV="$(VENV)" env -u CONDA_PREFIX $(BIN)/maturin develop
	touch $@
