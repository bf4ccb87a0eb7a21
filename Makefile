# Each target builds the environments that it needs, under .venvs/, from requirements/.

PYTHON ?= python3
# Where torch's device tests and the benchmarks run, such as cuda or npu.
DEVICE ?=
# How many suites run at once.
JOBS ?= 2
# A library that takes the place of malloc in MindSpore's suites, whose compiler spends a fifth of its time there.
MALLOC ?=

OTHERS := torch-1.11 torch-2.1 torch-py313 mindspore-old paddle-old
KERNEL := .venvs/kernel.built
GATE := .venvs/gate.built
NO_BACKTRACES := .venvs/no_backtraces.so
TORCH := .venvs/torch/bin
ON_DEVICE := $(if $(DEVICE),--device=$(DEVICE))

export OMP_NUM_THREADS ?= 1
# Installs skip byte-compiling, so without the cache each of the tests' many processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

# Each suite's output comes in one piece, where make can do that (4.0 and later), and a failure does not stop the rest.
ifneq ($(filter ci test test-all test-torch test-native,$(MAKECMDGOALS)),)
MAKEFLAGS += --jobs=$(JOBS) --keep-going $(if $(filter output-sync,$(.FEATURES)),--output-sync=target)
endif

# These run in torch's environment. Each of the others has an environment of its own name.
TORCH_SUITES := $(addprefix test-,torch-guards torch-rest native-own native-again)
SUITES := $(addprefix test-,mindspore paddle $(OTHERS))

.PHONY: demo ci test test-torch test-native test-all test-slow test-upstream lint bench $(TORCH_SUITES) $(SUITES)
.PRECIOUS: .venvs/%/ready
.DELETE_ON_ERROR:

# Where the native checks cannot be built, the demo uses the portable ones.
demo: .venvs/torch/demo-ready
	@$(TORCH)/python -m safeops build || true
	@$(TORCH)/python -m safeops demo

# The long suites come first, so that the cores finish together. make would pass over one whose environment is not ready,
# and come back to it last, so a second make starts them once every environment is there.
CURRENT := $(KERNEL) $(patsubst %,.venvs/%/ready,flash-attn mindspore paddle)

test: $(CURRENT)
	@$(MAKE) --no-print-directory MARKS='-m "not slow and not thorough"' \
		$(addprefix test-,torch-guards mindspore torch-rest native-own paddle)

test-all: $(GATE) $(CURRENT) $(OTHERS:%=.venvs/%/ready) $(NO_BACKTRACES)
	@$(MAKE) --no-print-directory $(addprefix test-,torch-guards native-own torch-rest mindspore native-again \
		mindspore-old paddle torch-py313 paddle-old torch-2.1 torch-1.11)

ci: test-all lint

test-torch: test-torch-guards test-torch-rest

test-native: test-native-own test-native-again

# The Arm test needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user.
test-slow: .venvs/torch/ready .venvs/torch-scatter/ready $(KERNEL)
	$(TORCH)/python -m pytest -m slow $(ON_DEVICE)

# It clones other libraries from GitHub, for their tests.
test-upstream: .venvs/torch/upstream-ready
	$(TORCH)/python -m tests.upstream

lint: .venvs/torch/ready
	$(TORCH)/ruff check .
	$(TORCH)/ruff format --check .
	$(TORCH)/mypy

bench: .venvs/torch/bench-ready .venvs/mindspore/ready .venvs/paddle/ready $(KERNEL)
	$(TORCH)/python -m benchmarks $(ON_DEVICE)
	$(TORCH)/python -m benchmarks.declared $(ON_DEVICE)

# The other torch environments have none of the libraries that the whole suite trains with.
TORCH_ALONE := tests/core tests/contract $(patsubst %,tests/backends/torch/test_%.py,\
	checks reports rewrite fallback defer schedule subscripts every_release activation owners valid_calls no_harm reloading scan) \
	tests/backends/torch/skip/test_reuse.py
NOT_CURRENT := -m "not slow and not current"
test-torch-guards: SELECT = tests/backends
test-torch-rest: SELECT = --ignore=tests/backends
# The tests of torch's native checks, and then the other tests of its guards again, on those checks.
test-native-own: SELECT = --native tests/contract tests/backends/torch/native
test-native-again: SELECT = --native tests/backends tests/evidence --ignore=tests/backends/torch/native
test-mindspore: SELECT = --framework=mindspore
test-paddle: SELECT = --framework=paddle
test-mindspore-old: SELECT = --framework=mindspore $(NOT_CURRENT)
test-paddle-old: SELECT = --framework=paddle $(NOT_CURRENT)
# The simulated device needs a recent torch.
test-torch-1.11 test-torch-2.1: SELECT = --device=cpu $(NOT_CURRENT) $(TORCH_ALONE) tests/backends/torch/test_mechanisms.py
test-torch-py313: SELECT = $(NOT_CURRENT) $(TORCH_ALONE)

