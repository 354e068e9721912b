# The tests' native programs. None of them needs PyTorch.
include csrc/flags.mk

NATIVE ?= build/native
# A folder that shadows csrc. The tests put planted faults there.
SHADOW ?=
vpath %.cu $(SHADOW) csrc

SANITIZE_asan = -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
SANITIZE_tsan = -fsanitize=thread
TEST_FLAGS = $(CXX_FLAGS) -g1 -MMD -MP -Wall -Wextra -Werror -Wno-unknown-pragmas -Wno-psabi \
	$(addprefix -I,$(SHADOW) tests/cuda_host csrc)

CPU_SOURCES = $(filter-out csrc/cpu/register%,$(wildcard csrc/cpu/*.cpp))
CORE_SOURCES = $(CPU_SOURCES) $(wildcard tests/cpp/*.cpp)
KERNELS = $(filter-out runtime,$(basename $(notdir $(wildcard csrc/cuda/*.cu))))
LISTINGS = $(KERNELS:%=$(NATIVE)/sm_90/%.txt)

.PHONY: native googletest test-aarch64 count-instructions
.SECONDARY:

native: $(NATIVE)/core_test $(NATIVE)/asan/cuda_host $(NATIVE)/tsan/cuda_host \
	$(if $(shell command -v nvcc),$(LISTINGS))

googletest:
	@echo '#include <gtest/gtest.h>' | $(CXX) -E -x c++ - >/dev/null 2>&1 || { \
	  echo "The C++ tests need GoogleTest. Install it (Debian, Ubuntu: apt-get install" \
	    "libgtest-dev), or run the Python tests alone with make test-quick." >&2; exit 1; }

$(NATIVE)/core/%.o: %.cpp csrc/flags.mk
	@mkdir -p $(@D)
	$(CXX) $(TEST_FLAGS) -O1 $(SANITIZE_asan) -c $< -o $@

$(NATIVE)/core_test: $(CORE_SOURCES:%.cpp=$(NATIVE)/core/%.o)
	$(CXX) $(SANITIZE_asan) $^ -lgtest -lgtest_main -pthread -o $@

# Programs that run under QEMU, with the kernels compiled as they are shipped. They need Debian's
# g++-aarch64-linux-gnu and qemu-user. CXX_aarch64='clang++ --target=aarch64-linux-gnu' works too.
CXX_aarch64 ?= aarch64-linux-gnu-g++
CXX_x86_64 ?= x86_64-linux-gnu-g++
GTEST = /usr/src/googletest/googletest

define emulated
$(NATIVE)/$(1)/csrc/%.o: csrc/%.cpp csrc/flags.mk
	@mkdir -p $$(@D)
	$(CXX_$(1)) $(TEST_FLAGS) -g0 -c $$< -o $$@

$(NATIVE)/$(1)/%.o: %.cpp csrc/flags.mk
	@mkdir -p $$(@D)
	$(CXX_$(1)) $(TEST_FLAGS) -g0 -O1 -isystem $(GTEST)/include -c $$< -o $$@

$(NATIVE)/$(1)/one_fold: $(CPU_SOURCES:%.cpp=$(NATIVE)/$(1)/%.o) $(NATIVE)/$(1)/benchmarks/one_fold.o
	$(CXX_$(1)) -static $$^ -o $$@
endef
$(foreach processor,aarch64 x86_64,$(eval $(call emulated,$(processor))))

$(NATIVE)/aarch64/gtest%.o: $(GTEST)/src/gtest%.cc
	@mkdir -p $(@D)
	$(CXX_aarch64) -std=c++20 -I$(GTEST) -I$(GTEST)/include -c $< -o $@

$(NATIVE)/aarch64/core_test: $(addprefix $(NATIVE)/aarch64/,$(CORE_SOURCES:.cpp=.o) gtest-all.o gtest_main.o)
	$(CXX_aarch64) $^ -pthread -o $@

# This processor has nothing beyond ARMv8.0-A, so a later instruction would stop the tests.
test-aarch64: googletest $(NATIVE)/aarch64/core_test
	qemu-aarch64 -cpu cortex-a53 -L /usr/aarch64-linux-gnu $(NATIVE)/aarch64/core_test --gtest_brief=1

count-instructions: $(NATIVE)/aarch64/one_fold $(NATIVE)/x86_64/one_fold
	python3 benchmarks/instruction_counts.py $(NATIVE)

# The CUDA sources, compiled as C++ against the stand-in.
define cuda_host
$(NATIVE)/$(1)/%.o: cuda/%.cu csrc/flags.mk
	@mkdir -p $$(@D)
	$(CXX) $(TEST_FLAGS) -O0 $(SANITIZE_$(1)) -x c++ -c $$< -o $$@

$(NATIVE)/$(1)/server.o: tests/cuda_host/server.cpp
	@mkdir -p $$(@D)
	$(CXX) $(TEST_FLAGS) -O0 $(SANITIZE_$(1)) -c $$< -o $$@

$(NATIVE)/$(1)/cuda_host: $(NATIVE)/$(1)/server.o $(KERNELS:%=$(NATIVE)/$(1)/%.o)
	$(CXX) $(SANITIZE_$(1)) $$^ -pthread -o $$@
endef
$(foreach sanitizer,asan tsan,$(eval $(call cuda_host,$(sanitizer))))

# What ptxas says of each kernel, and beside it the PTX and the machine code.
$(NATIVE)/sm_90/%.txt: cuda/%.cu $(wildcard csrc/core/* csrc/cuda/*h) csrc/flags.mk
	@mkdir -p $(@D)
	nvcc $(NVCC_FLAGS) -Werror=all-warnings -Icsrc -arch=sm_90 -ptx $< -o $(@:.txt=.ptx)
	ptxas -arch=sm_90 --verbose $(@:.txt=.ptx) -o $(@:.txt=.cubin) 2>$@.part && mv $@.part $@

-include $(shell find $(NATIVE) -name '*.d' 2>/dev/null)
