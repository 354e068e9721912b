// The vector code that measures accuracy, against accuracy::add_element, which defines the measure.
#include <array>
#include <optional>
#include <random>

#include "cpu/accuracy_layout.h"
#include "cpu/folds.h"
#include "sets.h"

namespace torchclose::cpu {
namespace {

using accuracy::Totals;

class AccuracyTest : public testing::TestWithParam<InstructionSet> {
 protected:
  // For dense rows of every length around a vector's, with a mask.
  template <class A, class E>
  void check(accuracy::Task task = accuracy::Task::kErrors) {
    const accuracy::FillSizes fill{fill_in_range_, fill_in_range_, 1e6};
    for (const int64_t columns : std::array<int64_t, 7>{2, 7, 16, 17, 47, 333, kMaxColumns + 1}) {
      const int64_t shape[] = {33, columns};
      const accuracy::Layout layout(shape);
      std::vector<A> actual;
      std::vector<A> baseline;
      std::vector<E> expected;
      std::vector<Bool> mask;
      for (int64_t i = 0; i < layout.numel; ++i) {
        const bool is_filled = causal_fill_ && i % columns * 33 > i / columns * columns;
        const auto result = [&] {
          return random_() % (is_filled ? 8 * rarity_ : 2) == 0 ? draw() : expected.back();
        };
        expected.push_back(static_cast<E>(is_filled && !is_rare() ? *causal_fill_ : draw()));
        actual.push_back(static_cast<A>(result()));
        baseline.push_back(static_cast<A>(result()));
        mask.push_back({static_cast<uint8_t>(is_rare() ? 0 : 1 + random_() % 15)});
      }
      const auto& [rows, across] = std::tie(layout.families[0], layout.families[1]);
      const accuracy::Problem problem{
          {{actual.data(), dtype_of(A{})},
           {expected.data(), dtype_of(E{})},
           {baseline.data(), dtype_of(A{})},
           {mask.data(), DType::Bool}},
          true,
          task,
          task == accuracy::Task::kUnits ? nullptr : &fill,
          kEpsilon<A>,
          layout.numel,
          2,
          {{columns, {{1, 1, 1, 1}}, 0, columns, 1, across.first_cell, across.shift},
           {33,
            {{columns, columns, columns, columns}},
            0,
            33,
            columns,
            rows.first_cell,
            rows.shift}}};
      std::vector<Totals> found(layout.cell_count);
      measure_accuracy(problem, {GetParam(), [](int64_t, const auto& work) { work(); }},
                       found.data());

      std::vector<Totals> wanted(layout.cell_count);
      accuracy::Whole whole{};
      for (int64_t i = 0; i < layout.numel; ++i) {
        if (mask[i].bits != 0) {
          const Totals own =
              accuracy::add_element<double>(actual[i], expected[i], baseline[i], problem, whole);
          wanted[problem.dims[0].cell_at(i % columns)].merge(own);
          wanted[problem.dims[1].cell_at(i / columns)].merge(own);
        }
      }
      for (int64_t cell = rows.first_cell; cell < layout.cell_count; ++cell) {
        expect_near(found[cell], wanted[cell]);
      }
      if (task == accuracy::Task::kUnits) {  // the vector code does not count what it skips
        found[accuracy::kTallies].count = whole.cells[accuracy::kTallies].count = 0;
      }
      for (const int cell : {accuracy::kSquares, accuracy::kFills, accuracy::kTallies}) {
        expect_near(found[cell], whole.cells[cell]);
      }
    }
  }

  // With few exceptions, so that there are long runs of ordinary values and of repeated fills.
  template <class A, class E>
  void check_causal(double fill, double scale = 1) {
    causal_fill_ = fill;
    fill_in_range_ = kInfinity<double>;
    rarity_ = 512;
    scale_ = scale;
    check<A, E>();
  }

 private:
  bool is_rare() { return random_() % rarity_ == 0; }

  double draw() {
    constexpr double kSpecial[] = {
        kInfinity<double>, -kInfinity<double>, NAN, 0, 2, -1e9, -3e38, 3e38};
    const double value = is_rare() ? kSpecial[random_() % std::size(kSpecial)] : normal_(random_);
    return value * scale_;
  }

  static void expect_near(const Totals& found, const Totals& wanted) {
    EXPECT_EQ(found.count, wanted.count);
    for (int q = 0; q < accuracy::kQuantities; ++q) {
      if (found.sums[q] != wanted.sums[q]) {  // both may be infinite
        EXPECT_NEAR(found.sums[q] / wanted.sums[q], 1, 1e-5);
      }
      if (found.maxima[q] != wanted.maxima[q]) {
        EXPECT_NEAR(found.maxima[q] / wanted.maxima[q], 1, 1e-6);
      }
    }
  }

  std::optional<double> causal_fill_;
  double fill_in_range_ = 2;
  uint32_t rarity_ = 24;
  double scale_ = 1;
  std::mt19937 random_{0};
  std::normal_distribution<double> normal_;
};

TEST_P(AccuracyTest, FloatLanesAgreeWithSingleElements) { check<float, float>(); }
TEST_P(AccuracyTest, MixedLanesAgreeWithSingleElements) { check<float, double>(); }
TEST_P(AccuracyTest, DoubleLanesAgreeWithSingleElements) { check<double, double>(); }
TEST_P(AccuracyTest, UnitsAgreeWithSingleElements) { check<float, double>(accuracy::Task::kUnits); }

TEST_P(AccuracyTest, RunsOfFillsAgreeWithSingleElements) { check_causal<float, double>(-1e9); }
TEST_P(AccuracyTest, RunsOfInfinitiesAgreeWithSingleElements) {
  check_causal<float, float>(-kInfinity<double>);
}
TEST_P(AccuracyTest, SquaresThatFloatCannotHoldAgreeWithSingleElements) {
  check_causal<float, float>(-1e9, 1e-36);
}

INSTANTIATE_TEST_SUITE_P(Sets, AccuracyTest, testing::ValuesIn(sets_under_test()), set_name);

}  // namespace
}  // namespace torchclose::cpu
