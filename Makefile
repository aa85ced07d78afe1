# Each target sets up what it needs: .venv, the built runtime, and an OpenCL driver if there is none.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
OPTIMUM := $(abspath build/optimum/bin)
INTEL := $(abspath build/intel)
KOTLIN := $(abspath build/kotlin)
MISSING_JDK := $(if $(shell command -v javac),,default-jdk-headless)
JDK = $(abspath $(realpath $(shell command -v javac))/../..)
NATIVE := CMakeLists.txt $(shell find runtime -type f)
CXX_FILES := $(shell find runtime tests benchmarks -name '*.cc' -o -name '*.c' -o -name '*.h')

# Command lines from here on use the fallback driver, if `driver` had to install it.
WITH_DRIVER := if [ -f $(VENV)/driver.env ]; then . $(VENV)/driver.env; fi;

# $(call debian,PACKAGES) installs those that are missing. On other systems it names them.
define debian
@if ! command -v dpkg-query >/dev/null; then echo "Assuming the equivalents of: $(1)"; \
elif [ "$$(dpkg-query -W -f='$${db:Status-Status}\n' $(1) 2>&1 | sort -u)" != installed ]; then \
  $(SUDO) apt-get update -qq && \
  $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(1); fi
endef

.NOTPARALLEL:
.PHONY: demo test test-models test-installs test-kotlin test-aarch64 test-pinned node-tests explore fuzz
.PHONY: test-slow phone-stats test-phones test-gpu test-benchmarks
.PHONY: test-vulkan stress bench-peers lint format install driver lint-tools test-tools test-packages clean

demo: driver
	$(WITH_DRIVER) $(BIN)/flashmem demo --chat

# These would put `test` above ten minutes on two cores.
SLOW_TESTS := tests/frontends tests/rpc_tools tests/tuning tests/android tests/test_tutorials.py \
  tests/runtime/test_native.py tests/text/conversation/test_fuzzing.py \
  tests/schedules/test_rules.py tests/schedules/test_sized.py
test: test-tools
	$(BIN)/pytest -n auto --dist worksteal $(addprefix --ignore=,$(SLOW_TESTS)) $(PYTEST_FLAGS)

test-slow: test-tools
	$(BIN)/pytest -n auto --dist worksteal $(SLOW_TESTS) $(PYTEST_FLAGS)

# The tests that compile or run, again with every package for Vulkan alone.
VULKAN_TESTS := codegen compiler frontends lowering passes planner profiling runtime schedules text vulkan
test-vulkan: export FLASHMEM_TEST_API := vulkan
test-vulkan: test-tools
	$(BIN)/pytest -n auto --dist worksteal $(addprefix tests/,$(VULKAN_TESTS)) $(PYTEST_FLAGS)
	$(BIN)/python -m tests.frontends.operator_table --check

# Full-size pretrained models, which download.
test-models: test-tools $(OPTIMUM)/optimum-cli
	$(call debian,espeak-ng git)
	PATH="$$PATH:$(OPTIMUM)" $(BIN)/pytest -m full_size $(PYTEST_FLAGS)

# The exporter wants an older transformers than the tests do.
$(OPTIMUM)/optimum-cli:
	$(PYTHON) -m venv $(dir $(OPTIMUM))
	$(OPTIMUM)/pip install --quiet --disable-pip-version-check 'optimum-onnx[onnxruntime]==0.1.0' timm

# The last commit as a wheel: alone and with each extra, in fresh environments.
test-installs: test-tools $(OPTIMUM)/optimum-cli
	$(call debian,espeak-ng git)
	PATH="$$PATH:$(OPTIMUM)" $(BIN)/pytest tests/install_checks.py $(PYTEST_FLAGS)

# The Java library from Kotlin, and the sample app.
test-kotlin: test-tools
	@command -v kotlinc >/dev/null || [ -d $(KOTLIN) ] || \
	  micromamba create --quiet --yes --no-deps --prefix $(KOTLIN) --channel conda-forge kotlin || \
	  { echo "Install the Kotlin 2 compiler, kotlinc, or micromamba, which can fetch it."; exit 1; }
	PATH="$(KOTLIN)/libexec/kotlin/bin:$$PATH" \
	  $(BIN)/pytest tests/android/kotlin_checks.py $(PYTEST_FLAGS)

# The runtime cross-compiled, under qemu with an arm64 PoCL: from C, and behind an RPC server.
test-aarch64: test-tools
	$(call debian,qemu-user)
	[ -x build/aarch64/run ] || tests/aarch64/make-root.sh build/aarch64 $(BIN)/python
	$(BIN)/pytest tests/aarch64/qemu_checks.py $(PYTEST_FLAGS)

# Phones' schedules: under the compiler's tests, and in real half arithmetic at full size.
test-phones: test-tools $(INTEL)/vendors
	FLASHMEM_TEST_TARGET=adreno $(BIN)/pytest -n auto --dist worksteal \
	  $(addprefix tests/,compiler frontends passes) $(PYTEST_FLAGS)
	OCL_ICD_VENDORS=$(INTEL)/vendors LD_LIBRARY_PATH=$(INTEL)/lib \
	  $(BIN)/pytest -s tests/schedules/phone_checks.py $(PYTEST_FLAGS)

# On this machine's own Vulkan device, with nothing in between. Only a GPU really overlaps launches.
test-gpu: export FLASHMEM_TEST_API := vulkan
test-gpu: export FLASHMEM_VULKAN_LIBRARY ?= libvulkan.so.1
test-gpu: $(VENV)/.test
	$(BIN)/flashmem doctor --target adreno
	$(BIN)/flashmem doctor --target mali
	$(BIN)/pytest -n auto --dist worksteal -rP tests/passes/test_winograd.py tests/passes/test_precision.py \
	  tests/schedules/test_phone.py tests/schedules/phone_checks.py $(PYTEST_FLAGS)

