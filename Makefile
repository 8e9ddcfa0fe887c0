PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
JOBS ?= $(shell nproc)
CXX_SOURCES = $(shell find include lib -name '*.h' -o -name '*.cpp')
SANITIZED := $(abspath build-sanitized)
# ASan holds freed memory back, which the test of a million launches would take for a leak.
SANITIZED_TESTS ?= test/arguments test/cuda test/dialects test/passes test/sim \
	test/backends/cpu/test_cpu_pool.py test/backends/nvidia/test_launch_paths.py test/frameworks/test_jax.py \
	test/language/test_waiting.py $(patsubst %,test/runtime/test_%.py,gpu_runtime interrupts long_running) \
	--ignore=test/dialects/test_schema.py --ignore-glob='*_calibration.py' -k 'not a_million_launches'
# Without those of the front end alone.
ARM_TESTS ?= $(filter-out %_pool.py,$(wildcard test/backends/cpu/test_*.py)) test/language \
	$(patsubst %,--ignore=test/language/test_%.py,compile_time_values mistakes source_forms syntax triton_parity)
LIBRARIES ?= $(patsubst test/compat/libraries/check_%.py,%,$(wildcard test/compat/libraries/check_*.py)) inductor
LIBRARY_TARGETS ?= cpu sim:sm_90
LIBRARY_HOME := $(abspath build-libraries)
export PATH := $(BIN):$(PATH)

.PHONY: setup build native demo test test-quick lint format bench gpu-check gpu-pack wheel
.PHONY: test-gradients test-wheel test-sanitized test-arm test-avx512 test-libraries

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1' 'tomli; python_version < "3.11"'
	$(BIN)/python third_party/build_requirements.py > $(VENV)/build-requirements.txt
	$(BIN)/python -m pip install --quiet -r $(VENV)/build-requirements.txt --group dev
	$(BIN)/python -m pip install --quiet --no-build-isolation -Cwheel.cmake=false -e '.[cuda]'
	@# Its import hook would outrank PYTHONPATH, by which tests load a copy without the native modules.
	sed -i '/^import /d' $(VENV)/lib/python*/site-packages/_editable_skbc_tegula.pth
	touch $@

# The native modules go into python/tegula, so editing Python needs no rebuild.
native:
	@cmake -S . -B build -G Ninja -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_COMPILE_WARNING_AS_ERROR=ON --log-level=WARNING > /dev/null
	@cmake --build build -j $(JOBS)
	@cmake --install build --prefix python > /dev/null

build: setup
	@$(MAKE) --no-print-directory native

demo: build
	tegula demo

test: build
	pytest -q -n $(JOBS)

test-quick: build
	pytest -q -n $(JOBS) -m 'not slow'

# The gradients' tests on every target, where `make test` takes one for each case, and a thousand random kernels.
test-gradients: build
	pytest -q -n $(JOBS) test/gradients --targets interpret,cpu,sim:sm_80,sim:sm_90
	PYTHONPATH=test:$$PYTHONPATH python -m kernel_tools.random_gradients 0 1000

# Runs the CPU tests with kernels compiled for Arm, under QEMU. Needs Debian's qemu-user and gcc-aarch64-linux-gnu.
test-arm: build
	PYTHONPATH=test:$$PYTHONPATH pytest -q -n $(JOBS) -p emulated_arm --targets=cpu $(ARM_TESTS)

# Runs the CPU tests with kernels lowered for AVX-512 with VNNI and bf16, on any x86 CPU.
test-avx512: build
	PYTHONPATH=test:$$PYTHONPATH pytest -q -n $(JOBS) -p emulated_avx512 --targets=cpu test/backends/cpu test/language

# Runs the native code's tests under AddressSanitizer and UBSan, on a copy of the package in build-sanitized/.
test-sanitized: setup
	cmake -S . -B $(SANITIZED) -G Ninja -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_BUILD_TYPE=Sanitized --log-level=WARNING
	cmake --build $(SANITIZED) -j $(JOBS)
	rm -rf $(SANITIZED)/python
	tar -ch --exclude='*.so*' python | tar -x -C $(SANITIZED)
	cmake --install $(SANITIZED) --prefix $(SANITIZED)/python > /dev/null
	tools/run_sanitized $(SANITIZED) pytest -q -n $(JOBS) --capture=sys $(SANITIZED_TESTS)

# Their own requirements would bring other versions of PyTorch and NumPy, and mamba-ssm would look for nvcc.
$(LIBRARY_HOME)/.installed: pyproject.toml | setup
	rm -rf $(LIBRARY_HOME)
	MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE $(BIN)/python -m pip install --quiet --no-deps \
		--no-build-isolation --target $(LIBRARY_HOME)/packages --group libraries
	touch $@

# Runs other people's Triton libraries through the alias, each in a process of its own.
test-libraries: build $(LIBRARY_HOME)/.installed
	set -e; for target in $(LIBRARY_TARGETS); do for library in $(filter-out inductor,$(LIBRARIES)); do \
		echo "$$library on $$target"; \
		TEGULA_TARGET=$$target PYTHONPATH=test:$(LIBRARY_HOME)/packages:$$PYTHONPATH pytest -q --as-triton --noconftest \
			-p compat.libraries.plugin -p no:logging test/compat/libraries/check_$$library.py $(LIBRARY_OPTIONS); \
	done; done
	$(if $(filter inductor,$(LIBRARIES)),LIBRARY_TARGETS='$(LIBRARY_TARGETS)' pytest -q test/compat/slow_inductor.py)

bench: build
	python -m bench

gpu-check: build
	python -m bench.gpu_check

# One file for an offline GPU machine. It builds for $(PYTHON) in a folder of its own, beside `build`.
gpu-pack: PACK_BUILD = build-$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
gpu-pack: PACK_PYTHON = $(PACK_BUILD)/venv/bin/python
gpu-pack:
	test -x $(PACK_PYTHON) || $(PYTHON) -m venv $(PACK_BUILD)/venv
	$(PACK_PYTHON) -m pip install --quiet cmake ninja platformdirs 'tomli; python_version < "3.11"'
	$(PACK_PYTHON) third_party/build_requirements.py > $(PACK_BUILD)/requirements.txt
	$(PACK_PYTHON) -m pip install --quiet --no-compile -r $(PACK_BUILD)/requirements.txt
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PACK_PYTHON) -m tools.gpu_pack $(PACK_BUILD)

lint: setup
	ruff check .
	ruff format --check .
	mypy
	lint-imports
	clang-format --dry-run --Werror $(CXX_SOURCES)

format: setup
	ruff check --fix-only --quiet .
	ruff format --quiet .
	clang-format -i $(CXX_SOURCES)

# Writes the wheel to dist/, from the objects that `build` compiled.
wheel: build
	rm -f dist/tegula-*.whl
	python -m build --wheel --no-isolation --skip-dependency-check -Cbuild-dir=build

# Checks the wheel's files, and runs the demo from it outside the checkout, with only its declared dependencies.
test-wheel: wheel
	python tools/check_wheel.py dist/tegula-*.whl
