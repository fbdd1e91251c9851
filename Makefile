PYTHON ?= python3
DATA_DIR ?= data/01_raw
BIN := .venv/bin
READY := .venv/ready
# Not precompiled: these are over a third of the installed source, and few of their modules are ever imported.
RARELY_IMPORTED := /(tests|transformers/models|plotly|databricks|torch/testing|torch/_inductor)/
UV := $(or $(shell command -v uv),.uv/bin/uv)
# tests/conftest.py starts the slowest files first. By default xdist would reorder them by their number of tests.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
export KEDRO_DISABLE_TELEMETRY := true
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: run test test-quick lint pytest docs ui viz bench gpu-check lock

run: $(READY)
	$(BIN)/kedro run

# The linters use one core, so the tests run in parallel with them.
test: $(READY)
	$(MAKE) --no-print-directory -j 2 lint pytest

# Leaves out the linters and the tests marked `slow`.
test-quick: $(READY)
	$(PYTEST) -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

pytest: $(READY)
	$(PYTEST)

docs: $(READY)
	$(BIN)/python -m docs.generate_reference
	$(BIN)/python -m benchmarks.tables

# By default MLflow starts 16 processes, and opens on its generative AI pages.
ui: $(READY)
	@echo "MLflow runs: http://127.0.0.1:5000/#/experiments/1/runs?workflowType=machine_learning"
	MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false $(BIN)/mlflow ui --host 127.0.0.1 --workers 1 \
		--backend-store-uri "$${MLFLOW_TRACKING_URI:-sqlite:///$(CURDIR)/mlflow.db}"

viz: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" kedro viz run --host 127.0.0.1 --no-browser $(if $(PARAMS),--params "$(PARAMS)")

bench: $(READY)
	$(BIN)/python -m benchmarks.speed $(DATA_DIR) $(if $(QUICK),--quick)
ifndef QUICK
	$(BIN)/python -m benchmarks.tables
endif

gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu_check $(DEVICE)

# TORCH=cpu installs PyTorch's CPU-only build, without the CUDA packages.
$(READY): pyproject.toml requirements.lock .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python .venv --constraint requirements.lock \
		$(if $(TORCH),--torch-backend $(TORCH)) --editable '.[dev,notebooks,viz]'
	-$(BIN)/python -W ignore -m compileall -qq -j 0 -x '$(RARELY_IMPORTED)' .venv/lib
	touch $@

# uv finds the Python that .python-version names, or downloads it.
.venv/pyvenv.cfg: .python-version | $(UV)
	@$(UV) venv --quiet --clear --seed .venv \
		|| { echo "Install Python $$(cat .python-version) from python.org, then run make again." >&2; exit 1; }

# Runs outside this directory, because pyenv fails here until the version in .python-version is installed.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv

lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --all-extras --no-header --no-annotate pyproject.toml -o requirements.lock
