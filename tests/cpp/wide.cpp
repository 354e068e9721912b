// The vector code at AVX-512's width on generic primitives, so that any processor can run it.
#include "cpu/accuracy_kernels.h"
#include "cpu/kernels.h"
#include "cpu/profile_kernels.h"

namespace torchclose::cpu::wide {

using Floats [[gnu::vector_size(64)]] = float;
using Doubles [[gnu::vector_size(64)]] = double;

#include "cpu/vector/generic_primitives.h"
// The body needs the primitives.
#include "cpu/vector/body.h"

}  // namespace torchclose::cpu::wide
