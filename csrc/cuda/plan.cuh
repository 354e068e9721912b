// Chooses the walk and the grid for a problem.
#pragma once

#include "cuda/dense.cuh"
#include "cuda/folds.h"
#include "cuda/strided.cuh"

namespace torchclose::cuda {

struct Launch {
  int blocks;
  bool is_first;
  bool is_only;
};

// Enqueues the kernels that fold a problem. Each goes through `hook(launch, start)`, which calls
// `start` with the fold's arguments and may enqueue work of its own around it.
template <class Fold, class Hook>
class Planner {
 public:
  Planner(const Problem& problem, const Gpu& gpu, Hook hook)
      : problem_(problem), gpu_(gpu), hook_(hook) {}

  void run() const {
    const Operand& a = problem_.a;
    const Operand& b = problem_.b;
    if (is_plain(a) && is_plain(b)) {
      const bool is_common = visit_common_pair(a.dtype, b.dtype, [&]<class A, class B>(A, B) {
        if (!try_dense<A, B>()) {
          run_strided<ArithmeticOf<A, B>, TypedSource<A>, TypedSource<B>>();
        }
      });
      if (is_common || try_dense_of_one_dtype()) {
        return;
      }
    }
    visit_arithmetic(a.dtype, b.dtype,
                     [&]<class Value>(Value) { run_strided<Value, AnySource, AnySource>(); });
  }

 private:
  static bool is_plain(const Operand& operand) {
    return !operand.is_lazy_view() && !operand.is_host_scalar;
  }

  static bool is_aligned(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % 16 == 0;
  }

  int blocks_for(int64_t numel, int64_t elements_per_thread) const {
    const int64_t steps = divide_up(numel, elements_per_thread * gpu_.threads);
    return steps <= kMaxStepsAlone ? 1 : static_cast<int>(smaller<int64_t>(steps, gpu_.max_blocks));
  }

  template <class A, class B>
  bool try_dense() const {
    const Dim& dim = problem_.dims[0];
    if (problem_.ndim > 1 || dim.stride.a != 1 || dim.stride.b != 1 || dim.stride.out > 1) {
      return false;
    }
    Dense<A, B> dense{static_cast<const A*>(problem_.a.data),
                      static_cast<const B*>(problem_.b.data), dim.size, 0};
    // Operands that are shifted against each other never align together.
    while (!is_aligned(dense.a + dense.head) || !is_aligned(dense.b + dense.head)) {
      if (++dense.head == smaller<int64_t>(kPackCount<A, B>, dim.size)) {
        return false;
      }
    }
    const int blocks = blocks_for(dim.size, kPackCount<A, B> * Fold::kLoads);
    hook_(Launch{blocks, true, true}, [&](typename Fold::Arguments arguments) {
      launch(walk_dense<Fold, A, B>, blocks, gpu_.threads, gpu_.stream, dense, arguments);
    });
    return true;
  }

  bool try_dense_of_one_dtype() const {
    if constexpr (Fold::kHasKernelPerDtype) {
      return problem_.a.dtype == problem_.b.dtype &&
             visit_dtype(problem_.a.dtype, [&]<class A>(A) { return try_dense<A, A>(); });
    } else {
      return false;
    }
  }

  template <class Value, class SourceA, class SourceB>
  void run_strided() const {
    bool is_first = true;
    for_each_piece(problem_, gpu_.max_piece, {}, [&](const Piece& piece) {
      const int blocks = blocks_for(piece.numel, kStridedLoads);
      const Launch shape{blocks, is_first, piece.numel == problem_.numel()};
      hook_(shape, [&](typename Fold::Arguments arguments) {
        launch(walk_strided<Fold, Value, SourceA, SourceB>, blocks, gpu_.threads, gpu_.stream,
               piece, SourceA::of(problem_.a, piece.origin.a),
               SourceB::of(problem_.b, piece.origin.b), arguments);
      });
      is_first = false;
    });
  }

  const Problem& problem_;
  const Gpu& gpu_;
  Hook hook_;
};

// The problem must not be empty.
template <class Fold, class Hook>
void for_each_launch(const Problem& problem, const Gpu& gpu, Hook hook) {
  Planner<Fold, Hook>(problem, gpu, hook).run();
}

}  // namespace torchclose::cuda
