# Each target sets up .venv first, with the torch that the project is tested on.
PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test lint bench

demo: .venv/.installed
	$(BIN)/python scripts/demo.py

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.peers
	$(BIN)/python scripts/benchmark.py

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) $(TORCH)
	$(PIP) $(TORCH) -e .
	touch $@

.venv/.dev: .venv/.installed
	$(PIP) $(TORCH) -e '.[dev]'
	touch $@

# TorchRec's own requirements would replace torch, so it goes in without them.
.venv/.peers: .venv/.installed
	$(PIP) --no-deps torchrec==1.8.0 \
		$$($(BIN)/python -c "import torch; print('fbgemm-gpu' if torch.version.cuda else 'fbgemm-gpu-cpu')")==1.8.0
	$(PIP) $(TORCH) tensordict torchmetrics pyre-extensions iopath -e '.[plot]'
	touch $@
