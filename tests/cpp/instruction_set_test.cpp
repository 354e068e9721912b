// Where processors differ: the choice of a set, float16 in hardware, flushing, and fusing.
#include <algorithm>
#include <array>

#include "cpu/folds.h"
#include "sets.h"

namespace torchclose::cpu {
namespace {

TEST(InstructionSetChoice, FollowsPyTorch) {
#ifdef __aarch64__
  EXPECT_EQ(instruction_set_for("DEFAULT").name, "neon");
  EXPECT_EQ(instruction_set_for("SVE256").name, "neon");
#else
  EXPECT_EQ(instruction_set_for("DEFAULT").name, "portable");
  EXPECT_EQ(instruction_set_for("AVX2").name, __builtin_cpu_supports("avx2") ? "avx2" : "portable");
  EXPECT_EQ(instruction_set_for("AVX512").name, supported_instruction_sets().back().name);
#endif
}

// As torch.set_flush_denormal does.
void set_flushing(bool flushes) {
#ifdef __aarch64__
  const uint64_t state = flushes ? 1 << 24 : 0;
  asm volatile("msr fpcr, %0" : : "r"(state) : "memory");
#else
  __builtin_ia32_ldmxcsr(flushes ? 0x9fc0 : 0x1f80);
#endif
}

bool is_flushing() {
  const volatile float least_normal = std::numeric_limits<float>::min();
  const volatile float half = least_normal / 2;
  return to_bits<float>(half) == 0;
}

class Arithmetic : public testing::TestWithParam<InstructionSet> {
 protected:
  static constexpr int64_t kCount = 256;
  template <class T>
  using Values = std::array<T, kCount>;

  void TearDown() override { set_flushing(false); }

  template <class T>
  void expect_mismatches(const Values<T>& a, const Values<T>& b, const Tolerance& tolerance,
                         int64_t mismatches) {
    const Problem problem{
        {a.data(), dtype_of(T{})}, {b.data(), dtype_of(T{})}, tolerance, 1, {{kCount, {1, 1, 1}}}};
    const Machine machine{GetParam(), nullptr};
    Values<bool> mask{};
    write_mask(problem, machine, mask.data());
    EXPECT_EQ(std::count(mask.begin(), mask.end(), false), mismatches);
    EXPECT_EQ(all_close(problem, machine), mismatches == 0);
    EXPECT_EQ(make_record(problem, machine).mismatches, mismatches);
  }

  template <class T>
  void check_subnormals(T least) {
    Values<T> a;
    a.fill(least);
    expect_mismatches(a, Values<T>{}, {}, kCount);
  }

  // The values and the bounds lie in [1, 2), so every difference is exact. A fused multiply-add
  // would move some bounds up a step and some down.
  template <class T>
  void check_bounds() {
    constexpr Tolerance kTolerance{0.7, 0.4, false, false};
    Values<T> expected;
    Values<T> on_bound;
    Values<T> beyond_bound;
    for (int64_t i = 0; i < kCount; ++i) {
      expected[i] = 1 + static_cast<T>(i) / (kCount + 1);
      const volatile T relative = static_cast<T>(kTolerance.rtol) * expected[i];
      on_bound[i] = expected[i] - (static_cast<T>(kTolerance.atol) + relative);
      beyond_bound[i] = on_bound[i] - kEpsilon<T>;
    }
    expect_mismatches(on_bound, expected, kTolerance, 0);
    expect_mismatches(beyond_bound, expected, kTolerance, kCount);
  }
};

TEST_P(Arithmetic, RoundsTheProductOfTheBound) {
  check_bounds<float>();
  check_bounds<double>();
}

TEST_P(Arithmetic, KeepsSubnormalsOnAThreadThatFlushesThem) {
  set_flushing(true);
  ASSERT_TRUE(is_flushing());
  check_subnormals(std::numeric_limits<float>::denorm_min());
  check_subnormals(std::numeric_limits<double>::denorm_min());
  check_subnormals(BFloat16{1});
  check_subnormals(Half{1});
  EXPECT_TRUE(is_flushing());
}

// By the definition of IEEE 754's binary16.
float half_value(int bits) {
  const int exponent = bits >> 10 & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float size = fraction == 0 ? kInfinity<float> : NAN;
  if (exponent < 31) {
    size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  }
  return bits >> 15 != 0 ? -size : size;
}

TEST_P(Arithmetic, DecodesEveryHalf) {
  constexpr int kHalves = 1 << 16;
  std::vector<Half> halves(kHalves);
  for (int bits = 0; bits < kHalves; ++bits) {
    halves[bits].bits = bits;
  }
  std::vector<float> values(kHalves);
  // Beside float8, the halves are widened first.
  const Kernels kernels = GetParam().kernels_for(DType::Half, DType::Float8_e5m2);
  kernels.widen_a(halves.data(), kHalves, values.data());
  for (int bits = 0; bits < kHalves; ++bits) {
    const float expected = half_value(bits);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(values[bits])
                                     : to_bits(values[bits]) == to_bits(expected))
        << bits;
  }
}

INSTANTIATE_TEST_SUITE_P(, Arithmetic, testing::ValuesIn(sets_under_test()), set_name);

}  // namespace
}  // namespace torchclose::cpu
