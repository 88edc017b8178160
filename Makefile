# Each target installs what it needs into $(VENV). PEGASUS_TPU=1, jax or 0 overrides the look for a TPU.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := -m pip --quiet --disable-pip-version-check
# UV=uv installs with uv, which is several times as fast but does not read pip's configuration.
install = $(if $(UV),$(UV) pip install --quiet --compile-bytecode --python $(1)/bin/python,\
  $(1)/bin/python $(PIP) install)
REQUIREMENTS := $(shell PEGASUS_TPU=$(PEGASUS_TPU) $(PYTHON) pegasus/backend/tpu_chips.py)
INSTALLED := $(VENV)/has-$(REQUIREMENTS)
extra = $$($(PYTHON) -c 'import tomllib; \
  print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$(1)"])')
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder
# Of the long tests, only those that the build could change: its results, replicas and gs:// client.
TPU_TESTS := --numprocesses=2 --dist=loadfile \
  -k "not long or test_reference or test_preflight or test_a_run_lives or (test_replicas and 2-2)" \
  tests/test_reference.py tests/test_gcs.py tests/preflight tests/models tests/export \
  tests/backend/test_tpu.py tests/backend/test_distribution.py tests/inference/test_search.py \
  tests/training/test_estimator.py tests/checkpoints/test_hub.py
# What depends on the version of JAX: its kernels, its results, its sharding, checkpoints and hosts.
NEWEST_TESTS := tests/preflight/test_gpu.py tests/backend/test_attention.py tests/test_reference.py \
  tests/backend/test_sharding.py tests/backend/test_distribution.py \
  -k "test_gpu or splash or offsets_pair or (test_reference and jax) or test_fsdp_with or named_addresses"

.PHONY: install demo test test-all test-slow test-peers test-newest test-tpu test-tpu-build lint bench

install: $(INSTALLED)

