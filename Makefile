PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)
INSTALLED := .venv/installed

.PHONY: setup demo train-demo test test-gpu lint bench bench-smoke

setup: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installing compiles csrc/, so a change there installs again.
$(INSTALLED): pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f) | $(BIN)/python
	$(BIN)/pip install --editable '.[dev,train,trl]'
	touch $@

demo: setup
	$(BIN)/opera-kernels score examples/traces.jsonl --model $(MODEL)

train-demo: setup
	$(BIN)/opera-train synth --config demo --data examples/train/train.jsonl --out $(RUN)/synth
	$(BIN)/opera-train sft --config demo --data $(RUN)/synth/traces.jsonl --out $(RUN)/sft
	$(BIN)/opera-train rl --config demo --model $(RUN)/sft/final --data examples/train/train.jsonl --out $(RUN)/rl
	$(BIN)/opera-train eval --config demo --model $(RUN)/rl/final --data examples/train/held_out.jsonl --out $(RUN)/eval
	$(BIN)/opera-train plot $(RUN)/rl

# Triton runs in its interpreter here, and compiles for GPUs ahead of time.
test: setup
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test-gpu: setup
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU')"
	$(BIN)/pytest tests/ops tests/scoring tests/trainer/test_sampling.py

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: setup
	$(BIN)/pytest bench

# Every benchmark once at a toy size, to see that it runs and that its outputs are right.
bench-smoke: setup
	$(BIN)/pytest bench --smoke --quiet --benchmark-quiet
