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
                      r.required_atol);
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
  // With `atols`, each pair has its own.
  template <class T>
  void check(const std::vector<T>& a, const std::vector<T>& b, const Tolerance& tolerance,
             const std::vector<double>& atols = {}) {
    using Value = ArithmeticOf<T, T>;
    const auto count = static_cast<int64_t>(a.size());
    const DType dtype = dtype_of(T{});
    const Problem problem{.a = {a.data(), dtype},
                          .b = {b.data(), dtype},
                          .tolerance = tolerance,
                          .ndim = 1,
                          .dims = {{count, {1, 1, 1, 0, atols.empty() ? 0 : 1}}},
                          .atol = {atols.data(), DType::Double}};
    const Machine machine{GetParam(), nullptr};
    const auto mask = std::make_unique<bool[]>(count);
    write_mask(problem, machine, mask.get());
    Record expected = Record::empty();
    for (int64_t i = 0; i < count; ++i) {
      const double atol = atols.empty() ? tolerance.atol : atols[i];
      const auto x = widen<Value>(a[i]);
      const auto y = widen<Value>(b[i]);
      ASSERT_EQ(mask[i], is_close(x, y, tolerance, atol)) << "pair " << i;
      expected.add(x, y, i, tolerance, coarser_lattice(dtype, dtype), atol);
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
            check<T>({a[i]}, {b[i]}, tolerance);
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
};

TEST_P(Rule, Float) { check_awkward_pairs<float>(); }
TEST_P(Rule, Double) { check_awkward_pairs<double>(); }
TEST_P(Rule, Long) { check_awkward_pairs<int64_t>(); }
TEST_P(Rule, ComplexDouble) { check_awkward_pairs<ComplexOf<double>>(); }

INSTANTIATE_TEST_SUITE_P(, Rule, testing::ValuesIn(sets_under_test()), set_name);

}  // namespace
}  // namespace torchclose::cpu
