// Load: brings a tile of both operands into the form that the kernels read.
#pragma once

#include "cpu/copy.h"
#include "cpu/kernels.h"
#include "cpu/tiling.h"

namespace torchclose::cpu {

inline constexpr int64_t kMaxTileBytes = 32768;

inline StridedShape shape_of(const Tile& tile, int64_t Offsets::*operand) {
  return {tile.columns, tile.rows, tile.column_stride.*operand, tile.row_stride.*operand};
}

// One thread's buffers. They are used only for what cannot be read in place.
class Reader {
 public:
  Reader(const Problem& problem, const Kernels& kernels);

  void move_to(const Tile& tile);

  // True only if the whole tile is close; false decides nothing.
  bool is_plainly_close();

  // Calls visitor(a, b, start, count) on runs of the tile's values until it returns false;
  // returns whether it never did.
  template <class Visitor>
  bool for_each_batch(Visitor visitor) {
    const bool widens = a_.widen != nullptr || b_.widen != nullptr;
    const int64_t batch = widens ? kBatchBytes / kernels_.value_size : count_;
    for (int64_t start = 0; start < count_; start += batch) {
      const int64_t count = smaller(batch, count_ - start);
      if (!visitor(a_.values(start, count), b_.values(start, count), start, count)) {
        return false;
      }
    }
    return true;
  }

 private:
  static constexpr int64_t kBatchBytes = 4096;

  struct Side {
    Side(const Operand& operand, Kernels::Widen widen)
        : operand(operand), widen(widen), size(element_size(operand.dtype)) {}

    void move_to(const Tile& tile, int64_t Offsets::*member);
    const void* values(int64_t start, int64_t count);

    const Operand& operand;
    const Kernels::Widen widen;
    const int64_t size;
    const char* elements = nullptr;  // adjacent, and in the operand's dtype
    alignas(64) char gathered[kMaxTileBytes];
    alignas(64) char widened[kBatchBytes];
  };

  Side a_, b_;
  const Tolerance& tolerance_;
  const Kernels& kernels_;
  int64_t count_ = 0;
  int tiles_to_leave_unscreened_ = 0;
};

}  // namespace torchclose::cpu
