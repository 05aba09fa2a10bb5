# `make demo` and `make test` need Python and make, and neither root nor Docker.
# `make PYTHON=3.15 test` selects the interpreter of a new `.venv`.
PYTHON ?= $(shell cat .python-version)
DATA ?= ../shared/data
BIN := .venv/bin
UV := .uv/bin/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python

# Without bytecode, every process would compile its libraries again, which takes seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install check bounds kernels servers test lint soak bench quality

demo: .venv/installed
	$(BIN)/swingstream demo $(ARGS)

install: .venv/installed
	$(INSTALL) --compile-bytecode --editable .

check: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup tests/unit $(ARGS)

# numba checks no bounds unless it is told to, and then needs a cache of its own.
bounds: .venv/installed-dev
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$$(mktemp -d) $(BIN)/pytest tests/unit/models

# Otherwise each process of the tests would compile them for itself.
kernels: .venv/installed-dev
	$(BIN)/python -c 'from swingstream.models.warmup import *; warm_up(); warm_up_state()'

servers: .venv/installed-dev
	$(BIN)/python -c 'from swingstream.app.local.downloads import *; find_redis_server(); fetch_kafka_libraries()'

# Tests start in the order that conftest.py gives them. They often wait, so three workers fit on two cores.
test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/pyright

soak: .venv/installed-dev
	$(BIN)/pytest -m soak -s $(ARGS)

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(DATA) $(ARGS)

quality: .venv/installed-bench
	$(BIN)/python -m benchmarks $(DATA) diginetica globo beauty pages impressions objectives skew ablation

$(UV):
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

# uv finds or downloads that version. Where it can't, python3 is used, and may have to compile lz4 and aiokafka.
.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv || $(UV) venv --quiet --clear --python python3 .venv

# numba's cache doesn't notice a change in a kernel that another file's kernel calls, so it is cleared.
.venv/installed: pyproject.toml $(shell find models -name '*.py') .venv/pyvenv.cfg
	$(INSTALL) --editable .
	find models -name '*.nb[ic]' -delete
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable '.[$*]'
	touch $@
