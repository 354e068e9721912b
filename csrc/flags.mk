# Read by setup.py and by the Makefile, so that the tests check what is shipped.
# The rule rounds every step, so neither compiler may fuse a multiply with an add.
# GCC 12 warns of uninitialized values in its own AVX-512 header. Clang has no such warning.
CXX_FLAGS = -std=c++20 -O3 -ffp-contract=off -fno-math-errno -Wno-unknown-warning-option -Wno-maybe-uninitialized
NVCC_FLAGS = -std=c++20 -O3 --fmad=false
