PYTHON ?= python3
BIN := .venv/bin
PEER := .venv-anomalib

.PHONY: test pytest lint demo docs bench bench-commands bench-frames bench-serve bench-scale bench-gpu accuracy ablation

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

test: .venv/ready
	$(MAKE) --jobs 2 lint pytest

pytest: .venv/ready
	$(BIN)/python -m compileall -q patchcore_cli
	GOMP_SPINCOUNT=0 OPENBLAS_NUM_THREADS=1 MALLOC_TOP_PAD_=268435456 MALLOC_MMAP_THRESHOLD_=33554432 \
		$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 5

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: .venv/ready
	$(BIN)/patchcore demo --part board --test 2 -o demo/board
	$(BIN)/patchcore fit --data demo/board -o demo/model.patchcore --force
	$(BIN)/patchcore report demo/board/test -m demo/model.patchcore -o demo/report.html
	$(BIN)/patchcore score demo/board/test -m demo/model.patchcore --format table --exit-zero
	@echo "Open demo/report.html in a browser to see each defect."

docs: .venv/ready
	$(BIN)/python docs/generate.py pictures

$(PEER)/ready:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet "anomalib[openvino]==2.9.0" torch torchvision
	$(PEER)/bin/opt_in_out --opt_out
	touch $@

bench: .venv/ready $(PEER)/ready
	$(BIN)/python benchmarks/speed.py --peer $(PEER)/bin/python

bench-commands: .venv/ready
	$(BIN)/python benchmarks/commands.py

bench-frames: .venv/ready $(PEER)/ready
	$(BIN)/python benchmarks/frames.py --peer $(PEER)/bin/python

bench-serve: .venv/ready
	$(BIN)/python benchmarks/serve.py

bench-scale: .venv/ready
	$(BIN)/python benchmarks/scale.py

bench-gpu: .venv/ready
	$(BIN)/python benchmarks/gpu.py

accuracy: .venv/ready
	$(BIN)/python benchmarks/hard_sets.py

ablation: .venv/ready
	$(BIN)/python benchmarks/hard_sets.py --ablate
