// The vector code against core/rule.h and Record::add, on every pair of awkward values.
#include <gtest/gtest.h>

#include <memory>
#include <random>

#include "cpu/folds.h"
#include "sets.h"

namespace torchclose::cpu {
namespace {

template <class T>
std::vector<T> awkward_values() {
  using Limits = std::numeric_limits<T>;
  if constexpr (std::is_integral_v<T>) {
    constexpr T kEdge = T{1} << 53;
    return {0, 1, -1, 3, kEdge, kEdge + 1, -kEdge - 3, 3 * kEdge + 1, Limits::max(), Limits::min()};
  } else if constexpr (std::is_floating_point_v<T>) {
    std::vector<T> values{Limits::quiet_NaN()};
    for (const T size : {T{0}, Limits::denorm_min(), Limits::min(), std::sqrt(Limits::min()) / 3,
                         T{0.1}, T{1}, 1 + Limits::epsilon(), 3 * std::sqrt(Limits::max()),
                         Limits::max() / 3, Limits::max(), Limits::infinity()}) {
      values.insert(values.end(), {size, -size});
    }
    return values;
  } else {
    const auto parts = awkward_values<double>();
    std::vector<T> values;
    for (size_t i = 0; i < parts.size(); ++i) {
      values.insert(values.end(), {{parts[i], parts[i]}, {parts[i], parts[i * 7 % parts.size()]}});
    }
    return values;
  }
}

// Drops the digits that a 16-bit dtype lacks.
template <class T>
T stored(double x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(to_bits(static_cast<float>(x)) >> 16)};
  } else if constexpr (std::is_same_v<T, Half>) {
    const double size = std::fabs(x);
    const uint32_t finite = to_bits(static_cast<float>(std::min(size, 65504.0) * 0x1p-112)) >> 13;
    const uint32_t bits = std::isnan(x) ? 0x7e00 : std::isinf(x) ? 0x7c00 : finite;
    return {static_cast<uint16_t>(bits | (x < 0 ? 0x8000 : 0))};
  } else {
    return static_cast<T>(x);
  }
}

// As a share of `scale`, which may lie beyond the range of a double.
void expect_near(Sum found, Sum expected, Sum scale) {
  if (scale.value == 0) {
    EXPECT_EQ(found.value, 0);
  } else {
    EXPECT_NEAR(found / scale, expected / scale, 1e-6);
  }
}

void expect_same(const Record& found, const Record& expected) {
  const auto exact = [](const Record& r) {
    return std::tuple(r.worst_index, r.mismatches, r.nonfinite_mismatches, r.max_ulp,
                      r.tolerance_used, r.max_abs_error, r.max_abs_excess, r.max_rel_error,
                      r.required_atol, r.left_out);
  };
  EXPECT_EQ(exact(found), exact(expected));
  expect_near(found.error_squares, expected.error_squares, expected.error_squares);
  expect_near(found.a_squares, expected.a_squares, expected.a_squares);
  expect_near(found.b_squares, expected.b_squares, expected.b_squares);
  const Sum x = square_root(expected.a_squares);
  const Sum y = square_root(expected.b_squares);
  expect_near(found.products, expected.products, {x.value * y.value, x.exponent + y.exponent});
}

constexpr double kTolerances[]{0, 1e-50, 0.1, 1, 2, 0x1p53, 3e38, 1e300, kInfinity<double>};

class Rule : public testing::TestWithParam<InstructionSet> {
 protected:
  // With `atols`, each pair has its own. With `selected`, only those pairs count.
  template <class A, class B = A>
  void check(const std::vector<A>& a, const std::vector<B>& b, const Tolerance& tolerance,
             const std::vector<double>& atols = {}, const std::vector<Bool>& selected = {}) {
    using Value = ArithmeticOf<A, B>;
    const auto count = static_cast<int64_t>(a.size());
    const Problem problem{
        .a = {a.data(), dtype_of(A{})},
        .b = {b.data(), dtype_of(B{})},
        .tolerance = tolerance,
        .ndim = 1,
        .dims = {{count, {1, 1, 1, selected.empty() ? 0 : 1, atols.empty() ? 0 : 1}}},
        .mask = {selected.data(), DType::Bool},
        .atol = {atols.data(), DType::Double}};
    const Machine machine{GetParam(), nullptr};
    const auto mask = std::make_unique<bool[]>(count);
    write_mask(problem, machine, mask.get());
    Record expected = Record::empty();
    for (int64_t i = 0; i < count; ++i) {
      if (!selected.empty() && selected[i].bits == 0) {
        ASSERT_TRUE(mask[i]) << "pair " << i;
        ++expected.left_out;
        continue;
      }
      const double atol = atols.empty() ? tolerance.atol : atols[i];
      const auto x = widen<Value>(a[i]);
      const auto y = widen<Value>(b[i]);
      ASSERT_EQ(mask[i], is_close(x, y, tolerance, atol)) << "pair " << i;
      expected.add(x, y, i, tolerance, coarser_lattice(problem.a.dtype, problem.b.dtype), atol);
    }
    ASSERT_EQ(all_close(problem, machine), expected.mismatches == 0);
    // A scan keeps its arithmetic type where Record::add widens for an infinite bound.
    if (count < 2 || std::max(tolerance.rtol, tolerance.atol) < kInfinity<double>) {
      expect_same(make_record(problem, machine), expected);
    }
  }

