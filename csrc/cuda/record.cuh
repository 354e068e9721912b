// The fold of compare. A pack that can raise none of its block's maxima only adds to the sums and
// counts. Any other goes through Record::add, and the block's ceilings soon rise to it.
#pragma once

#include "cuda/block.cuh"
#include "cuda/ceilings.cuh"

namespace torchclose::cuda {

struct RecordArguments {
  ScreenTolerance tolerance;
  Lattice lattice;
  Tolerance least;  // with the least atol of any pair
  Record* per_block;
};

template <class Value>
TORCHCLOSE_RARE void add_by_rule(Record* record, Value a, Value b, double atol, int64_t index,
                                 const RecordArguments* arguments) {
  record->add(a, b, index, arguments->tolerance.exact, arguments->lattice, atol);
}

template <class Value>
TORCHCLOSE_RARE void add_equal_pair(Record* record, Value value) {
  add_product<Value>(record->a_squares, value, value);
  add_product<Value>(record->b_squares, value, value);
  add_product<Value>(record->products, value, value);
}

// The sums of a few packs, short enough for T's precision.
template <class T>
struct Sums {
  T error_squares, a_squares, b_squares, products;
  T mismatches;  // counting in floating point takes an instruction less

  __device__ __forceinline__ void add(const Sums& other) {
    error_squares += other.error_squares;
    a_squares += other.a_squares;
    b_squares += other.b_squares;
    products += other.products;
    mismatches += other.mismatches;
  }
};

template <class T>
TORCHCLOSE_RARE void add_sums(Record* record, Sums<T> sums, int left_out) {
  record->error_squares = record->error_squares + Sum{sums.error_squares, 0};
  record->a_squares = record->a_squares + Sum{sums.a_squares, 0};
  record->b_squares = record->b_squares + Sum{sums.b_squares, 0};
  record->products = record->products + Sum{sums.products, 0};
  record->mismatches += static_cast<int64_t>(sums.mismatches);
  record->left_out += left_out;
}

template <class Lane>
class RecordFold {
 public:
  using Arguments = RecordArguments;
  using T = Scalar<Lane>;
  static constexpr int kDenseResidentBlocks = kResidentBlocks;
  static constexpr int kStridedResidentBlocks = sizeof(Lane) > 4 ? 1 : kResidentBlocks;
  static constexpr bool kHasKernelPerDtype = false;  // each is large, and slow to compile
  // Under the ceilings of an empty record, every pack of a block's first step would be declined.
  static constexpr bool kTakesSample = true;

  const Screen<Lane> screen;

  __device__ explicit RecordFold(const Arguments& arguments)
      : screen(arguments.tolerance), arguments_(arguments) {
    *own() = Record::empty();
  }

  // Maxima rise most at first, so the block also meets after 1, 2 and 4 steps.
  __device__ __forceinline__ bool proceed(int step) {
    if ((step & smaller(step - 1, kStepsPerMeeting - 1)) == 0) {
      flush();
      if (__syncthreads_or(has_added_) != 0) {
        raise_ceilings();
      }
    }
    return true;
  }

