// Load: brings a tile of every operand into the form that the kernels read.
#pragma once

#include "cpu/copy.h"
#include "cpu/kernels.h"
#include "cpu/tiling.h"

namespace torchclose::cpu {

inline constexpr int64_t kMaxTileBytes = 32768;
// The most pairs in a tile where each has an atol of its own.
inline constexpr int64_t kMaxAtols = kMaxTileBytes / sizeof(double);

inline StridedShape shape_of(const Tile& tile, int64_t Offsets::*operand) {
  return {tile.columns, tile.rows, tile.column_stride.*operand, tile.row_stride.*operand};
}

// Whether the kernels get an atol for each pair. Otherwise they get one for each row of a tile, or
// without a mask and a tensor atol, one for all of it.
bool has_atol_per_pair(const Problem& problem);

// Whether no tile needs a copy of `a` or `b`, or an atol for each pair.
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
    if (a_.widen == nullptr && b_.widen == nullptr) {
      return visitor(whole, 0);
    }
    const int64_t capacity = kBatchBytes / kernels_.value_size;
    const int64_t rows = larger<int64_t>(capacity / whole.columns, 1);
    for (int64_t row = 0; row < whole.rows; row += rows) {
      for (int64_t column = 0; column < whole.columns; column += capacity) {
        const int64_t start = row * whole.columns + column;
        Batch batch = whole;
        batch.columns = smaller(capacity, whole.columns - column);
        batch.rows = smaller(rows, whole.rows - row);
        batch.atols += per_pair_ ? start : row;
        batch.a = a_.values(start, batch.count());
        batch.b = b_.values(start, batch.count());
        if (!visitor(batch, start)) {
          return false;
        }
      }
    }
    return true;
  }

 private:
  static constexpr int64_t kBatchBytes = 4096;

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
    Side(const Operand& operand, Kernels::Widen widen) : Source(operand), widen(widen) {}

    const void* values(int64_t start, int64_t count);

    const Kernels::Widen widen;
    alignas(64) char widened[kBatchBytes];
  };

  // These two leave the elements in the operands' own dtypes.
  Batch under_scalar_atol() const;
  Batch whole_tile();

  void read_atols();

  Side a_, b_;
  Source mask_, atol_;
  const Tolerance& tolerance_;
  const Kernels& kernels_;
  const bool is_plain_, per_pair_;
  Tile tile_{};
  int tiles_to_leave_unscreened_ = 0;
  Tile atols_tile_{};  // what atols_ and survey_ were read from
  AtolSurvey survey_{};
  alignas(64) double atols_[kMaxAtols];
};

}  // namespace torchclose::cpu
