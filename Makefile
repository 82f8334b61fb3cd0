# Each target sets up what it needs in $(VENV). `make serve MODEL=imagenet` or MODEL=FOLDER picks the model.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test lint benchmark gpu

serve: $(VENV)/.base $(if $(filter imagenet timm:%,$(MODEL)),$(VENV)/.train)
	$(BIN)/alexserve serve $(MODEL)

# A file's tests stay on one worker, so its servers start once and only one Ray cluster runs at a time.
test: $(VENV)/.train $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.train $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.benchmark $(VENV)/.train
	$(BIN)/python -m benchmarks.compare $(MODEL) $(PHOTOS) $(if $(LARGE),--large $(LARGE))

gpu: $(VENV)/.benchmark $(VENV)/.cuda $(VENV)/.dev $(VENV)/.train
	OMP_NUM_THREADS=1 $(BIN)/pytest -m gpu --numprocesses logical --maxprocesses 12 $$(grep -rl --include='test_*' support.gpu tests)
	$(BIN)/python -m benchmarks.gpu_forms $(MODEL) $(PHOTOS)
	$(BIN)/python -m benchmarks.gpu $(MODEL) $(PHOTOS) --flowers $(DATA)
	$(BIN)/python -m benchmarks.compare $(MODEL) $(PHOTOS) --work ten-crop --work one-caller --connections 256 \
		--peer mosec-torch --peer litserve-torch --workers auto --workers 4 --workers 1 --seconds 3 --rounds 0
	$(BIN)/python -m benchmarks.training $(DATA)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.train $(VENV)/.dev $(VENV)/.benchmark $(VENV)/.cuda: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