# The two builds of TensorFlow own the same files, so one must go before the other comes.
$(INSTALLED): $(REQUIREMENTS) requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or \
	  sys.exit("Python 3.11-3.13 is needed. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@test -e $@ || { $(BIN)/python $(PIP) -qq uninstall --yes tensorflow tensorflow-tpu && \
	  rm -f $(VENV)/has-*; }
	$(call install,$(VENV)) -r $(REQUIREMENTS)
	$(call install,$(VENV)) --no-deps -e .
	@touch $@

$(VENV)/installed-%: tools/requirements-%.txt $(INSTALLED)
	$(call install,$(VENV)) -r $<
	@touch $@

# The `peers` extra alone, since consumers of an export must do without this package.
.venv-peer/installed: pyproject.toml
	$(PYTHON) -m venv .venv-peer
	$(call install,.venv-peer) $(call extra,peers)
	@touch $@

# Apart from those, since transformers holds `tokenizers` below the version that pip gives others.
.venv-ctranslate2/installed: pyproject.toml
	$(PYTHON) -m venv .venv-ctranslate2
	$(call install,.venv-ctranslate2) $(call extra,ctranslate2) 'tokenizers>=1,<2'
	@touch $@

# Apart from the pins, since MLflow needs a newer google-auth than the `tpu` extra allows.
.venv-mlflow/installed: pyproject.toml | $(INSTALLED)
	$(call install,$(VENV)) --upgrade --target=.venv-mlflow \
	  $(call extra,mlflow)
	@touch $@

# Apart from the pins, since the package must work without these, and pandas slows every start.
.venv-notebook/installed: requirements.txt | $(INSTALLED)
	$(call install,$(VENV)) --upgrade --target=.venv-notebook --constraint=$< \
	  datasets ipykernel jupyter-client pandas
	@touch $@

# The oldest `tokenizers` that is supported, to put before the pinned one on the path.
.venv-tokenizers/installed: pyproject.toml | $(INSTALLED)
	$(call install,$(VENV)) --upgrade --no-deps --target=.venv-tokenizers 'tokenizers==0.22.*'
	@touch $@

demo: install
	$(BIN)/pegasus train --params=demo --model_dir=runs/demo
	$(BIN)/pegasus evaluate --model_dir=runs/demo --evaluate_test
	$(BIN)/pegasus summarize --model_dir=runs/demo \
	  --text="After the storm, the museum in Lima will stay shut until Friday."

test: $(VENV)/installed-test
	$(PYTEST) -m "not long and not slow and not peers and not tpu_compiler"

# MARKS=long leaves out what `make test` has run.
test-all: $(VENV)/installed-test
	$(PYTEST) -m "$(MARKS:%=% and )not slow and not peers and not tpu_compiler"

# These share no fixtures, so they need not go to the workers by file.
test-slow: $(VENV)/installed-test
	$(PYTEST) --dist=worksteal -m slow

# Downloads t5-small, three sizes of flan-t5, bart-large-cnn, roberta-base and SmolLM2, 7 GB in all.
test-peers: $(VENV)/installed-test $(foreach peer,peer ctranslate2 mlflow notebook tokenizers,.venv-$(peer)/installed)
	PYTHONPATH=.venv-tokenizers $(BIN)/pytest -m "not long" tests/text/test_tokenizers.py
	$(PYTEST) -m peers

# The wheel with no pins on the newest Python, as a user gets it: 6 GB with JAX's CUDA build. That
# brings the newest JAX, and the compiler for GPUs, which needs none.
test-newest:
	$(or $(NEWEST_PYTHON),"$$(tools/conda-tool.sh python 3.13)/bin/python") -m venv --clear .venv-newest
	$(call install,.venv-newest) '.[jax-cuda]' -r tools/requirements-test.txt
	for engine in auto jax; do \
	  .venv-newest/bin/pegasus train --params=demo --engine=$$engine --train_steps_overrides=20 \
	    --model_dir=.venv-newest/$$engine --results=.venv-newest/$$engine.json || exit; \
	done
	.venv-newest/bin/pytest --numprocesses=2 --dist=worksteal $(NEWEST_TESTS)

# The core tests on TensorFlow's TPU build, and the real TPU compiler. Neither needs a TPU.
test-tpu:
	$(MAKE) VENV=.venv-tpu PEGASUS_TPU=1 .venv-tpu/installed-test
	.venv-tpu/bin/pegasus preflight --setup
	.venv-tpu/bin/pytest $(TPU_TESTS)

# The part of that which needs no libtpu, for a package index that does not offer it.
test-tpu-build: .venv-tpu-build/installed
	.venv-tpu-build/bin/pytest -m "not tpu_compiler" $(TPU_TESTS)

.venv-tpu-build/installed: requirements-tpu.txt tools/requirements-test.txt
	$(PYTHON) -m venv .venv-tpu-build
	grep -v '^libtpu==' $< >.venv-tpu-build/pins.txt
	$(call install,.venv-tpu-build) --no-deps -r .venv-tpu-build/pins.txt
	$(call install,.venv-tpu-build) -r tools/requirements-test.txt
	@touch $@

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	"$$(tools/conda-tool.sh shellcheck 0.11.0)/bin/shellcheck" .ci/run ops/*.sh tools/*.sh

ifneq ($(filter bench,$(MAKECMDGOALS)),)
ifeq ($(and $(DATA),$(VOCAB)),)
$(error Name the data, as in: make bench DATA=train.jsonl.gz VOCAB=vocab.model)
endif
endif
BENCH := $(BIN)/python -m benchmarks
PEERS := --peer_python=.venv-peer/bin/python
bench: install .venv-peer/installed
	$(BENCH).training --data="$(DATA)" --vocab="$(VOCAB)" $(PEERS)
	$(BENCH).training --data="$(DATA)" --model=google-t5/t5-small $(PEERS)
	$(BENCH).decoding --data="$(DATA)" --vocab="$(VOCAB)" $(PEERS)
	for workload in packing growth reading gaps; do \
	  $(BENCH).$$workload --data="$(DATA)" --vocab="$(VOCAB)" || exit; \
	done