  template <class T>
  void check_awkward_pairs() {
    std::vector<T> a;
    std::vector<T> b;
    for (const T x : awkward_values<T>()) {
      for (const T y : awkward_values<T>()) {
        a.push_back(x);
        b.push_back(y);
      }
    }
    std::mt19937 random(0);
    for (const double rtol : kTolerances) {
      for (const bool symmetric : {false, true}) {
        std::vector<double> atols;
        for (const double atol : kTolerances) {
          SCOPED_TRACE(testing::Message() << rtol << ", " << atol << ", " << symmetric);
          const Tolerance tolerance{rtol, atol, random() % 2 == 0, symmetric};
          check(a, b, tolerance);
          // Among all pairs the greatest hide the figures of the rest.
          for (size_t i = random() % 16; i < a.size() && !HasFailure(); i += 16) {
            check<T, T>({a[i]}, {b[i]}, tolerance);
          }
          ASSERT_FALSE(HasFailure());
        }
        while (atols.size() < a.size()) {
          atols.push_back(random() % 9 == 0 ? -2 : kTolerances[random() % std::size(kTolerances)]);
        }
        check(a, b, {rtol, 0, true, symmetric}, atols);
      }
    }
  }

  // A scan goes on as the tile before it needed. So stretches of a few tiles differ in the size of
  // their values, in their errors and in their fills.
  template <class A, class B>
  void check_stretches() {
    constexpr double kInf = kInfinity<double>;
    std::mt19937 random(0);
    const auto pick = [&](std::initializer_list<double> choices) {
      return choices.begin()[random() % choices.size()];
    };
    for (int round = 0; round < 24 && !HasFailure(); ++round) {
      SCOPED_TRACE(round);
      std::vector<A> a;
      std::vector<B> b;
      std::vector<double> atols;
      std::vector<Bool> selected;
      for (int stretch = 0; stretch < 3; ++stretch) {
        const double size = pick({1, 1, 0, 1e-6, 1e-20, 1e-42, 1e30, 1e-200, 1e200});
        const double noise = pick({0, 1e-3, 2});
        const double fill = pick({1, -kInf, std::nan(""), -kLargest<float>, -kLargest<double>});
        const double filled_side = pick({0, 0, 1, 2, 3});  // a bit for each of a and b
        const auto is_filled = [&](int side, int64_t i) {
          return (static_cast<int>(filled_side) & side) != 0 && i % 5 == 0;
        };
        for (auto i = static_cast<int64_t>(8192 / sizeof(B) + random() % 50); i > 0; --i) {
          // With so few digits, many values lie half way between two of a coarser dtype.
          const double y = size * (static_cast<int>(random() % 16384) - 8192) / 4096;
          a.push_back(stored<A>(is_filled(1, i) ? fill : y + noise * size * pick({-1, 0, 1})));
          b.push_back(stored<B>(is_filled(2, i) ? fill : y));
          atols.push_back(pick({0, 1e-3, 0.5}));
          selected.push_back({static_cast<uint8_t>(pick({0, 1, 2, 255}))});
        }
      }
      check(a, b, {pick({0, 0.01, 1, 3}), 1e-5, random() % 2 == 0, random() % 2 == 0},
            round % 3 == 0 ? atols : std::vector<double>{},
            round % 4 == 0 ? selected : std::vector<Bool>{});
    }
  }

  // Each pair fills a call alone, so that no greater distance hides its own.
  template <class A, class B>
  void check_half_steps(double step) {
    for (const double start : {0.0, 1.0, -1.0}) {
      const double unit = start == 0 ? value_of(A{1}) : step;
      for (int whole = 0; whole < 2; ++whole) {
        for (int halves = -5; halves <= 5; ++halves) {
          const auto y = static_cast<B>(start + halves * unit / 2);
          for (const B near : {std::nextafter(y, B{-9}), y, std::nextafter(y, B{9})}) {
            check(std::vector(32, stored<A>(start + whole * unit)), std::vector(32, near), {});
          }
        }
      }
    }
  }
};

TEST_P(Rule, StretchesOfFloat) { check_stretches<float, float>(); }
TEST_P(Rule, StretchesOfDouble) { check_stretches<double, double>(); }
TEST_P(Rule, StretchesOfBFloat16) { check_stretches<BFloat16, BFloat16>(); }
TEST_P(Rule, StretchesOfHalf) { check_stretches<Half, Half>(); }
TEST_P(Rule, StretchesOfHalfAgainstFloat) { check_stretches<Half, float>(); }
TEST_P(Rule, StretchesOfBFloat16AgainstDouble) { check_stretches<BFloat16, double>(); }

TEST_P(Rule, HalfStepsOfTheCoarserDtype) {
  check_half_steps<BFloat16, float>(0x1p-7);
  check_half_steps<BFloat16, double>(0x1p-7);
  check_half_steps<Half, float>(0x1p-10);
  check_half_steps<Half, double>(0x1p-10);
}

// The infinity overflows a sum, but is no reason to scale the later values down.
TEST_P(Rule, LargeValuesAfterAnInfinity) {
  std::vector<double> a(3072, 1e40);
  const std::vector<double> b(3072, 2e40);
  a[1500] = kInfinity<double>;
  check(a, b, {});
}

TEST_P(Rule, Float) { check_awkward_pairs<float>(); }
TEST_P(Rule, Double) { check_awkward_pairs<double>(); }
TEST_P(Rule, Long) { check_awkward_pairs<int64_t>(); }
TEST_P(Rule, ComplexDouble) { check_awkward_pairs<ComplexOf<double>>(); }

INSTANTIATE_TEST_SUITE_P(, Rule, testing::ValuesIn(sets_under_test()), set_name);

}  // namespace
}  // namespace torchclose::cpu
