// Each instruction set, over length x alignment x position of a single bad element.
#include "cpu/folds.h"

#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <random>
#include <thread>

#include "sets.h"

namespace torchclose::cpu {
namespace {

void run_on_three_threads(int64_t /*wanted*/, const std::function<void()>& work) {
  const std::jthread second(work);
  const std::jthread third(work);
  work();
}

// Three values of a dtype, written out by hand: 8, 9 and 16.
template <class T>
struct Values {
  T reference, close, far;
};

template <class T>
constexpr Values<T> kValues{8, 9, 16};
template <>
constexpr Values<Half> kValues<Half>{{0x4800}, {0x4880}, {0x4c00}};
template <>
constexpr Values<BFloat16> kValues<BFloat16>{{0x4100}, {0x4110}, {0x4180}};
template <>
constexpr Values<Float8E4M3> kValues<Float8E4M3>{{0x50}, {0x51}, {0x58}};
template <class T>
constexpr Values<ComplexOf<T>> kValues<ComplexOf<T>>{{0, 8}, {0, 9}, {0, 16}};

constexpr Tolerance kTolerance{0.25, 0, false, false};

class Folds : public testing::TestWithParam<InstructionSet> {
 protected:
  // `bad` may be -1, for none. The buffers end with the data, so a read beyond it is caught.
  template <class A, class B>
  void check(int64_t rows, int64_t columns, bool transposed, int64_t shift, int64_t bad) {
    SCOPED_TRACE(testing::Message()
                 << "dtypes " << int(dtype_of(A{})) << ", " << int(dtype_of(B{})) << "; " << rows
                 << " x " << columns << ", shift " << shift << ", bad " << bad);
    const int64_t count = rows * columns;
    std::vector<A> a(shift + count, kValues<A>.close);
    const std::vector<B> b(shift / 2 + count, kValues<B>.reference);
    if (bad >= 0) {
      a[shift + (transposed ? bad % columns * rows + bad / columns : bad)] = kValues<A>.far;
    }
    const Problem problem{{a.data() + shift, dtype_of(A{})},
                          {b.data() + shift / 2, dtype_of(B{})},
                          kTolerance,
                          rows > 1 ? 2 : 1,
                          {{columns, {transposed ? rows : 1, 1, 1}},
                           {rows, {transposed ? 1 : columns, columns, columns}}}};
    const Machine machine{GetParam(), run_on_three_threads};

    ASSERT_EQ(all_close(problem, machine), bad < 0);

    const auto mask = std::make_unique<bool[]>(count);
    write_mask(problem, machine, mask.get());
    ASSERT_EQ(std::count(mask.get(), mask.get() + count, false), bad < 0 ? 0 : 1);
    ASSERT_TRUE(bad < 0 || !mask[bad]);

    const Record record = make_record(problem, machine);
    ASSERT_EQ(record.mismatches, bad < 0 ? 0 : 1);
    ASSERT_EQ(record.worst_index, bad < 0 ? 0 : bad);
    ASSERT_EQ(record.max_abs_error, bad < 0 ? 1 : 8);
    ASSERT_EQ(record.tolerance_used, bad < 0 ? 0.5 : 4);
    ASSERT_EQ(record.error_squares.value, count + (bad < 0 ? 0 : 63));
  }

