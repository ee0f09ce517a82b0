# Every target sets up what it needs.
PYTHON ?= python3
CONDA ?= micromamba
BIN = .venv/bin
PIP = -m pip install --quiet --no-compile
# pip leaves modules to be compiled on first use, so that result has to be kept.
unexport PYTHONDONTWRITEBYTECODE
# The tests load timm's optimizers and schedulers alone, so they do without its torchvision.
TIMM = $(PIP) --no-deps -c constraints.txt timm
# These are compiled once here, and not by two processes at the same time.
FIRST_IMPORTS = import flax.linen, flax.nnx, matplotlib.figure, optax.contrib, orbax.checkpoint, \
	sklearn.datasets, torch._dynamo
# Each lower bound as a pin, but for the tools that build the wheel and the site.
BOUNDS = $(subst >=,==,$(shell sed '/^requires = /d; /^docs = /,/^]/d' pyproject.toml \
	| grep -oE '[A-Za-z0-9_-]+>=[0-9.]+'))
PYTEST = -m pytest --numprocesses 2 --dist worksteal

.PHONY: parity parity-check parity-digits test test-types test-quick test-slow test-all test-latest test-oldest test-ports accelerators bench claims docs

# The check's tensors are too small for threads, so it uses two processes. The example trains beside them.
parity: .venv/.examples
	@$(MAKE) --no-print-directory --jobs 2 parity-check parity-digits
	@echo; cat out/digits.txt

parity-check: .venv/.examples
	OMP_NUM_THREADS=1 $(BIN)/optax-parity check --jobs 2

parity-digits: .venv/.examples
	@mkdir -p out
	$(BIN)/python examples/train_digits.py > out/digits.txt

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

# The quick tests on the lower bounds in pyproject.toml, and on the newest release of everything.
test-oldest test-latest: test-%: .venv-%/.dev
	.venv-$*/bin/python $(PYTEST) -m 'not slow'

# The model checker and from_trainer under transformers 4, which has a folder of its own. pytest would
# otherwise look there for the plugin of the newer hub client.
test-ports: .venv/.dev .ports/.installed
	PYTHONPATH=.ports PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest \
		tests/parity_tests/model/test_transformers_ports.py tests/optax_ext/interop/trainer/test_version_4.py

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

# The site, in out/site. Any warning fails it, such as one for a broken link or anchor.
docs: .venv-docs/.installed
	rm -rf out/site docs/reference/api
	.venv-docs/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs/_site docs out/site
	@echo "Open out/site/index.html"

.venv-docs/.installed: pyproject.toml constraints.txt
	test -x .venv-docs/bin/python || $(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python $(PIP) -c constraints.txt -e '.[docs]'
	touch $@

.venv/.examples .venv/.dev: .venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) -c constraints.txt -e '.[$*]'
	$(if $(filter dev,$*),$(BIN)/python $(TIMM))
	$(BIN)/python -c '$(FIRST_IMPORTS)'
	touch $@

# These two take PyTorch from conda-forge, since PyPI's builds for Linux bring gigabytes of CUDA.
.venv-oldest/.dev: CONDA_PACKAGES = python=3.11 pytorch-cpu=$(patsubst torch==%,%,$(filter torch==%,$(BOUNDS)))
.venv-oldest/.dev: PIP_PACKAGES = $(filter-out torch==%,$(BOUNDS))
.venv-latest/.dev: CONDA_PACKAGES = python=3.13 pytorch-cpu
# No Flax up to 0.12.12 can import NNX beside JAX 0.12.2.
.venv-latest/.dev: PIP_PACKAGES = --upgrade numpy 'jax!=0.12.2'

# Each is made anew only if the bounds are not those that it was made for.
.venv-oldest/.dev .venv-latest/.dev: pyproject.toml
	@if [ "$$(cat $@ 2>/dev/null)" != '$(BOUNDS)' ]; then \
		echo 'Installing $(@D)' && rm -rf $(@D) && \
		$(CONDA) create --quiet --yes --prefix '$(CURDIR)/$(@D)' --channel conda-forge pip $(CONDA_PACKAGES) && \
		$(@D)/bin/python $(PIP) $(PIP_PACKAGES) -e '.[dev]' && \
		$(@D)/bin/python $(TIMM); \
	fi
	@echo '$(BOUNDS)' > $@
