# Every target sets up what it needs.
PYTHON ?= python3
LATEST_PYTHON ?= python3.13
BIN = .venv/bin
PIP = -m pip install --quiet --no-compile
# pip leaves modules to be compiled on first use, so that result has to be kept.
unexport PYTHONDONTWRITEBYTECODE
# The tests load timm's optimizers and schedulers alone, so they do without its torchvision.
TIMM = $(PIP) --no-deps -c constraints.txt timm
# These are compiled once here, and not by both of pytest's workers at the same time.
FIRST_IMPORTS = import flax.linen, flax.nnx, hypothesis.strategies, matplotlib.figure, optax.contrib, \
	orbax.checkpoint, sklearn.datasets, torch._dynamo
PYTEST = -m pytest --numprocesses 2 --dist worksteal

.PHONY: parity test test-types test-quick test-slow test-all test-latest test-oldest test-ports accelerators bench claims

parity: .venv/.examples
	$(BIN)/optax-parity check
	$(BIN)/python examples/train_digits.py

# The type check uses one core, so it runs beside the tests.
test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 test-types test-quick

test-types: .venv/.dev
	$(BIN)/mypy

test-quick: .venv/.dev
	$(BIN)/python $(PYTEST) -m 'not slow'

test-slow: .venv/.dev
	$(BIN)/python $(PYTEST) -m slow

test-all: test test-slow

# The JAX side on the newest JAX, Optax and Flax, with no PyTorch installed.
test-latest:
	$(LATEST_PYTHON) -m venv .venv-latest
	.venv-latest/bin/python $(PIP) --upgrade jax optax flax orbax-checkpoint pytest pytest-xdist -e .
	.venv-latest/bin/python $(PYTEST) tests/optax_ext tests/parity_tests/test_jaxpr.py \
		--ignore tests/optax_ext/interop

# The whole suite on the lower bounds in pyproject.toml.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	grep -oE '[A-Za-z_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv-oldest/bounds.txt
	.venv-oldest/bin/python $(PIP) -c .venv-oldest/bounds.txt -e '.[dev]'
	.venv-oldest/bin/python $(TIMM)
	.venv-oldest/bin/python $(PYTEST)

# The model checker on the Flax ports of transformers 4, which has a folder of its own. pytest would
# otherwise look there for the plugin of the newer hub client.
test-ports: .venv/.dev .ports/.installed
	PYTHONPATH=.ports PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest \
		tests/parity_tests/test_transformers_ports.py

.ports/.installed: Makefile | .venv/.dev
	$(BIN)/python $(PIP) --no-deps --upgrade --target .ports \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	touch $@

accelerators: .venv/.examples
	$(BIN)/python -m benchmarks.accelerators

# It times torch_ref beside its sources, which the tests' packages include.
bench: .venv/.dev
	$(BIN)/python -m benchmarks.speed

claims: .venv/.examples
	$(BIN)/python -m benchmarks.claims

.venv/.examples .venv/.dev: .venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) -c constraints.txt -e '.[$*]'
	$(if $(filter dev,$*),$(BIN)/python $(TIMM) && $(BIN)/python -c '$(FIRST_IMPORTS)')
	touch $@
