// One comparison, as the kernels of every backend receive it.
#pragma once

#include "core/rule.h"

namespace torchclose {

struct Operand {
  const void* data;
  DType dtype;
  bool conjugate = false;
  bool negate = false;
  // A single value in host memory, beside an operand on a device.
  bool is_host_scalar = false;

  bool is_given() const { return data != nullptr; }
  bool is_lazy_view() const { return conjugate || negate; }
};

// One number for each operand, in elements. `out` addresses the result of isclose, and is the
// row-major position in the broadcast shape for compare. An operand that is not given has zeros.
struct Offsets {
  int64_t a, b, out;
  int64_t mask = 0, atol = 0;

  Offsets advanced(Offsets stride, int64_t steps) const {
    return {a + stride.a * steps, b + stride.b * steps, out + stride.out * steps,
            mask + stride.mask * steps, atol + stride.atol * steps};
  }
};

struct Dim {
  int64_t size;
  Offsets stride;
};

// Dimensions of size 1 are left out, so an int64 count of elements needs fewer than this.
inline constexpr int kMaxDims = 64;

struct Problem {
  Operand a, b;
  Tolerance tolerance;
  int ndim;            // at least 1
  Dim dims[kMaxDims];  // innermost first
  // Bool, if given. Where it is false, no other operand counts, whatever it holds.
  Operand mask{};
  // Of a real floating-point dtype, if given. Each entry replaces tolerance.atol for its pair.
  Operand atol{};
  // How often each pair occurs along dimensions that were left out because nothing varies there.
  int64_t repeats = 1;

  bool has_mask_or_atol() const { return mask.is_given() || atol.is_given(); }

  int64_t numel() const {
    int64_t count = 1;
    for (int d = 0; d < ndim; ++d) {
      count *= dims[d].size;
    }
    return count;
  }
};

}  // namespace torchclose
