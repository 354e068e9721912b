// How the threads of a grid share one pass of the profile. Each follows a strip of elements along
// the dimension that stays longest in one cell, and adds to memory only when it leaves the cell.
#pragma once

#include <algorithm>
#include <bit>

#include "core/profile.h"
#include "cuda/tuning.h"

namespace torchclose::cuda {

// A place in every input and in the grid, or a step from one place to the next.
struct Cursor {
  int64_t offsets[kInputs];
  int64_t index;
  int64_t bins[2];  // before the division by their widths

  TORCHCLOSE_INLINE void advance(const ProfileDim& dim, int64_t steps) {
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      offsets[input] += steps * dim.strides[input];
    }
    index += steps * dim.index_stride;
    bins[0] += steps * dim.weights[0];
    bins[1] += steps * dim.weights[1];
  }
};

struct Strip {
  Cursor first;
  int length;
};

struct Strips {
  int along;           // the dimension
  int64_t interleave;  // so many strips share a stretch of it, element by element
  int64_t longest, abreast, count;
  Cursor step;

  static Strips of(const ProfileProblem& problem, int64_t threads) {
    int64_t numel = 1;
    for (int d = 0; d < problem.ndim; ++d) {
      numel *= problem.dims[d].size;
    }
    Strips strips{};
    strips.longest = std::clamp(numel / threads, kShortestStrip, kLongestStrip);
    // The densest dimension comes last, since a warp's loads are adjacent if it runs across that.
    for (int64_t turn = 1, best = -1; turn <= problem.ndim; ++turn) {
      const auto d = static_cast<int>(turn % problem.ndim);
      const int64_t stay = stay_along(problem, problem.dims[d]);
      const int64_t interleave = d == 0 ? std::clamp<int64_t>(stay / kShortestStrip, 1, kWarp) : 1;
      if (const int64_t run = smaller(stay / interleave, strips.longest); run > best) {
        best = run;
        strips.along = d;
        strips.interleave = interleave;
      }
    }
    const ProfileDim& dim = problem.dims[strips.along];
    strips.abreast = divide_up(dim.size, strips.interleave * strips.longest) * strips.interleave;
    strips.count = numel / dim.size * strips.abreast;
    strips.step.advance(dim, strips.interleave);
    return strips;
  }

  TORCHCLOSE_INLINE Strip locate(const ProfileProblem& problem, int64_t number) const {
    Strip strip{{{}, problem.first_index, {problem.grid[0].base, problem.grid[1].base}}, 0};
#pragma unroll 1
    for (int d = 0; d < problem.ndim; ++d) {
      const ProfileDim& dim = problem.dims[d];
      const int64_t size = d == along ? abreast : dim.size;
      int64_t position = number % size;
      number /= size;
      if (d == along) {
        const int64_t lane = position % interleave;
        position = (position - lane) * longest + lane;
        // 0 for the strips of a last stretch that is shorter than the interleave.
        strip.length =
            static_cast<int>(smaller(divide_up(dim.size - position, interleave), longest));
      }
      strip.first.advance(dim, position);
    }
    return strip;
  }

 private:
  static constexpr int64_t kWarp = 32;

  // How many steps one cell lasts.
  static int64_t stay_along(const ProfileProblem& problem, const ProfileDim& dim) {
    int64_t stay = dim.size;
    for (int axis = 0; axis < 2; ++axis) {
      if (dim.weights[axis] != 0) {
        stay = smaller(stay, problem.grid[axis].width / std::abs(dim.weights[axis]));
      }
    }
    return stay;
  }
};

}  // namespace torchclose::cuda
