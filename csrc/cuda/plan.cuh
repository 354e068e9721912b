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

// PyTorch computes next to nothing in these on CUDA, so they do not earn dense kernels.
constexpr bool is_seldom_used(DType dtype) {
  return dtype == DType::Float8_e4m3fnuz || dtype == DType::Float8_e5m2fnuz ||
         dtype == DType::Float8_e8m0fnu || dtype == DType::ComplexHalf || dtype == DType::UInt16 ||
         dtype == DType::UInt32 || dtype == DType::UInt64;
}

// Enqueues the kernels that fold a problem. Each goes through `hook(launch, start)`, which calls
// `start` with the fold's arguments and may enqueue work of its own around it.
template <template <class> class Fold, class Hook>
class Planner {
 public:
  Planner(const Problem& problem, const Gpu& gpu, Hook hook)
      : problem_(problem), gpu_(gpu), hook_(hook) {}

  void run() const {
    if (!try_dense()) {
      run_in_first_that_fits<float, int32_t, int64_t, double, ComplexOf<float>, Complex>();
    }
  }

 private:
  // They are the same for every lane.
  using Arguments = typename Fold<float>::Arguments;

  static bool is_plain(const Operand& operand) {
    return !operand.is_lazy_view() && !operand.is_host_scalar;
  }

  static bool is_aligned(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % 16 == 0;
  }

  static uintptr_t address_in_elements(const AnySource& source) {
    return reinterpret_cast<uintptr_t>(source.data) / larger(source.size, 1);
  }

  int blocks_for(int64_t steps) const {
    return steps <= kMaxStepsAlone ? 1 : static_cast<int>(smaller<int64_t>(steps, gpu_.max_blocks));
  }

  bool try_dense() const {
    const Dim& dim = problem_.dims[0];
    if (problem_.ndim > 1 || dim.stride.a != 1 || dim.stride.b != 1 || dim.stride.out > 1 ||
        !is_plain(problem_.a) || !is_plain(problem_.b) || problem_.has_mask_or_atol()) {
      return false;
    }
    if constexpr (Fold<float>::kHasKernelPerDtype) {
      if (problem_.a.dtype == problem_.b.dtype) {
        return visit_dtype(problem_.a.dtype, [&]<class A>(A) {
          if constexpr (is_seldom_used(dtype_of(A{}))) {
            return false;
          } else {
            return try_dense_of<A, A>();
          }
        });
      }
    }
    bool has_run = false;
    visit_common_pair(problem_.a.dtype, problem_.b.dtype,
                      [&]<class A, class B>(A, B) { has_run = try_dense_of<A, B>(); });
    return has_run;
  }

  template <class A, class B>
  bool try_dense_of() const {
    Dense<A, B> dense{static_cast<const A*>(problem_.a.data),
                      static_cast<const B*>(problem_.b.data), problem_.dims[0].size, 0};
    // Operands that are shifted against each other never align together.
    while (!is_aligned(dense.a + dense.head) || !is_aligned(dense.b + dense.head)) {
      if (++dense.head == smaller<int64_t>(kPackCount<A, B>, dense.numel)) {
        return false;
      }
    }
    const int blocks =
        blocks_for(divide_up(dense.numel, int64_t{gpu_.threads} * kPackCount<A, B> * kDenseLoads));
    hook_(Launch{blocks, true, true}, [&](Arguments arguments) {
      launch(walk_dense<Fold<LaneOf<A, B>>, A, B>, blocks, gpu_.threads, gpu_.stream, dense,
             arguments);
    });
    return true;
  }

  // The last lane holds any dtype.
  template <class Lane, class... Wider>
  void run_in_first_that_fits() const {
    if constexpr (sizeof...(Wider) > 0) {
      if (!fits_lane<Lane>(problem_.a.dtype) || !fits_lane<Lane>(problem_.b.dtype)) {
        return run_in_first_that_fits<Wider...>();
      }
    }
    run_strided(walk_strided<Fold<Lane>, Lane>, kAnyPackCount<Lane>);
  }

  void run_strided(void (*kernel)(Strided, Arguments), int pack) const {
    bool is_first = true;
    for_each_piece(problem_, gpu_.max_piece, {}, [&](const Piece& piece) {
      const auto a = PackSource::of(problem_.a, piece.origin.a);
      const auto b = PackSource::of(problem_.b, piece.origin.b);
      const Strided walk{as_rows(piece, pack, gpu_.threads, address_in_elements(a.any),
                                 address_in_elements(b.any)),
                         a,
                         b,
                         AnySource::of(problem_.mask, piece.origin.mask),
                         AnySource::of(problem_.atol, piece.origin.atol),
                         problem_.mask.is_given(),
                         problem_.atol.is_given()};
      const int blocks = blocks_for(walk.rows.shares);
      hook_(Launch{blocks, is_first, piece.numel == problem_.numel()}, [&](Arguments arguments) {
        launch(kernel, blocks, gpu_.threads, gpu_.stream, walk, arguments);
      });
      is_first = false;
    });
  }

  const Problem& problem_;
  const Gpu& gpu_;
  Hook hook_;
};

// The problem must not be empty.
template <template <class> class Fold, class Hook>
void for_each_launch(const Problem& problem, const Gpu& gpu, Hook hook) {
  Planner<Fold, Hook>(problem, gpu, hook).run();
}

}  // namespace torchclose::cuda
