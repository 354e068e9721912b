#pragma once

#include <cstdint>

namespace torchclose::cpu {

// Undoes torch.set_flush_denormal on this thread while it lives. That setting is per thread, so
// it would make a verdict depend on which thread met the pair.
class KeepSubnormals {
 public:
  KeepSubnormals() { write_if_flushing(saved_ & ~kFlushBits); }
  ~KeepSubnormals() { write_if_flushing(saved_); }
  KeepSubnormals(const KeepSubnormals&) = delete;
  KeepSubnormals& operator=(const KeepSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t state) { __builtin_ia32_ldmxcsr(state); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1 << 24;
  static uint64_t read() {
    uint64_t state = 0;
    asm volatile("mrs %0, fpcr" : "=r"(state));
    return state;
  }
  static void write(uint64_t state) { asm volatile("msr fpcr, %0" : : "r"(state) : "memory"); }
#else
#error "torchclose supports x86-64 and aarch64"
#endif

  void write_if_flushing(uint64_t state) const {
    if ((saved_ & kFlushBits) != 0) {
      write(state);
    }
  }

  const uint64_t saved_ = read();
};

}  // namespace torchclose::cpu
