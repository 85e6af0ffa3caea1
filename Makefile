PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Apart, since some would change other tests just by being there, as pytest plugins or for torch.
STACKS := .venv-stacks/site-packages
# Kubernetes and containerd, unpacked.
KUBERNETES := .venv-kubernetes
# Meta's Monarch, which also imports as `monarch`, and projects that were written for it.
COMPAT := .venv-compat
# In the order that tests/conftest.py gives them.
BY_FILE := --dist=loadfile --no-loadscope-reorder

# Tests start hundreds of interpreters, and without a cache each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-long test-stacks test-gpu test-cluster test-kubernetes test-compat test-wheel lint demo bench soak clean

# Three workers for two cores, since some tests wait for real timeouts.
test: $(INSTALLED)
	$(BIN)/python -m pytest -m "not long and not cluster" --numprocesses=3 $(BY_FILE) $(ARGS)

test-long: $(INSTALLED)
	$(BIN)/python -m pytest -m long --ignore=tests/stacks --numprocesses=2 $(BY_FILE) $(ARGS)
	$(BIN)/python -m pytest -m "not long" --isolated --numprocesses=2 $(BY_FILE) $(ARGS) \
		tests/contract tests/spmd tests/debugger/test_simulated.py tests/sim/test_faults.py \
		-k "not real and not in-process"
	$(MAKE) test-stacks

test-stacks: $(STACKS)/installed
	PYTHONPATH="$(CURDIR)/$(STACKS)" $(BIN)/python -m pytest tests/stacks --numprocesses=2 \
		$(BY_FILE) $(ARGS)

# With the Python and torch that are installed, and not .venv. It needs only pytest besides.
test-gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest -m gpu \
		-o faulthandler_timeout=180 -o faulthandler_exit_on_timeout=true \
		-W "ignore:Unknown config option" tests/*/test_gpu.py $(ARGS)

# Needs root, and the Debian packages that .ci/run installs. The machine's own network is untouched.
test-cluster: $(INSTALLED)
	$(BIN)/python -m pytest -m cluster tests/cluster --numprocesses=2 $(BY_FILE) $(ARGS)

# Needs root and micromamba, and the same Debian packages. It changes no setting of the machine.
test-kubernetes: $(INSTALLED) $(KUBERNETES)/installed
	MONARCH_TEST_KUBERNETES="$(CURDIR)/$(KUBERNETES)" $(BIN)/python -m pytest -m cluster -rs \
		tests/kube $(ARGS)

# Compares with Meta's Monarch, as a black box. Each program runs in a network namespace.
test-compat: $(COMPAT)/installed
	$(BIN)/python -m pytest tests/compat --numprocesses=2 $(BY_FILE) $(ARGS)

test-wheel: $(INSTALLED)
	tests/wheel.sh

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make demo TEXT=my_book.txt
demo: $(INSTALLED)
	$(BIN)/python examples/train_lm.py $(if $(TEXT),"$(TEXT)")

bench: $(STACKS)/installed
	$(BIN)/python benchmarks/run.py $(ARGS)

# make soak ARGS="--only-chaos --seed 7 --kills 500"
soak: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

clean:
	rm -rf .venv .venv-*

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@

$(STACKS)/installed: requirements-stacks.txt $(INSTALLED)
	rm -rf $(STACKS)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(STACKS) -r $<
	touch $@

$(KUBERNETES)/installed: tests/kube/install.sh
	$< $(KUBERNETES)
	touch $@

$(COMPAT)/installed: tests/compat/requirements-meta.txt tests/compat/requirements-projects.txt $(INSTALLED)
	$(BIN)/python -m venv --clear --without-pip $(COMPAT)
	$(BIN)/python -m pip --python $(COMPAT)/bin/python install --quiet --no-deps --no-compile -r $<
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(COMPAT)/projects \
		-r tests/compat/requirements-projects.txt
	touch $@
