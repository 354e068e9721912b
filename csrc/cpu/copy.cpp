#include "cpu/copy.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace torchclose::cpu {
namespace {

struct Bytes16 {
  uint64_t words[2];
};

// The buffer is read back as the operand's own type.
template <class T>
T read(const T* from) {
  T element;
  memcpy(&element, from, sizeof(T));
  return element;
}

// Short runs far apart give the hardware's prefetcher nothing to follow.
constexpr int64_t kRunsAhead = 8;

template <class T>
void prefetch_run(const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) {
    __builtin_prefetch(from + i, 0, 2);
  }
}

template <class T>
struct Block {
  static constexpr int kSide = 16 / sizeof(T);
  using Row [[gnu::vector_size(16)]] = T;

  // Alternates the lanes of the lower (0) or upper (1) halves of two rows.
  template <int kHalf, size_t... kLane>
  static Row zip(Row x, Row y, std::index_sequence<kLane...> /*lanes*/) {
#ifdef __clang__
    return __builtin_shufflevector(x, y, (kHalf * kSide / 2 + kLane / 2 + kLane % 2 * kSide)...);
#else
    return __builtin_shuffle(x, y, Row{(kHalf * kSide / 2 + kLane / 2 + kLane % 2 * kSide)...});
#endif
  }

  static void transpose(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
    Row rows[kSide];
    for (int i = 0; i < kSide; ++i) {
      memcpy(&rows[i], from + i * from_stride, sizeof(Row));
    }
#pragma GCC unroll 4
    for (int round = 1; round < kSide; round *= 2) {
      Row next[kSide];
      for (int64_t i = 0; i < kSide / 2; ++i) {
        next[2 * i] = zip<0>(rows[i], rows[i + kSide / 2], std::make_index_sequence<kSide>{});
        next[2 * i + 1] = zip<1>(rows[i], rows[i + kSide / 2], std::make_index_sequence<kSide>{});
      }
      for (int i = 0; i < kSide; ++i) {
        rows[i] = next[i];
      }
    }
    for (int i = 0; i < kSide; ++i) {
      memcpy(to + i * to_stride, &rows[i], sizeof(Row));
    }
  }
};

// The constant strides let the compiler vectorize the common slices.
template <class T>
void gather_row(const T* __restrict from, int64_t stride, int64_t count, T* __restrict to) {
  if (stride == 0) {
    std::fill_n(to, count, read(from));
  } else if (stride == 1) {
    memcpy(to, from, count * sizeof(T));
  } else if (stride == 2) {
    for (int64_t i = 0; i < count; ++i) {
      to[i] = read(from + 2 * i);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      to[i] = read(from + stride * i);
    }
  }
}

template <class T>
void gather_by_column(const T* from, StridedShape shape, T* to, int64_t to_stride) {
  for (int64_t column = 0; column < shape.columns; ++column) {
#pragma GCC unroll 4
    for (int64_t row = 0; row < shape.rows; ++row) {
      to[row * to_stride + column] =
          read(from + row * shape.row_stride + column * shape.column_stride);
    }
  }
}

template <class T>
void gather_transposed(const T* from, StridedShape shape, T* to) {
  constexpr int kSide = Block<T>::kSide;
  const int64_t stride = shape.column_stride;
  const int64_t columns = shape.columns - shape.columns % kSide;
  const int64_t rows = shape.rows - shape.rows % kSide;
  for (int64_t column = 0; column < columns; column += kSide) {
    for (int64_t next = column + kRunsAhead; next < std::min(column + kRunsAhead + kSide, columns);
         ++next) {
      prefetch_run(from + next * stride, rows);
    }
    for (int64_t row = 0; row < rows; row += kSide) {
      Block<T>::transpose(from + column * stride + row, stride, to + row * shape.columns + column,
                          shape.columns);
    }
  }
  if (rows < shape.rows) {
    gather_by_column(from + rows, {columns, shape.rows - rows, stride, 1},
                     to + rows * shape.columns, shape.columns);
  }
  if (columns < shape.columns) {
    gather_by_column(from + columns * stride, {shape.columns - columns, shape.rows, stride, 1},
                     to + columns, shape.columns);
  }
}

template <class T>
void gather_as(const void* data, StridedShape shape, void* dense) {
  constexpr int64_t kShortRow = 8;
  const T* from = static_cast<const T*>(data);
  T* to = static_cast<T*>(dense);
  const bool is_transposed =
      shape.rows > 1 && shape.row_stride > 0 && shape.row_stride < shape.column_stride;
  if constexpr (sizeof(T) <= 8) {
    if (is_transposed && shape.row_stride == 1) {
      return gather_transposed(from, shape, to);
    }
  }
  if (is_transposed || shape.columns < kShortRow) {
    return gather_by_column(from, shape, to, shape.columns);
  }
  for (int64_t row = 0; row < shape.rows; ++row) {
    if (shape.column_stride == 1 && shape.row_stride > 0 && row + kRunsAhead < shape.rows) {
      prefetch_run(from + (row + kRunsAhead) * shape.row_stride, shape.columns);
    }
    gather_row(from + row * shape.row_stride, shape.column_stride, shape.columns,
               to + row * shape.columns);
  }
}

}  // namespace

void gather(const void* from, int element_size, StridedShape shape, void* dense) {
  switch (element_size) {
    case 1:
      return gather_as<uint8_t>(from, shape, dense);
    case 2:
      return gather_as<uint16_t>(from, shape, dense);
    case 4:
      return gather_as<uint32_t>(from, shape, dense);
    case 8:
      return gather_as<uint64_t>(from, shape, dense);
    default:
      return gather_as<Bytes16>(from, shape, dense);
  }
}

void resolve_all(const Operand& operand, void* dense, int64_t count) {
  if (operand.is_lazy_view()) {
    visit_dtype(operand.dtype, [&]<class Stored>(Stored) {
      auto* stored = static_cast<Stored*>(dense);
      std::transform(stored, stored + count, stored, [view = operand](Stored x) {
        return resolve(x, view.conjugate, view.negate);
      });
    });
  }
}

void scatter(const bool* dense, StridedShape shape, bool* to) {
  for (int64_t row = 0; row < shape.rows; ++row) {
    const bool* from = dense + row * shape.columns;
    if (shape.column_stride == 1) {
      std::copy_n(from, shape.columns, to + row * shape.row_stride);
      continue;
    }
    for (int64_t column = 0; column < shape.columns; ++column) {
      to[row * shape.row_stride + column * shape.column_stride] = from[column];
    }
  }
}

}  // namespace torchclose::cpu
