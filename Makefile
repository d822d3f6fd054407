VENV := .venv
BIN := $(VENV)/bin
INTERPRETER := $(BIN)/python$(shell cat .python-version)
RUNTIME_STAMP := $(VENV)/.runtime-installed
DEV_STAMP := $(VENV)/.dev-installed
NAMASTER_STAMP := $(VENV)/.namaster-installed

# uv finds or downloads the interpreter in .python-version. Where uv is missing, any Python 3
# installs it in .uv.
PYTHON ?= python3
LOCAL_UV := .uv/bin/uv
UV := $(or $(shell command -v uv),$(LOCAL_UV))

.PHONY: install demo test namaster test-namaster lint docs

install: $(DEV_STAMP)

# A pyenv shim fails in this directory if it lacks the version in .python-version.
$(LOCAL_UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

$(INTERPRETER): | $(filter $(LOCAL_UV),$(UV))
	$(UV) venv --clear --seed $(VENV)

$(RUNTIME_STAMP): setup.cfg | $(INTERPRETER) $(filter $(LOCAL_UV),$(UV))
	$(UV) pip install --compile-bytecode --python $(INTERPRETER) --editable .
	touch $@

# The development dependencies include PyTorch, which the demo does not need.
$(DEV_STAMP): $(RUNTIME_STAMP)
	$(UV) pip install --compile-bytecode --python $(INTERPRETER) --editable ".[dev]"
	touch $@

$(NAMASTER_STAMP): scripts/install_namaster.sh | $(RUNTIME_STAMP)
	scripts/install_namaster.sh $(INTERPRETER) --quiet
	touch $@

demo: $(RUNTIME_STAMP)
	$(BIN)/deepsep demo

test: $(DEV_STAMP)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

namaster: $(NAMASTER_STAMP)

test-namaster: $(DEV_STAMP) $(NAMASTER_STAMP)
	DEEPSEP_REQUIRE_NAMASTER=1 $(BIN)/python -m pytest tests/spectra/test_namaster.py

lint: $(DEV_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Warnings, such as a broken link, are errors.
docs: $(DEV_STAMP)
	$(BIN)/python -m sphinx --fail-on-warning --quiet --conf-dir docs --doctree-dir build/doctrees . build/html