  template <class A, class B = A>
  void check_every_position() {
    for (const int64_t length : {1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 131}) {
      for (const int64_t shift : {0, 1, 3}) {
        for (int64_t bad = -1; bad < length; ++bad) {
          ASSERT_NO_FATAL_FAILURE((check<A, B>(1, length, false, shift, bad)));
        }
      }
    }
    for (int64_t bad = -1; bad < int64_t{19} * 21; ++bad) {
      ASSERT_NO_FATAL_FAILURE((check<A, B>(19, 21, true, 1, bad)));
    }
  }
};

TEST_P(Folds, Float) { check_every_position<float>(); }
TEST_P(Folds, Double) { check_every_position<double>(); }
TEST_P(Folds, Half) { check_every_position<Half>(); }
TEST_P(Folds, BFloat16) { check_every_position<BFloat16>(); }
TEST_P(Folds, Float8) { check_every_position<Float8E4M3>(); }
TEST_P(Folds, Byte) { check_every_position<uint8_t>(); }
TEST_P(Folds, Short) { check_every_position<int16_t>(); }
TEST_P(Folds, Int) { check_every_position<int32_t>(); }
TEST_P(Folds, Long) { check_every_position<int64_t>(); }
TEST_P(Folds, ComplexFloat) { check_every_position<ComplexOf<float>>(); }
TEST_P(Folds, ComplexDouble) { check_every_position<ComplexOf<double>>(); }
TEST_P(Folds, BFloat16AgainstFloat) { check_every_position<BFloat16, float>(); }
TEST_P(Folds, HalfAgainstLong) { check_every_position<Half, int64_t>(); }

TEST_P(Folds, ManyTilesAndThreads) {
  for (const int64_t bad : {-1, 0, 2047, 2048, 70000, 301 * 333 - 1}) {
    check<float, float>(301, 333, true, 1, bad);
    check<uint8_t, double>(1, int64_t{301} * 333, false, 1, bad);
  }
}

// The Python tests hold the sets that they can run to an exact reference.
// This holds every set to the portable one, on arbitrary bits.
TEST_P(Folds, AgreesWithPortableOnRandomBits) {
  constexpr int64_t kCount = 256;
  const Machine machine{GetParam(), run_on_three_threads};
  const Machine portable{supported_instruction_sets().front(), run_on_three_threads};
  std::mt19937_64 random(0);
  for (int round = 0; round < 840; ++round) {
    const auto dtype = static_cast<DType>(round % (static_cast<int>(DType::ComplexDouble) + 1));
    // Fixing some bits keeps exponents moderate, so that some rounds stay on the vector path.
    const uint64_t keep = round % 2 == 0 ? ~uint64_t{0} : 0x83ff83ff83ff83ffU;
    std::vector<uint64_t> a(2 * kCount);
    std::vector<uint64_t> b(2 * kCount);
    for (size_t i = 0; i < a.size(); ++i) {
      b[i] = (random() & keep) | (~keep & 0x3c003c003c003c00U);
      const uint64_t flips = random();
      a[i] = b[i] ^ (flips & random() & 0x0003000300030003U << (round % 5 * 3) & keep);
    }
    const Tolerance tolerance{std::ldexp(1, -static_cast<int>(random() % 12)), 0.5, round % 4 < 2,
                              round % 8 < 4};
    const Problem problem{
        {a.data(), dtype}, {b.data(), dtype}, tolerance, 1, {{kCount, {1, 1, 1}}}};
    bool mask[kCount];
    bool expected_mask[kCount];
    write_mask(problem, machine, mask);
    write_mask(problem, portable, expected_mask);
    ASSERT_TRUE(std::equal(mask, mask + kCount, expected_mask)) << round;
    const Record record = make_record(problem, machine);
    const Record expected = make_record(problem, portable);
    ASSERT_EQ(record.mismatches, std::count(mask, mask + kCount, false)) << round;
    ASSERT_EQ(all_close(problem, machine), record.mismatches == 0) << round;
    ASSERT_EQ(record.worst_index, expected.worst_index) << round;
    ASSERT_EQ(record.max_ulp, expected.max_ulp) << round;
    ASSERT_EQ(record.required_atol, expected.required_atol) << round;
    ASSERT_EQ(record.max_rel_error, expected.max_rel_error) << round;
  }
}

// A scan passes over a tile that seems to raise no count or maximum. Here each tile has one pair
// that is within a few roundings of doing so, among zeros.
TEST_P(Folds, NoticesPairsThatBarelyCount) {
  constexpr int64_t kTiles = 6;
  constexpr int64_t kTile = 2048;
  const Lattice lattice = coarser_lattice(DType::Float, DType::Float);
  std::mt19937 random(0);
  std::uniform_real_distribution<float> near_one(0.5F, 1.5F);
  for (int round = 0; round < 240; ++round) {
    const float size = std::array{1.0F, 0x1p-40F, 0x1p-146F}[round % 3];
    const float share = std::array{1.0F, 1.0F, 0.7F, 3.0F}[round % 4];
    const Tolerance tolerance{near_one(random), round % 5 == 0 ? 0 : size * near_one(random), false,
                              false};
    std::vector<float> a(kTiles * kTile);
    std::vector<float> b(kTiles * kTile);
    Record expected = Record::empty();
    for (int64_t tile = 0; tile < kTiles; ++tile) {
      const auto at = static_cast<int64_t>(tile * kTile + random() % kTile);
      b[at] = size * near_one(random);
      const float error = share * bound(b[at], tolerance);
      a[at] = b[at] - bit_cast<float>(to_bits(error) + static_cast<uint32_t>(random() % 2));
      expected.add(a[at], b[at], at, tolerance, lattice);
    }
    // Keeps the sums in range, so that tiny pairs take the same scan as the others.
    for (int64_t at = 0; at < kTiles * kTile; at += kTile / 2) {
      if (b[at] == 0) {
        a[at] = 1 + kEpsilon<float>;
        b[at] = 1;
        expected.add(a[at], b[at], at, tolerance, lattice);
      }
    }
    const Problem problem{{a.data(), DType::Float},
                          {b.data(), DType::Float},
                          tolerance,
                          1,
                          {{kTiles * kTile, {1, 1, 1}}}};
    const Record record = make_record(problem, {GetParam(), run_on_three_threads});
    ASSERT_EQ(record.mismatches, expected.mismatches) << round;
    ASSERT_EQ(record.worst_index, expected.worst_index) << round;
    ASSERT_EQ(record.tolerance_used, expected.tolerance_used) << round;
    ASSERT_EQ(record.required_atol, expected.required_atol) << round;
    ASSERT_EQ(record.max_rel_error, expected.max_rel_error) << round;
  }
}

// The last pair's relative error is the smaller, but its bound of 2.4 steps rounds to 2.
TEST_P(Folds, NoticesThatASubnormalBoundRoundsDown) {
  constexpr int64_t kCount = 8192;
  std::vector<float> a(kCount, 4);
  std::vector<float> b(kCount, 4);
  a.front() = 1;
  a[kCount - 2] = 3;
  a.back() = 0x1p-149F;
  b.back() = 0x3p-149F;
  const Problem problem{{a.data(), DType::Float},
                        {b.data(), DType::Float},
                        {0.8, 0, false, false},
                        1,
                        {{kCount, {1, 1, 1}}}};
  const Record record = make_record(problem, {GetParam(), run_on_three_threads});
  EXPECT_EQ(record.tolerance_used, 1);
  EXPECT_EQ(record.worst_index, kCount - 1);
}

// A float counts as the nearest half, also at a tie, and beyond the greatest, where steps go on.
TEST_P(Folds, CountsStepsFromHalvesToFloats) {
  const struct {
    Half half;
    float value;
    uint64_t steps;
  } cases[] = {{{0x4800}, 8 + 0x1p-8F, 0}, {{0x4800}, 8 + 0x3p-8F, 2}, {{0x8001}, 0x1p-23F, 3},
               {{0x7bff}, 65520, 1},       {{0x7bff}, 65536 + 64, 2},  {{0x7bff}, 0x1p17F, 1025}};
  for (const auto& [half, value, steps] : cases) {
    for (int64_t at = 0; at < 64; at += 9) {
      std::vector<Half> halves(64, kValues<Half>.reference);
      std::vector<float> floats(64, kValues<float>.reference);
      halves[at] = half;
      floats[at] = value;
      Problem problem{{halves.data(), DType::Half},
                      {floats.data(), DType::Float},
                      kTolerance,
                      1,
                      {{64, {1, 1, 1}}}};
      EXPECT_EQ(make_record(problem, {GetParam(), run_on_three_threads}).max_ulp, steps) << value;
      std::swap(problem.a, problem.b);
      EXPECT_EQ(make_record(problem, {GetParam(), run_on_three_threads}).max_ulp, steps) << value;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Folds, testing::ValuesIn(sets_under_test()), set_name);

}  // namespace
}  // namespace torchclose::cpu
