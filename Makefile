# docs/install.md describes these targets.
PYTHON ?= python3
BIN := .venv/bin
TORCH := $(shell grep '^torch' lock/torch.txt)
UV := .venv/bin/uv --quiet --system-certs
LOCKED := $(UV) pip install --python .venv --build-constraints lock/dev.txt
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal
# The tests expect a CPU's exact results, and several processes. `make device-report` runs those for a GPU.
ON_ONE_CORE := OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES=-1

# Packages are installed uncompiled, so without bytecode every process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

# An interpreter named with BIN=... is the user's own, and nothing is installed into it.
ifeq ($(BIN),.venv/bin)
RUNTIME := .venv/.installed
WITH_PYTEST := .venv/.installed-pytest
DEV := .venv/.installed-dev
endif

.PHONY: demo demo-tune install test pytest lint benchmark device-report tools lock check-install test-lowest test-newest

demo: $(RUNTIME)
	$(BIN)/snug auto --minutes 3 --out runs/demo

# Downloads 270 MB.
demo-tune: $(RUNTIME)
	$(BIN)/python examples/tasks.py orders runs/orders.csv
	$(BIN)/snug tune HuggingFaceTB/SmolLM2-135M-Instruct runs/orders.csv --out runs/demo-tune

# All that `demo` and `device-report` need, for a machine that is about to lose its network.
install: $(WITH_PYTEST)

test: lint pytest

pytest: $(DEV)
	$(ON_ONE_CORE) $(BIN)/python $(PYTEST) $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# snuglm against transformers, on the best device there is. About 45 minutes.
benchmark: $(DEV)
	$(BIN)/python benchmarks/time_to_quality.py
	$(BIN)/python benchmarks/step_vs_transformers.py --compile

device-report: $(WITH_PYTEST)
	$(BIN)/python benchmarks/device_report.py $(ARGS)

# llama.cpp, which the GGUF tests compare against. Without it they are skipped.
tools: .tools/llama/bin

.tools/llama/bin:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/llama --override-channels -c conda-forge 'llama.cpp=*=cpu*'

# The runtime's versions are taken from the larger lock, so that the tests run on what `demo` installs.
UPGRADE := --upgrade
COMPILE := $(UV) pip compile pyproject.toml --universal --python-version 3.11 --constraints lock/torch.txt \
	--no-emit-package torch --no-annotate --custom-compile-command 'make lock'
lock: | .venv/bin/uv
	$(COMPILE) --extra dev $(UPGRADE) --output-file lock/dev.txt
	$(COMPILE) --constraints lock/dev.txt --output-file lock/runtime.txt

check-install:
	$(PYTHON) scripts/check_install.py --torch '$(TORCH)' $(ARGS)

# These start from an empty environment, since an installer keeps any version that it finds.
test-lowest test-newest: test-%: | .venv/bin/uv
	$(PYTHON) -m venv --clear .tools/$*
	.tools/$*/bin/pip install --quiet --no-compile '$(TORCH)'
	$(UV) pip install --python .tools/$* -e '.[dev]' $(PINS)
	$(ON_ONE_CORE) .tools/$*/bin/python $(PYTEST) $(ARGS)

test-lowest: PINS = $(filter-out torch==%,$(shell $(PYTHON) scripts/lowest_versions.py))

# uv installs the lock in a ninth of pip's time.
.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint lock/dev.txt uv

# A torch that is already there stays. Otherwise pip picks the build, by the user's pip settings, with its GPU libraries.
.venv/.installed: pyproject.toml lock/runtime.txt | .venv/bin/uv
	$(UV) pip show --python .venv torch || .venv/bin/pip install --quiet --no-compile --constraint lock/runtime.txt '$(TORCH)'
	$(LOCKED) --no-deps -r lock/runtime.txt -e .
	touch $@

.venv/.installed-pytest: .venv/.installed lock/dev.txt
	$(LOCKED) --constraints lock/dev.txt pytest
	touch $@

.venv/.installed-dev: .venv/.installed-pytest
	$(LOCKED) --no-deps -r lock/dev.txt
	touch $@
