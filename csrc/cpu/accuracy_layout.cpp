#include "cpu/accuracy_layout.h"

namespace torchclose::accuracy {
namespace {

constexpr int64_t kMaxSlices = 32768;
// Fewer elements say little, so thinner slices are joined: a vector is cut into segments.
constexpr int64_t kEnoughInSlice = 32;
constexpr int64_t kLongestSegment = 16384;

}  // namespace

Layout::Layout(std::span<const int64_t> shape) {
  for (const int64_t size : shape) {
    numel *= size;
  }
  cell_count = kWholeCells + sample_count(numel);
  const int64_t in_segment =
      larger(smaller(numel / 16, kEnoughInSlice), smaller(numel / 1024, kLongestSegment));
  const auto add = [&](int64_t dim, int64_t size) {
    const int64_t each = numel / size;
    Family family{dim, size, cell_count, size, 0};
    while (family.count > kMaxSlices ||
           (each < kEnoughInSlice && each << family.shift < in_segment)) {
      family.count = ((size - 1) >> ++family.shift) + 1;
    }
    families.push_back(family);
    cell_count += family.count;
  };
  for (size_t dim = 0; dim < shape.size() && numel > 0; ++dim) {
    if (shape[dim] > 1) {
      add(static_cast<int64_t>(dim), shape[dim]);
    }
  }
  if (numel == 1) {
    add(-1, 1);
  }
}

}  // namespace torchclose::accuracy