  template <int kCount>
  __device__ __forceinline__ bool try_add(const Pairs<Lane, kCount>& pairs) {
    // A tie for the worst pair goes to the lower index.
    const bool may_tie = pairs.out > ceilings_.worst_index;
    const auto used = may_tie ? ceilings_.used : RatioCeiling<Lane>{ceilings_.less_used, 0};
    // Where a bound overflows, the rule measures the pair again in double.
    bool admitted = screen.applies_to(pairs) & (screen.atol() < kGreatestAtol) &
                    (may_tie | (ceilings_.less_used > 0));
    Sums<T> sums{};
    Bits<T> a_bits = 0;
    Bits<T> b_bits = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Estimate<T> gap = screen.estimate(pairs.a[i], pairs.b[i]);
      const T error = gap.error.high;
      const Bracket<T> limit = screen.limit(gap.scale, pairs.atol[i]);
      const bool misses = error > limit.low;
      if constexpr (!kIsExact<Lane>) {
        admitted &= !misses | (gap.error.low > limit.high);
      }
      admitted &= error <= ceilings_.error;
      bool spares_required = error <= screen.limit(gap.scale, ceilings_.required_atol).low;
      bool spares_used = used.admits(error, limit.low);
      bool spares_relative = ceilings_.relative.admits(error, gap.scale.low);
      if constexpr (kIsWhole<Lane>) {
        spares_required |= ceilings_.required_tie.covers(error, gap.scale.low);
        spares_used |= may_tie & ceilings_.used_tie.covers(error, gap.scale.low);
        spares_relative |= ceilings_.relative_tie.covers(error, gap.scale.low);
      }
      admitted &= spares_required & spares_used & spares_relative;
      sums.mismatches += misses ? T{1} : T{0};
      sums.error_squares = std::fma(gap.error.value, gap.error.value, sums.error_squares);
      visit_lane_parts(pairs.a[i], pairs.b[i], [&](T x, T y) {
        sums.a_squares = std::fma(x, x, sums.a_squares);
        sums.b_squares = std::fma(y, y, sums.b_squares);
        sums.products = std::fma(x, y, sums.products);
        if constexpr (!kIsWhole<Lane>) {
          admitted &= ceilings_.admits_steps(x, y, pairs.range);
          a_bits |= to_bits(x);
          b_bits |= to_bits(y);
        }
      });
    }
    // This also shows that every value was finite.
    admitted &= sums.a_squares + sums.b_squares < kGreatestSum<T>;
    if (!kIsWhole<Lane> && pairs.range != Range::kNarrow) {
      admitted &= (sums.a_squares >= ceilings_.least_a) | (a_bits << 1 == 0);
      admitted &= (sums.b_squares >= ceilings_.least_b) | (b_bits << 1 == 0);
    }
    if (admitted) {
      sums_.add(sums);
    }
    left_out_ += count_bits(pairs.present & ~pairs.selected);
    return admitted;
  }

  template <class Value>
  __device__ __forceinline__ void add(Value a, Value b, double atol, int64_t out) {
    // The fill of an attention mask raises no maximum, unless it is the first of the worst pairs.
    if constexpr (std::is_floating_point_v<Value>) {
      if (a == b && is_valid_atol(atol)) {
        if (!is_finite(a)) {
          return;
        }
        if (out > ceilings_.worst_index) {
          return add_equal_pair(own(), a);
        }
      }
    }
    add_by_rule(own(), a, b, atol, out, &arguments_);
    has_added_ = true;
  }

  // Keeps only the maxima, which do not change when a pair is added twice.
  __device__ __forceinline__ void end_sample() {
    Record& record = *own();
    record.mismatches = record.nonfinite_mismatches = 0;
    record.error_squares = record.a_squares = record.b_squares = record.products = Sum{};
    raise_ceilings();
  }

  __device__ __forceinline__ void finish() {
    flush();
    merge_block_slots<Record>();
    if (threadIdx.x == 0) {
      arguments_.per_block[blockIdx.x] = *own();
    }
  }

 private:
  // In shared memory, since it is rarely touched and would take the registers that loads need.
  __device__ __forceinline__ static Record* own() { return block_slots<Record>() + threadIdx.x; }

  template <class Visitor>
  __device__ __forceinline__ static void visit_lane_parts(Lane a, Lane b, Visitor visitor) {
    if constexpr (std::is_integral_v<Lane>) {
      visitor(static_cast<T>(a), static_cast<T>(b));
    } else {
      visit_parts(a, b, visitor);
    }
  }

  __device__ __forceinline__ void flush() {
    add_sums(own(), sums_, left_out_);
    sums_ = {};
    left_out_ = 0;
  }

  // The first thread keeps the block's record, and the others start again.
  __device__ __forceinline__ void raise_ceilings() {
    __shared__ Ceilings<Lane> raised;
    merge_block_slots<Record>();
    if (threadIdx.x == 0) {
      raised = Ceilings<Lane>::of(*own(), arguments_.lattice, arguments_.least);
    }
    __syncthreads();
    ceilings_ = raised;
    has_added_ = false;
    if (threadIdx.x != 0) {
      *own() = Record::empty();
      own()->required_atol = ceilings_.required_atol;  // spares most pairs the search for theirs
    }
  }

  const Arguments& arguments_;
  Ceilings<Lane> ceilings_ = Ceilings<Lane>::lowest();
  Sums<T> sums_{};
  int left_out_ = 0;
  bool has_added_ = false;
};

}  // namespace torchclose::cuda