$(INTEL)/vendors:
	$(PYTHON) -m venv $(INTEL)
	$(INTEL)/bin/pip install --quiet --disable-pip-version-check intel-opencl-rt intel-cmplr-lib-rt
	mkdir $@ && echo $(INTEL)/lib/libintelocl.so > $@/intel.icd

# Every ONNX node case that has ever passed.
test-pinned: test-tools
	oclgrind $(BIN)/python -m tests.frontends.operator_table --check

node-tests: test-tools
	oclgrind $(BIN)/python -m tests.frontends.operator_table

explore: test-tools
	FLASHMEM_EXAMPLES=500 $(BIN)/pytest tests/compiler/test_random_graphs.py \
	  tests/frontends/test_folding.py tests/frontends/test_torch_operators.py \
	  tests/frontends/test_tflite_operators.py

fuzz: test-tools
	FLASHMEM_FUZZ_SECONDS=1200 $(BIN)/pytest tests/runtime/test_native.py tests/text -s -k fuzzing

stress: test-tools
	FLASHMEM_STRESS_SECONDS=300 $(BIN)/pytest tests/runtime/test_native.py -k eight_threads

test-benchmarks: test-tools
	$(BIN)/pytest -n auto --dist worksteal tests/benchmarks/rehearsal_checks.py $(PYTEST_FLAGS)

# Needs a GPU with OpenCL and Vulkan. `python -m benchmarks.publish` puts a result in the docs.
bench-peers: $(VENV)/.test
	$(call debian,libvulkan-dev)
	$(PIP) --no-deps --ignore-requires-python -r benchmarks/peers/requirements.txt
	$(BIN)/python -m benchmarks.peers build/peers --json build/peers.json $(BENCH_FLAGS)
	$(BIN)/python -m benchmarks.peers.half build/peers --json build/peers_half.json $(BENCH_FLAGS)

# Mesa's compilers for Adreno and Mali, from Debian sid's packages. Nothing is installed from there.
phone-stats: $(VENV)/.test
	$(call debian,gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
	benchmarks/phones/make-roots.sh build/mesa
	$(BIN)/python -m benchmarks.phones build/mesa build/phones --json build/phones.json $(BENCH_FLAGS)

# clang-tidy reads the runtime with libc++, as the NDK does. The tests build it with libstdc++.
lint: lint-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	find runtime -name '*.cc' | xargs -P "$$(nproc)" -I FILE clang-tidy --quiet FILE -- -std=c++17 -stdlib=libc++ \
	  -isystem $(JDK)/include -isystem $(JDK)/include/linux \
	  -Iruntime/include -Iruntime/src -isystem "$$($(BIN)/tvm-ffi-config --includedir)" \
	  -isystem "$$($(BIN)/tvm-ffi-config --dlpack-includedir)"

format: $(VENV)/.lint
	$(call debian,clang-format)
	$(BIN)/ruff format .
	clang-format -i $(CXX_FILES)

install: $(VENV)/.installed

# With no OpenCL device, brings PoCL and a loader from their wheels, which needs no root.
driver: $(VENV)/.installed
	@rm -f $(VENV)/driver.env
	@if ! $(BIN)/python -c 'import flashmem_tvm.runtime as r; r.devices()' 2>/dev/null; then \
	  echo "No OpenCL device was found; using PoCL, a CPU driver, from $(VENV)/pocl."; \
	  libs="$(abspath $(VENV))/pocl/pyopencl/.libs"; \
	  [ -d "$$libs" ] || $(PIP) --no-deps --target $(VENV)/pocl pocl-binary-distribution pyopencl || exit 1; \
	  printf 'export FLASHMEM_OPENCL_LIBRARY="%s" OCL_ICD_VENDORS="%s"\n' \
	    "$$libs"/libOpenCL-*.so* "$$libs"/libpocl-*.so > $(VENV)/driver.env; \
	fi

lint-tools: $(VENV)/.lint
	$(call debian,clang clang-format clang-tidy libc++-dev $(MISSING_JDK))

# The two downloads go side by side.
test-tools: | $(BIN)/pip
	@$(MAKE) --no-print-directory $(VENV)/.test & \
	  $(MAKE) --no-print-directory test-packages; status=$$?; wait $$! && exit $$status

test-packages:
	$(call debian,pocl-opencl-icd ocl-icd-libopencl1 oclgrind clang libclang-rt-dev cmake $(MISSING_JDK))
	$(call debian,mesa-vulkan-drivers libvulkan-dev vulkan-validationlayers spirv-tools g++-aarch64-linux-gnu)

$(BIN)/pip:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null && command -v c++ >/dev/null || $(MAKE) build-tools
	$(PYTHON) -m venv $(VENV)

.PHONY: build-tools
build-tools:
	$(call debian,g++ python3-venv)

# The build's requirements go in .venv, so that a rebuild compiles only what has changed.
$(VENV)/.installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/python -c 'import tomllib; \
	  print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' \
	  > $(VENV)/build-requirements.txt
	$(PIP) -r $(VENV)/build-requirements.txt ninja $(if $(shell command -v cmake),,cmake)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation -e .
	touch $@

# Most of PyTorch and transformers is never imported, so their bytecode is written on first use.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/.test: $(VENV)/.installed
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-compile --no-build-isolation -e '.[test]'
	touch $@

$(VENV)/.lint: $(VENV)/.installed
	$(PIP) ruff==0.17.8 mypy==2.5.0
	touch $@

clean:
	rm -rf build $(VENV)/.installed
