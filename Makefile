# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: install demo test test-slow lint bench

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or \
	  sys.exit("Python 3.11-3.13 is needed. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) -r requirements.txt -e .
	@touch $@

.venv/installed-%: tools/requirements-%.txt .venv/installed
	$(BIN)/python $(INSTALL) -r $<
	@touch $@

.venv-peer/installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python $(INSTALL) -r $<
	@touch $@

demo: install
	$(BIN)/pegasus train --params=demo --model_dir=runs/demo
	$(BIN)/pegasus evaluate --model_dir=runs/demo --evaluate_test
	$(BIN)/pegasus summarize --model_dir=runs/demo \
	  --text="After the storm, the museum in Lima will stay shut until Friday."

test: .venv/installed-test
	$(BIN)/pytest -m "not slow" --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-slow: .venv/installed-test
	$(BIN)/pytest -m slow

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

ifneq ($(filter bench,$(MAKECMDGOALS)),)
ifeq ($(and $(DATA),$(VOCAB)),)
$(error Name the data, as in: make bench DATA=train.jsonl.gz VOCAB=vocab.model)
endif
endif
bench: install .venv-peer/installed
	for workload in training decoding; do \
	  $(BIN)/python -m benchmarks.$$workload --data="$(DATA)" --vocab="$(VOCAB)" \
	    --peer_python=.venv-peer/bin/python || exit; \
	done
