# Each target builds the environments that it needs, under .venvs/, from requirements/.

PYTHON ?= python3
# Where torch's device tests and the benchmarks run, such as cuda or npu.
DEVICE ?=

CURRENT := torch mindspore paddle
OTHERS := torch-1.11 torch-2.1 torch-py313 mindspore-old paddle-old
KERNEL := .venvs/kernel.built
TORCH := .venvs/torch/bin
ON_DEVICE := $(if $(DEVICE),--device=$(DEVICE))

export OMP_NUM_THREADS ?= 1
# Installs skip byte-compiling, so without the cache each of the tests' many processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-native test-all test-slow lint bench $(addprefix test-,$(CURRENT) $(OTHERS))
.PRECIOUS: .venvs/%/ready

demo: .venvs/torch/demo-ready
	@$(TORCH)/python -m safeops demo

test: $(addprefix test-,$(CURRENT)) test-native

test-all: test $(addprefix test-,$(OTHERS))

# The Arm test needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
test-slow: .venvs/torch/ready $(KERNEL)
	$(TORCH)/python -m pytest -m slow $(ON_DEVICE)

lint: .venvs/torch/ready
	$(TORCH)/ruff check .
	$(TORCH)/ruff format --check .
	$(TORCH)/mypy

bench: .venvs/torch/bench-ready .venvs/mindspore/ready .venvs/paddle/ready $(KERNEL)
	$(TORCH)/python -m benchmarks $(ON_DEVICE)

# The other torch environments have none of the libraries that the whole suite trains with.
TORCH_ALONE := tests/core tests/contract $(patsubst %,tests/backends/torch/test_%.py,\
	checks reports rewrite fallback defer schedule subscripts every_release activation owners)
NOT_CURRENT := -m "not slow and not current"
test-torch: SELECT = $(ON_DEVICE)
test-mindspore: SELECT = --framework=mindspore
test-paddle: SELECT = --framework=paddle
test-mindspore-old: SELECT = --framework=mindspore $(NOT_CURRENT)
test-paddle-old: SELECT = --framework=paddle $(NOT_CURRENT)
# The simulated device needs a recent torch.
test-torch-1.11 test-torch-2.1: SELECT = --device=cpu $(NOT_CURRENT) $(TORCH_ALONE) tests/backends/torch/test_mechanisms.py
test-torch-py313: SELECT = $(NOT_CURRENT) $(TORCH_ALONE)

$(addprefix test-,$(CURRENT) $(OTHERS)): test-%: .venvs/%/ready $(KERNEL)
	.venvs/$*/bin/python -m pytest -q -p no:cacheprovider $(SELECT)

# The same tests again on torch's native checks, and those of the native path itself.
test-native: .venvs/torch/ready $(KERNEL)
	$(TORCH)/python -m pytest -q -p no:cacheprovider --native $(ON_DEVICE) tests/contract tests/backends tests/evidence

INTERPRETER = $(PYTHON)
$(addprefix .venvs/,$(addsuffix /ready,$(OTHERS))): INTERPRETER = "$$(.ci/find-python 3.9)"
.venvs/torch-py313/ready: INTERPRETER = "$$(.ci/find-python 3.13)"
INSTALL = $(@D)/bin/python -m pip install --quiet --no-compile

.venvs/%/ready: requirements/%.txt requirements/common.txt
	test -x $(@D)/bin/python || $(INTERPRETER) -m venv $(@D)
	$(INSTALL) -r $<
	touch $@

# The demo shares torch's environment, and needs only a part of it.
.venvs/torch/demo-ready: requirements/demo.txt requirements/common.txt
	@echo "Installing torch into $(@D). This takes a few minutes, once."
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(INSTALL) -r $<
	touch $@

.venvs/torch/ready: .venvs/torch/demo-ready

# lsnms pins a numba that would downgrade NumPy.
.venvs/torch/bench-ready: requirements/bench.txt .venvs/torch/ready
	$(INSTALL) -r $<
	$(INSTALL) --no-deps lsnms
	touch $@

# It is built for Python's stable ABI, so one build serves every environment.
$(KERNEL): $(wildcard safeops/_nms/*.[ch]) setup.py | .venvs/torch/ready
	$(TORCH)/python setup.py --quiet build_ext --inplace
	touch $@
