#include "cpu/folds.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/reader.h"
#include "cpu/subnormals.h"

namespace torchclose::cpu {
namespace {

// A tile that is copied or read twice stays in the first-level cache.
constexpr int64_t kTileBytes = 8192;
// A chunk is the work that a thread takes at a time. Less does not pay for waking one.
constexpr int64_t kMinChunkBytes = 131072;
constexpr int64_t kMaxChunks = 256;

enum class Passes { kOne, kSeveral };

// Memory stands idle between two tiles, so those that only stream through are as large as can be.
Tiling tiling_for(const Problem& problem, int64_t widest, Passes passes) {
  const bool has_atols = has_atol_per_pair(problem);
  const int64_t most = smaller(kMaxTileBytes / widest, has_atols ? Atols::kCapacity : INT64_MAX);
  const bool streams = passes == Passes::kOne && is_read_in_place(problem);
  return {problem, streams ? most : smaller(kTileBytes / widest, most), most};
}

// It is too large for a small stack, and to allocate it for each call would slow the small ones.
Reader& reader_for(const Problem& problem, const Kernels& kernels) {
  thread_local const auto of_thread = std::make_unique<std::optional<Reader>>();
  // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDelete): it takes a thread_local for a local
  return of_thread->emplace(problem, kernels);
}

// Shares a problem's tiles out in chunks, whose bounds do not depend on the number of threads.
class Walk {
 public:
  Walk(const Problem& problem, const Machine& machine, Passes passes)
      : kernels(machine.instruction_set.kernels_for(problem.a.dtype, problem.b.dtype)),
        folds(has_atol_per_pair(problem) ? kernels.per_pair : kernels.per_row),
        problem_(problem),
        machine_(machine),
        widest_(larger(element_size(problem.a.dtype), element_size(problem.b.dtype))),
        tiling_(tiling_for(problem, widest_, passes)),
        chunks_(std::clamp<int64_t>(problem.numel() / (kMinChunkBytes / widest_), 1,
                                    smaller(kMaxChunks, tiling_.tile_count()))) {}

  int64_t chunk_count() const { return chunks_; }

  // Calls visitor(chunk, tile, reader at that tile) until it returns false; returns whether
  // it never did. One thread takes a chunk's tiles, in order, with its own copy of the visitor.
  template <class Visitor>
  bool run(const Visitor& prototype) const {
    std::atomic<int64_t> next_chunk = 0;
    std::atomic<bool> going = true;
    const int64_t tiles = tiling_.tile_count();
    const auto work = [&] {
      const KeepSubnormals guard;
      Visitor visitor = prototype;
      Reader& reader = reader_for(problem_, kernels);
      const auto first_tile = [&](int64_t chunk) {
        return tiles / chunks_ * chunk + smaller(chunk, tiles % chunks_);
      };
      for (int64_t chunk = next_chunk++; chunk < chunks_; chunk = next_chunk++) {
        if (!tiling_.for_each(first_tile(chunk), first_tile(chunk + 1), [&](const Tile& tile) {
              reader.move_to(tile);
              return going.load(std::memory_order_relaxed) && visitor(chunk, tile, reader);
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
  const Kernels::Folds folds;

 private:
  const Problem& problem_;
  const Machine& machine_;
  int64_t widest_;
  Tiling tiling_;
  int64_t chunks_;
};

// A tile is read again only if it may raise a maximum, so a chunk starts from those that its thread
// has found. Merging them twice changes nothing.
Record maxima_of(const Record& record) {
  Record maxima = Record::empty();
  maxima.note_worst(record.tolerance_used, record.worst_index);
  maxima.max_rel_error = record.max_rel_error;
  maxima.required_atol = record.required_atol;
  return maxima;
}

}  // namespace

bool all_close(const Problem& problem, const Machine& machine) {
  if (problem.numel() == 0) {
    return true;
  }
  const Walk walk(problem, machine, Passes::kOne);
  return walk.run([&](int64_t /*chunk*/, const Tile& /*tile*/, Reader& reader) {
    return reader.is_plainly_close() ||
           reader.for_each_batch([&](const Batch& batch, int64_t /*start*/) {
             return walk.folds.all_close(batch, problem.tolerance);
           });
  });
}

void write_mask(const Problem& problem, const Machine& machine, bool* mask) {
  if (problem.numel() == 0) {
    return;
  }
  const Walk walk(problem, machine, Passes::kOne);
  walk.run([&](int64_t /*chunk*/, const Tile& tile, Reader& reader) {
    const StridedShape shape = shape_of(tile, &Offsets::out);
    bool buffer[kMaxTileBytes];
    bool* dense = shape.is_dense() ? mask + tile.origin.out : buffer;
    if (reader.is_plainly_close()) {
      std::fill_n(dense, tile.count(), true);
    } else {
      reader.for_each_batch([&](const Batch& batch, int64_t start) {
        walk.folds.write_verdicts(batch, problem.tolerance, dense + start);
        return true;
      });
    }
    if (!shape.is_dense()) {
      scatter(buffer, shape, mask + tile.origin.out);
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
  const Walk walk(problem, machine, Passes::kSeveral);
  const Lattice lattice = coarser_lattice(problem.a.dtype, problem.b.dtype);
  struct alignas(64) ChunkRecord {
    Record record = Record::empty();
    ScanPlan plan;  // not the thread's, since it decides how the sums round
  };
  std::vector<ChunkRecord> chunks(walk.chunk_count());
  const Record* latest = &total;
  walk.run([&, latest](int64_t chunk, const Tile& tile, Reader& reader) mutable {
    Record& record = chunks[chunk].record;
    if (latest != &record) {
      record = maxima_of(*std::exchange(latest, &record));
    }
    const int64_t left_out = reader.left_out();
    record.left_out += left_out;
    if (left_out == tile.count()) {
      return true;
    }
    return reader.for_each_batch([&](const Batch& batch, int64_t start) {
      const Positions positions{tile.origin.out, tile.columns, tile.column_stride.out,
                                tile.row_stride.out, start};
      walk.folds.add_to_record(batch, problem.tolerance, lattice, positions, chunks[chunk].plan,
                               record);
      return true;
    });
  });
  for (const ChunkRecord& chunk : chunks) {
    total.merge(chunk.record);
  }
  return total;
}

}  // namespace torchclose::cpu
