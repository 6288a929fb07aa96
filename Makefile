PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint tools benchmark

demo: .venv/.installed
	$(BIN)/snug auto --minutes 3 --out runs/demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# snuglm against transformers, on the best device there is. About 45 minutes.
benchmark: .venv/.installed-dev
	$(BIN)/python benchmarks/time_to_quality.py
	$(BIN)/python benchmarks/step_vs_transformers.py --compile

# llama.cpp, which the GGUF tests compare against. Without it they are skipped.
tools: .tools/llama/bin

.tools/llama/bin:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/llama --override-channels -c conda-forge 'llama.cpp=*=cpu*'

# torch goes in first and by itself, so that no other package chooses its build.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r constraints.txt
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
