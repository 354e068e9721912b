// Loops that read two buffers in one pass, and do nothing with them. The quickest is the limit.
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace {

constexpr int64_t kLine = 64;
// A vector wider than the processor's own would live in memory, and slow the loop.
#if defined(__AVX512F__)
constexpr int64_t kRegister = 64;
#elif defined(__AVX2__)
constexpr int64_t kRegister = 32;
#else
constexpr int64_t kRegister = 16;
#endif
using Register [[gnu::vector_size(kRegister), gnu::aligned(1)]] = uint64_t;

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

// Prefetches `ahead` bytes ahead, unless that is 0. Also fills `mask`, unless that is null.
extern "C" uint64_t read_both(char* a, int64_t a_bytes, char* b, int64_t b_bytes, char* mask,
                              int64_t mask_bytes, int threads, int ahead) {
  const int64_t steps = std::max(a_bytes, b_bytes) / kLine;
  const Stream x(a, a_bytes, steps);
  const Stream y(b, b_bytes, steps);
  const Stream out(mask, mask_bytes, steps);
  if (mask != nullptr) {
    prefer_huge_pages(mask, mask_bytes);
  }
  uint64_t seen = 0;
#pragma omp parallel num_threads(threads) reduction(| : seen) firstprivate(x, y, out, mask, ahead)
  {
    Register bits{};
#pragma omp for schedule(dynamic, 1 << 14)
    for (int64_t step = 0; step < steps; ++step) {
      if (ahead != 0) {
        __builtin_prefetch(x.at(step) + ahead);
        __builtin_prefetch(y.at(step) + ahead);
      }
      for (int64_t byte = 0; byte < kLine; byte += kRegister) {
        bits |= *reinterpret_cast<Register*>(x.at(step) + byte) ^
                *reinterpret_cast<Register*>(y.at(step) + byte);
      }
      if (mask != nullptr) {
        memset(out.at(step), 1, kLine);
      }
    }
    for (int lane = 0; lane < kRegister / 8; ++lane) {
      seen |= bits[lane];
    }
  }
  return seen;
}
