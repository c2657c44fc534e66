# The Python for .venv, as a version or a path. By default it is the one in .python-version, and
# where that is not installed, any from 3.12.
PYTHON ?=
VENV ?= .venv
BIN := $(VENV)/bin
UV := $(or $(shell command -v uv),$(CURDIR)/.venv-uv/bin/uv)
INSTALL := $(UV) pip install --python $(BIN)/python -c constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal
QUICK := not (slow or browser or long or trainers)
TRAINERS := $(patsubst tests/trainers/environments/%.txt,.venv-trainers/%/.installed,\
	$(wildcard tests/trainers/environments/*.txt))

# uv compiles no bytecode, so Python must be allowed to cache it on first import.
unexport PYTHONDONTWRITEBYTECODE

# $(call create_venv,DIRECTORY,PYTHON). It runs outside the checkout, where .python-version would
# make pyenv's shims fail. PYENV_VERSION exposes all of pyenv's versions.
create_venv = (cd / && PYENV_VERSION=$$(pyenv versions --bare 2>/dev/null | sort -rV | paste -sd: -) \
	$(UV) venv --quiet --clear --no-project --python '$(2)' $(3) '$(CURDIR)/$(1)')

.PHONY: run test test-slow test-long test-latest test-recorder test-trainers test-floors test-gpu \
	test-vllm test-install check docs samples browser benchmarks

# Start a short real training run, and open the workbench on it and on the samples.
run: $(VENV)/.installed
	$(BIN)/rollscope demo

test: $(VENV)/.installed-dev
	$(PYTEST) -m "$(QUICK)"

test-slow: $(VENV)/.installed-dev browser
	$(PYTEST) -m "(slow or browser) and not (long or trainers)"

# The remaining cases of what CI covers with one case each.
test-long: $(VENV)/.installed-dev browser
	$(PYTEST) -m long

# The quick tier on the latest Python, for which vLLM has no build.
test-latest:
	$(MAKE) test PYTHON=3.15 VENV=.venv-latest

# The recorder on its oldest Python, with only NumPy and pyarrow.
test-recorder: .venv-recorder/.installed
	.venv-recorder/bin/python -m pytest --confcutdir=tests/recorder tests/recorder

# Real TRL, verl and ms-swift, each recorded from an environment without Rollscope.
test-trainers: $(VENV)/.installed-dev browser $(TRAINERS)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m trainers

# The quick tier again, on the lowest version of everything that pyproject.toml names.
test-floors: .venv-floors/.installed
	OMP_NUM_THREADS=1 .venv-floors/bin/python -m pytest -n 2 -m "$(QUICK)"

test-gpu: $(VENV)/.installed-dev
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA device is visible to torch, so the GPU checks cannot run.')"
	$(BIN)/python -m pytest -m gpu

# vLLM pins libraries of its own, so it gets an environment to itself.
test-vllm: .venv-vllm/.installed
	.venv-vllm/bin/python -m pytest tests/vllm

# Installs the last commit into new environments, from a wheel and from its git URL.
test-install: $(VENV)/.installed-dev browser
	$(BIN)/python -m pytest tests/e2e/test_install.py

# Lint, types and import contracts.
check: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

# Rewrite the reference pages that are generated from the code.
docs: $(VENV)/.installed
	$(BIN)/python docs/generate.py

samples: $(VENV)/.installed
	$(BIN)/python sample_runs/regenerate.py

# The figures on scale and reliability in docs/benchmarks.md.
benchmarks: $(VENV)/.installed-dev browser
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.reliability
	$(BIN)/python -m benchmarks.recorder_overhead
	$(BIN)/python -m benchmarks.slices

browser: $(VENV)/.installed-dev
	@command -v chromium >/dev/null \
		|| command -v chromium-browser >/dev/null || command -v google-chrome >/dev/null \
		|| $(BIN)/playwright install chromium \
		|| echo "No Chromium could be installed, so the browser tests will skip."

$(CURDIR)/.venv-uv/bin/uv:
	cd / && python3 -m venv '$(CURDIR)/.venv-uv'
	.venv-uv/bin/python -m pip install --quiet --disable-pip-version-check uv

$(BIN)/python: | $(UV)
ifdef PYTHON
	$(call create_venv,$(VENV),$(PYTHON))
else
	@$(call create_venv,$(VENV),$(shell cat .python-version),--no-python-downloads) 2>/dev/null \
		|| $(call create_venv,$(VENV),>=3.12)
endif

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	$(INSTALL) -e ".[train]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python $(UV)
	$(INSTALL) -e ".[dev]"
	touch $@ $(VENV)/.installed

.venv-recorder/.installed: pyproject.toml | $(UV)
	$(call create_venv,$(@D),3.10)
	$(UV) pip install --python $(@D)/bin/python -e . pytest
	touch $@

.venv-vllm/.installed: pyproject.toml tests/vllm/install.py | $(UV)
	$(call create_venv,$(@D),$(shell cat .python-version))
	.venv-vllm/bin/python tests/vllm/install.py $(UV)
	touch $@

# Old trainers' libraries have wheels up to Python 3.11. A first line such as `# python 3.10`
# chooses another version.
.venv-trainers/%/.installed: tests/trainers/environments/%.txt | $(UV)
	$(call create_venv,$(@D),$(or $(shell sed -n '1s/^. python //p' $<),3.11))
	$(UV) pip install --python $(@D)/bin/python -r $<
	touch $@

.venv-floors/.installed: pyproject.toml | $(UV)
	$(call create_venv,$(@D),3.12)
	sed -nE '/^dependencies/,/^retrieval-gpu/ s/^ *"([a-z-]+)>=([0-9.]+).*/\1==\2/p' \
		pyproject.toml > $(@D)/floors.txt
	$(UV) pip install --python $(@D)/bin/python -c $(@D)/floors.txt -e ".[train]" \
		hypothesis playwright pytest pytest-xdist trl uv
	touch $@
