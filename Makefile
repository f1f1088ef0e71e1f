PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Explain in a short paragraph why the sky is blue.
WHEELS ?= build/gpu-wheels
WHEEL_PYTHON ?= 3.12

BIN := $(abspath $(VENV))/bin
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint $(CONSTRAINTS)
SOURCES := pyproject.toml constraints.txt $(wildcard model/kernels/csrc/*)
# Ray lowers its workers' priority, so the tests beside them must not have a higher one.
PYTEST := nice -n 15 $(BIN)/pytest --numprocesses 2 --dist loadgroup
# Nothing is compiled at install. Without a cache, each Ray worker would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE
REAL_MODEL_TESTS := tests/api/test_real_model.py tests/api/test_real_tool_calls.py
KERNEL_TESTS := tests/model/kernels/test_kernels.py tests/api/test_same_text.py tests/api/test_reference_text.py

.PHONY: demo grpo test quick-tests test-all gpu-wheels doctor test-gpu test-oldest chaos soak scale dist lint prometheus

demo: $(VENV)/.installed
	$(BIN)/outrider generate "$(PROMPT)"

grpo: $(VENV)/.installed-grpo
	$(BIN)/python examples/grpo.py $(ARGS)

# The checkers use one core, so they run beside the tests.
test: $(VENV)/.installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint quick-tests

quick-tests: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

# A real model's threads wait for each other, so its tests crawl beside any others.
test-all: lint prometheus
	$(PYTEST) $(addprefix --ignore ,$(REAL_MODEL_TESTS))
	$(BIN)/pytest $(REAL_MODEL_TESTS)
	OUTRIDER_KERNELS=avx2 $(PYTEST) $(KERNEL_TESTS)
	OUTRIDER_KERNELS=reference $(PYTEST) $(KERNEL_TESTS)

# The tests of the dashboards and the alerts skip without these programs. Debian's package has both, and is only
# unpacked. conda-forge's may lack promtool.
prometheus:
	-command -v prometheus || ls build/prometheus/bin/prometheus || { mkdir -p build/deb && cd build/deb && \
		apt-get download prometheus && dpkg -x prometheus_*.deb . && mv usr ../prometheus; } || \
		$$(command -v micromamba || echo conda) create --yes --prefix "$(CURDIR)/build/prometheus" -c conda-forge prometheus

# The small wheels that a stock PyTorch image lacks, for a GPU machine without a network. WHEEL_PYTHON is its Python.
gpu-wheels:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip download --quiet --constraint constraints.txt --dest $(WHEELS) --only-binary=:all: \
		--python-version $(WHEEL_PYTHON) $(foreach glibc,2_17 2_28 2_31 2_34,--platform manylinux_$(glibc)_x86_64) \
		"pydantic>=2.12,<3" json-repair llguidance msgspec

# These two leave $(PYTHON) as it is, and use its torch and Triton. Any wheels from above go into a temporary folder,
# beside a link that makes this checkout the package `outrider`.
FROM_CHECKOUT = site=$$(mktemp -d) && trap 'rm -r "$$site"' EXIT && ln -s "$(CURDIR)" "$$site/outrider" && \
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --target "$$site" $(WHEELS)/*.whl &&) \
	PYTHONPATH="$$site$${PYTHONPATH:+:$$PYTHONPATH}"

doctor:
	$(FROM_CHECKOUT) $(PYTHON) -m outrider doctor --full $(ARGS)

# Without Ray, the tests of whole engines are skipped.
test-gpu:
	$(FROM_CHECKOUT) OUTRIDER_TEST_DEVICE=cuda $(PYTHON) -m pytest --confcutdir=tests/gpu tests/gpu $(ARGS)

# Each ">=" of pyproject.toml becomes "==". Where pip has only torch's CUDA build, that is several GB.
test-oldest:
	mkdir -p build
	{ sed -nE 's/^    "([a-z0-9_]+)[^>]*>=([0-9.]+).*/\1==\2/p' pyproject.toml; grep boto constraints.txt; } > build/oldest.txt
	$(MAKE) --no-print-directory VENV=build/oldest CONSTRAINTS=build/oldest.txt quick-tests

chaos soak scale: $(VENV)/.installed-dev
	cd tests && nice -n 15 $(BIN)/python -m stress.$@ $(ARGS)

dist: $(VENV)/.installed-dev
	$(BIN)/python -m build

# mypy cannot see that this folder is the package `outrider`, so it runs beside a link with that name.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/outrider" && cd "$$link" && \
		nice -n 15 $(BIN)/mypy --config-file outrider/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" -p outrider

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/pip
	@echo "Installing Outrider into $(VENV). The first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-grpo: $(SOURCES) | $(BIN)/pip
	@echo "Installing Outrider and TRL into $(VENV). The first time takes a few minutes."
	$(INSTALL) --editable ".[grpo]"
	touch $@ $(VENV)/.installed

$(VENV)/.installed-dev: $(SOURCES) | $(BIN)/pip
	@echo "Installing Outrider and its test tools into $(VENV). The first time takes a few minutes."
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/.installed $(VENV)/.installed-grpo
