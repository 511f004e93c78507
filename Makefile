PYTHON ?= python3.12
BIN := .venv/bin
INSTALLED := .venv/.installed
# One thread a process: on tensors this small, more only wait for each other. Several ranks cannot share a GPU.
CPU_PYTEST := OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= $(BIN)/pytest
# Or every process that a test starts would compile its imports again, which doubles its start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-long test-demo test-gpu test-interop test-hosts test-slow lint lock

install: $(INSTALLED)

$(INSTALLED): requirements.lock pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.lock
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation -e .
	touch $@

demo: $(INSTALLED)
	$(BIN)/megatron-nvfp4 train --recipe nvfp4-rl

test: $(INSTALLED)
	$(CPU_PYTEST) -n 2 --dist loadfile -m "not slow and not long" --ignore tests/interop

test-long: $(INSTALLED)
	$(CPU_PYTEST) -n 2 --dist loadfile -m long --ignore tests/interop

test-demo: $(INSTALLED)
	$(CPU_PYTEST) -n 3 tests/rl/test_learning.py -k demo

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu --ignore tests/interop

test-interop: $(INSTALLED)
	$(CPU_PYTEST) -n 2 --dist loadfile -m "ci or not (slow or hosts)" --durations=20 tests/interop

test-hosts: $(INSTALLED)
	$(CPU_PYTEST) -m hosts --durations=20 tests/interop

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(INSTALLED)
	$(BIN)/uv pip compile --quiet pyproject.toml --group dev --extra launch --extra wandb --no-header --no-annotate -o requirements.lock
