#include "cpu/folds.h"

#include <atomic>
#include <vector>

#include "cpu/copy.h"
#include "cpu/subnormals.h"
#include "cpu/tiling.h"

namespace torchclose::cpu {
namespace {

constexpr int64_t kBufferBytes = 32768;
// Buffered tiles of this size stay in the first-level cache.
constexpr int64_t kStreamingBytes = 4096;
// The tile for operands that are read in place; compare may scan it twice.
constexpr int64_t kInPlaceBytes = 16384;
// A chunk is the work that a thread takes at a time. Less does not pay for waking one.
constexpr int64_t kMinChunkBytes = 131072;
constexpr int64_t kMaxChunks = 256;

StridedShape shape_of(const Tile& tile, int64_t Offsets::*operand) {
  return {tile.columns, tile.rows, tile.column_stride.*operand, tile.row_stride.*operand};
}

// Brings one operand's part of a tile into the form that the kernels read.
class Loader {
 public:
  Loader(const Operand& operand, int64_t Offsets::*member, Kernels::Widen widen)
      : operand_(operand), member_(member), widen_(widen), size_(element_size(operand.dtype)) {}

  // The elements, adjacent and in their own dtype.
  const void* elements(const Tile& tile) {
    const void* first = static_cast<const char*>(operand_.data) + tile.origin.*member_ * size_;
    const StridedShape shape = shape_of(tile, member_);
    if (shape.is_dense() && !operand_.is_lazy_view()) {
      return first;
    }
    gather(first, size_, shape, gathered_);
    if (operand_.is_lazy_view()) {
      visit_dtype(operand_.dtype, [&]<class Stored>(Stored) {
        auto* stored = reinterpret_cast<Stored*>(gathered_);
        std::transform(stored, stored + tile.count(), stored, [view = operand_](Stored x) {
          return resolve(x, view.conjugate, view.negate);
        });
      });
    }
    return gathered_;
  }

  const void* widened(const void* elements, const Tile& tile) {
    if (widen_ == nullptr) {
      return elements;
    }
    widen_(elements, tile.count(), widened_);
    return widened_;
  }

  const void* values(const Tile& tile) { return widened(elements(tile), tile); }

 private:
  const Operand& operand_;
  int64_t Offsets::*member_;
  Kernels::Widen widen_;
  int size_;
  alignas(64) char gathered_[kBufferBytes];
  alignas(64) char widened_[kBufferBytes];
};

// Shares a problem's tiles out in chunks, whose bounds do not depend on the number of threads.
class Walk {
 public:
  Walk(const Problem& problem, const Machine& machine)
      : kernels(machine.instruction_set.kernels_for(problem.a.dtype, problem.b.dtype)),
        problem_(problem),
        machine_(machine),
        widest_(std::max(
            {element_size(problem.a.dtype), element_size(problem.b.dtype), kernels.value_size})),
        tiling_(problem, (is_in_place() ? kInPlaceBytes : kStreamingBytes) / widest_,
                kBufferBytes / widest_),
        chunks_(std::clamp<int64_t>(problem.numel() / (kMinChunkBytes / widest_), 1,
                                    smaller(kMaxChunks, tiling_.tile_count()))) {}

  int64_t chunk_count() const { return chunks_; }

  // Calls visitor(chunk, tile, loader of a, loader of b) until it returns false; returns whether
  // it never did. One thread takes a chunk's tiles, in order.
  template <class Visitor>
  bool run(Visitor visitor) const {
    std::atomic<int64_t> next_chunk = 0;
    std::atomic<bool> going = true;
    const int64_t tiles = tiling_.tile_count();
    const auto work = [&] {
      const KeepSubnormals guard;
      Loader a(problem_.a, &Offsets::a, kernels.widen_a);
      Loader b(problem_.b, &Offsets::b, kernels.widen_b);
      const auto first_tile = [&](int64_t chunk) {
        return tiles / chunks_ * chunk + smaller(chunk, tiles % chunks_);
      };
      for (int64_t chunk = next_chunk++; chunk < chunks_; chunk = next_chunk++) {
        if (!tiling_.for_each(first_tile(chunk), first_tile(chunk + 1), [&](const Tile& tile) {
              return going.load(std::memory_order_relaxed) && visitor(chunk, tile, a, b);
            })) {
          going = false;
          return;
        }
      }
    };
    if (chunks_ == 1) {
      work();
    } else {
      machine_.run_on_threads(chunks_, work);
    }
    return going;
  }

  const Kernels kernels;

 private:
  bool is_in_place() const {
    const Offsets stride = problem_.dims[0].stride;
    return kernels.widen_a == nullptr && kernels.widen_b == nullptr && problem_.ndim == 1 &&
           stride.a == 1 && stride.b == 1;
  }

  const Problem& problem_;
  const Machine& machine_;
  int64_t widest_;
  Tiling tiling_;
  int64_t chunks_;
};

// Integers are mostly expected to be identical, and identical bytes need no widening.
bool are_identical_integers(const Problem& problem, const void* a, const void* b, int64_t count) {
  return problem.a.dtype == problem.b.dtype && is_integer(problem.a.dtype) &&
         memcmp(a, b, count * element_size(problem.a.dtype)) == 0;
}

}  // namespace

bool all_close(const Problem& problem, const Machine& machine) {
  if (problem.numel() == 0) {
    return true;
  }
  const Walk walk(problem, machine);
  return walk.run([&](int64_t /*chunk*/, const Tile& tile, Loader& a, Loader& b) {
    const void* x = a.elements(tile);
    const void* y = b.elements(tile);
    return are_identical_integers(problem, x, y, tile.count()) ||
           walk.kernels.all_close(a.widened(x, tile), b.widened(y, tile), tile.count(),
                                  problem.tolerance);
  });
}

void write_mask(const Problem& problem, const Machine& machine, bool* mask) {
  if (problem.numel() == 0) {
    return;
  }
  const Walk walk(problem, machine);
  walk.run([&](int64_t /*chunk*/, const Tile& tile, Loader& a, Loader& b) {
    bool buffer[kBufferBytes / 2];  // no kernel reads values of under two bytes
    bool* first = mask + tile.origin.out;
    const StridedShape shape = shape_of(tile, &Offsets::out);
    walk.kernels.write_mask(a.values(tile), b.values(tile), tile.count(), problem.tolerance,
                            shape.is_dense() ? first : buffer);
    if (!shape.is_dense()) {
      scatter(buffer, shape, first);
    }
    return true;
  });
}

Record make_record(const Problem& problem, const Machine& machine) {
  Record total = Record::empty();
  if (problem.numel() == 0) {
    return total;
  }
  const KeepSubnormals guard;
  const Walk walk(problem, machine);
  const Grid grid = coarser_grid(problem.a.dtype, problem.b.dtype);
  struct alignas(64) ChunkRecord {
    Record record = Record::empty();
  };
  std::vector<ChunkRecord> chunks(walk.chunk_count());
  walk.run([&](int64_t chunk, const Tile& tile, Loader& a, Loader& b) {
    const Positions positions{tile.origin.out, tile.columns, tile.column_stride.out,
                              tile.row_stride.out};
    walk.kernels.add_to_record(a.values(tile), b.values(tile), tile.count(), problem.tolerance,
                               grid, positions, chunks[chunk].record);
    return true;
  });
  for (const ChunkRecord& chunk : chunks) {
    total.merge(chunk.record);
  }
  return total;
}

}  // namespace torchclose::cpu
