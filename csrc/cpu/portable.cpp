// The vector code on 16-byte vectors, with the generic primitives.
#include "cpu/accuracy_kernels.h"
#include "cpu/kernels.h"
#include "cpu/profile_kernels.h"

namespace torchclose::cpu::portable {

using Floats [[gnu::vector_size(16)]] = float;
using Doubles [[gnu::vector_size(16)]] = double;

#include "cpu/vector/generic_primitives.h"
// The body needs the primitives.
#include "cpu/vector/body.h"

}  // namespace torchclose::cpu::portable
