// Turns the arguments of the private operator _profile into a ProfileProblem and its outputs.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <tuple>

#include "core/profile.h"

namespace torchclose {

// The cells, the notable elements, and the histogram.
using Profile = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
using ProfileInputs = std::array<std::optional<at::Tensor>, kInputs>;
// Not called for an empty window.
using FillProfile = void (*)(const ProfileProblem& problem, at::Device device,
                             ProfileTarget target);

// `inputs` are in the order of Input, on one device. The first four have one shape, and a part of
// it is read: `window` has start, count, step, origin, bin width and bin count for each dimension.
// The origin is the part's position in a box that ranks share; factor and offset broadcast to that
// box. `grid` is empty, or has for two axes base, width, count, and a weight for each dimension.
Profile profile(FillProfile fill, const ProfileInputs& inputs, Tolerance tolerance,
                at::IntArrayRef window, at::IntArrayRef grid, at::ArrayRef<double> levels,
                Detail detail);

template <FillProfile fill>
Profile profile_kernel(const at::Tensor& a, const at::Tensor& b, double rtol, double atol,
                       bool equal_nan, bool symmetric, const std::optional<at::Tensor>& mask,
                       const std::optional<at::Tensor>& atol_tensor,
                       const std::optional<at::Tensor>& factor,
                       const std::optional<at::Tensor>& offset, at::IntArrayRef window,
                       at::IntArrayRef grid, at::ArrayRef<double> levels, bool sums, bool notable,
                       bool picture) {
  return profile(fill, {a, b, mask, atol_tensor, factor, offset},
                 {rtol + 0.0, atol + 0.0, equal_nan, symmetric}, window, grid, levels,
                 {sums, notable, picture});
}

}  // namespace torchclose
