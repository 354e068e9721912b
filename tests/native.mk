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

CORE_SOURCES = $(filter-out csrc/cpu/register%,$(wildcard csrc/cpu/*.cpp tests/cpp/*.cpp))
KERNELS = $(filter-out runtime,$(basename $(notdir $(wildcard csrc/cuda/*.cu))))
LISTINGS = $(KERNELS:%=$(NATIVE)/sm_90/%.txt)

.PHONY: native googletest test-aarch64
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

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
GTEST = /usr/src/googletest/googletest
test-aarch64: googletest
	@mkdir -p $(NATIVE)
	aarch64-linux-gnu-g++ $(CXX_FLAGS) -Wno-psabi -static -Icsrc -I$(GTEST) -I$(GTEST)/include \
	  $(CORE_SOURCES) $(GTEST)/src/gtest-all.cc $(GTEST)/src/gtest_main.cc -o $(NATIVE)/core_aarch64
	qemu-aarch64 $(NATIVE)/core_aarch64 --gtest_brief=1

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