PYTEST = -m pytest -q -p no:cacheprovider $(MARKS) $(SELECT)

$(SUITES): test-%: .venvs/%/ready $(KERNEL)
	@echo "== $@"
	@$(PRELOAD) .venvs/$*/bin/python $(PYTEST)

test-mindspore test-mindspore-old: PRELOAD = $(if $(MALLOC),LD_PRELOAD=$(MALLOC))
test-torch-1.11 test-torch-2.1: PRELOAD = LD_PRELOAD=$(abspath $(NO_BACKTRACES))
test-torch-1.11 test-torch-2.1: $(NO_BACKTRACES)

$(NO_BACKTRACES): tests/no_backtraces.c | .venvs/torch/ready
	$(CC) -shared -fPIC -o $@ $<

test-torch-guards test-native-again: .venvs/flash-attn/ready

$(TORCH_SUITES): .venvs/torch/ready $(KERNEL)
	@echo "== $@"
	@$(TORCH)/python $(PYTEST) $(ON_DEVICE)

INTERPRETER = "$$(command -v $(PYTHON))"
OLD := $(patsubst %,.venvs/%/ready,$(filter-out torch-py313,$(OTHERS)))
$(OLD): INTERPRETER = "$$(cat .venvs/3.9.path)"
$(OLD): | .venvs/3.9.path
.venvs/torch-py313/ready: INTERPRETER = "$$(cat .venvs/3.13.path)"
.venvs/torch-py313/ready: | .venvs/3.13.path

.venvs/%.path:
	mkdir -p $(@D)
	.ci/find-python $* --fast > $@

# uv unpacks each package once, into its cache, and links the files into every environment that needs them.
# It does not read pip's settings: name a mirror in UV_DEFAULT_INDEX.
UV := .venvs/uv/bin/uv
# A mirror may be silent for minutes while it fetches a large wheel.
export UV_HTTP_TIMEOUT ?= 300
INSTALL = $(UV) pip install --quiet --python $(@D)

$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/python -m pip install --quiet uv==0.14.0

.venvs/%/ready: requirements/%.txt requirements/common.txt tests/fewer-collections.pth | $(UV)
	test -x $(@D)/bin/python || $(UV) venv --quiet --seed --python $(INTERPRETER) $(@D)
	$(INSTALL) -r $<
	cp tests/fewer-collections.pth $(@D)/lib/python*/site-packages/
	touch $@

.venvs/torch/ready: requirements/demo.txt

# The demo shares torch's environment, and needs only a part of it. It installs with pip, which knows the user's mirror.
.venvs/torch/demo-ready: requirements/demo.txt requirements/common.txt
	@echo "Installing torch into $(@D). This takes a few minutes, once."
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@

# Other libraries would start to use these, so each has a folder of its own. They are built without their CUDA code,
# and such a build must stay out of the user's cache.
.venvs/flash-attn/ready: WITHOUT_CUDA = FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE
.venvs/torch-scatter/ready: WITHOUT_CUDA = FORCE_ONLY_CPU=1
.venvs/flash-attn/ready .venvs/torch-scatter/ready: .venvs/%/ready: requirements/%.txt | .venvs/torch/ready
	$(WITHOUT_CUDA) $(TORCH)/python -m pip install --quiet --no-cache-dir --no-deps --no-build-isolation \
		--upgrade --target $(@D) -r $<
	touch $@

.venvs/torch/upstream-ready: requirements/upstream.txt .venvs/torch/ready | $(UV)
	$(INSTALL) -r $<
	touch $@

# lsnms pins a numba that would downgrade NumPy.
.venvs/torch/bench-ready: requirements/bench.txt .venvs/torch/ready | $(UV)
	$(INSTALL) -r $<
	$(INSTALL) --no-deps lsnms
	touch $@

# The tests would build the native checks too. Here that keeps a core busy while the other environments are installed.
$(GATE): | .venvs/torch/ready
	XDG_CACHE_HOME=$(abspath .venvs/cache) $(TORCH)/python -m safeops build
	touch $@

# It is built for Python's stable ABI, so one build serves every environment.
$(KERNEL): $(wildcard safeops/_nms/*.[ch]) setup.py | .venvs/torch/ready
	$(TORCH)/python setup.py --quiet build_ext --inplace
	touch $@
