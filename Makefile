# `make run` and `make test` work on a fresh clone.
#   PYTHON=python3.12    the interpreter that .venv is made from; a torch that it has is kept
#   TORCH=torch==2.9.1   the torch to install instead, as a version or a pip requirement
PYTHON ?= python3
TORCH ?=
VENV ?= .venv
OUT ?= out

BIN := $(VENV)/bin
# A tool that the outer environment has is not installed again, so its command may lie there.
TOOL := PATH="$(abspath $(BIN)):$$PATH"
CSRC := $(shell find csrc -type f)
CXX_FILES := $(shell find csrc repro/versions -name '*.h' -o -name '*.cuh' -o -name '*.cu' -o -name '*.cpp')
HAS_TORCH := -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
# A fault that is found (1) and a check that cannot run here (3) are findings, not failures.
FINDINGS := || { status=$$?; test $$status = 1 || test $$status = 3; }

.PHONY: run test lint install clean FORCE
.DELETE_ON_ERROR:

run: install
	$(BIN)/repro check $(FINDINGS)
	$(BIN)/repro run 01_cudnn_conv3d --again --ignore-verdicts --out "$(OUT)"

# The tests start hundreds of processes, so let Python keep its bytecode.
test: install
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: install
	$(TOOL) ruff check
	$(TOOL) ruff format --check
	$(TOOL) mypy
	$(TOOL) clang-format --dry-run --Werror $(CXX_FILES)
	$(TOOL) lint-imports

# mpi4py without an MPI library raises on import, which breaks other packages that look for it.
install: $(VENV)/repro.stamp $(if $(shell command -v mpirun),$(VENV)/mpi.stamp)

clean:
	rm -rf build repro/_native $(VENV)/repro.stamp

# The .pth file lets .venv see the interpreter's packages, even if that is itself a virtual environment.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	if $(PYTHON) $(HAS_TORCH); then \
	  $(PYTHON) -c 'import importlib.util, pathlib; print(pathlib.Path(importlib.util.find_spec("torch").origin).parents[1])' \
	    > "$$($@ -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/outer-torch.pth"; \
	fi

# Rewritten only when TORCH names another one.
$(VENV)/torch.stamp: FORCE | $(BIN)/python
	@wanted='$(TORCH)'; case "$$wanted" in [0-9]*) wanted="torch==$$wanted";; esac; \
	if test -z "$$wanted" && ! $(BIN)/python $(HAS_TORCH); then wanted='torch==2.13.0'; rm -f $@; fi; \
	if test -n "$$wanted" && test "$$wanted" != "$$(cat $@ 2>/dev/null)"; then \
	  $(BIN)/python -m pip install $$wanted && echo "$$wanted" > $@; \
	else test -f $@ || touch $@; fi

$(VENV)/repro.stamp: $(VENV)/torch.stamp pyproject.toml setup.py $(CSRC)
	$(BIN)/python -m pip install --quiet 'setuptools>=64' wheel ninja 'pybind11>=2.13' numpy
	@echo "Building the kernels; the first time takes a few minutes."
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[test,lint]'
	touch $@

$(VENV)/mpi.stamp: | $(VENV)/repro.stamp
	$(BIN)/python -m pip install --quiet 'mpi4py>=4'
	touch $@
