// The limit: one pass that reads two buffers, and does nothing with them.
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace {

constexpr int64_t kLine = 64;
constexpr int64_t kAhead = 2048;
using Line [[gnu::vector_size(kLine), gnu::aligned(1)]] = uint64_t;

// Spreads a buffer's lines over all the steps, so that a shorter one ends with the longer.
struct Stream {
  char* data;
  int64_t pace;

  Stream(char* data, int64_t bytes, int64_t steps)
      : data(data), pace((bytes / kLine << 32) / steps) {}

  char* at(int64_t step) const { return data + (step * pace >> 32) * kLine; }
};

// As isclose does for its result.
void prefer_huge_pages(char* data, int64_t bytes) {
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % 4096);
  madvise(data + skipped, bytes - skipped, MADV_HUGEPAGE);
}

}  // namespace

// It also fills `mask`, if that is not null.
extern "C" uint64_t read_both(char* a, int64_t a_bytes, char* b, int64_t b_bytes, char* mask,
                              int64_t mask_bytes, int threads) {
  const int64_t steps = std::max(a_bytes, b_bytes) / kLine;
  const Stream x(a, a_bytes, steps);
  const Stream y(b, b_bytes, steps);
  const Stream out(mask, mask_bytes, steps);
  if (mask != nullptr) {
    prefer_huge_pages(mask, mask_bytes);
  }
  uint64_t seen = 0;
#pragma omp parallel num_threads(threads) reduction(| : seen) firstprivate(x, y, out, mask)
  {
    Line bits{};
#pragma omp for schedule(dynamic, 1 << 14)
    for (int64_t step = 0; step < steps; ++step) {
      __builtin_prefetch(x.at(step) + kAhead);
      __builtin_prefetch(y.at(step) + kAhead);
      bits |= *reinterpret_cast<Line*>(x.at(step)) ^ *reinterpret_cast<Line*>(y.at(step));
      if (mask != nullptr) {
        memset(out.at(step), 1, kLine);
      }
    }
    for (int lane = 0; lane < 8; ++lane) {
      seen |= bits[lane];
    }
  }
  return seen;
}
