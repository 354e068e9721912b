// Load: brings a tile of every operand into the form that the kernels read.
#pragma once

#include "cpu/copy.h"
#include "cpu/kernels.h"
#include "cpu/tiling.h"

namespace torchclose::cpu {

inline constexpr int64_t kMaxTileBytes = 32768;

inline StridedShape shape_of(const Tile& tile, int64_t Offsets::*operand) {
  return {tile.columns, tile.rows, tile.column_stride.*operand, tile.row_stride.*operand};
}

// Whether the kernels get an atol for each pair. Otherwise they get one for each row of a tile, or
// without a mask and a tensor atol, one for all of it.
bool has_atol_per_pair(const Problem& problem);

// Whether no tile needs `a` or `b` gathered.
bool is_read_in_place(const Problem& problem);

// One thread's buffers. They are used only for what cannot be read in place.
class Reader {
 public:
  Reader(const Problem& problem, const Kernels& kernels);

  void move_to(const Tile& tile);

  // True only if the whole tile is close; false decides nothing.
  bool is_plainly_close();

  // How many of the tile's pairs the mask leaves out.
  int64_t left_out();

  // Calls visitor(batch, start) on runs of the tile's values until it returns false; returns
  // whether it never did.
  template <class Visitor>
  bool for_each_batch(Visitor visitor) {
    const Batch whole = whole_tile();
    if (a_.widen == nullptr && b_.widen == nullptr && whole.mask == nullptr) {
      return visitor(whole, 0);
    }
    const int64_t capacity = kBatchBytes / larger(a_.value_size, b_.value_size);
    const int64_t rows = larger<int64_t>(capacity / whole.columns, 1);
    for (int64_t row = 0; row < whole.rows; row += rows) {
      for (int64_t column = 0; column < whole.columns; column += capacity) {
        const int64_t start = row * whole.columns + column;
        if (!visitor(part_of(whole, start, smaller(capacity, whole.columns - column),
                             smaller(rows, whole.rows - row)),
                     start)) {
          return false;
        }
      }
    }
    return true;
  }

 private:
  static constexpr int64_t kBatchBytes = 8192;

  struct Source {
    explicit Source(const Operand& operand) : operand(operand), size(element_size(operand.dtype)) {}

    void move_to(const Tile& tile, int64_t Offsets::*member);
    void prefetch_beyond(const Tile& tile, int64_t Offsets::*member) const;

    const Operand& operand;
    const int64_t size;
    const char* elements = nullptr;  // adjacent, and in the operand's dtype
    alignas(64) char gathered[kMaxTileBytes];
  };

  struct Side : Source {
    Side(const Operand& operand, Kernels::Widen widen, int64_t widened_size)
        : Source(operand), widen(widen), value_size(widen == nullptr ? size : widened_size) {}

    const char* values(int64_t start, int64_t count);
    uintptr_t lead(const void* values, int64_t start, int64_t count) const;

    const Kernels::Widen widen;
    const int64_t value_size;  // of what the kernels read
    alignas(64) char widened[kBatchBytes];
    alignas(64) char selected[kBatchBytes];
  };

  // These two leave the elements in the operands' own dtypes.
  Batch under_scalar_atol() const;
  Batch whole_tile();

  Batch part_of(const Batch& whole, int64_t start, int64_t columns, int64_t rows);

  void read_mask_and_atols();

  // Null if there is none.
  const Bool* mask() const { return reinterpret_cast<const Bool*>(mask_.elements); }

  Side a_, b_;
  Source mask_, atol_;
  const Tolerance& tolerance_;
  const Kernels& kernels_;
  const bool is_plain_, by_pair_, mask_streams_, atol_streams_;
  Tile tile_{};
  int tiles_to_leave_unscreened_ = 0;
  Tile last_read_{};      // what the next two were read from
  int64_t selected_ = 0;  // pairs, or without by_pair_, rows
  Atols atols_;
};

}  // namespace torchclose::cpu
