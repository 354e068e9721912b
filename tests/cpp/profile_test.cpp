// The profile's vector code against assess() of core/profile.h. The Python tests go further, but
// only on the instruction sets of the machine that runs them.
#include <array>
#include <random>

#include "cpu/folds.h"
#include "sets.h"

namespace torchclose::cpu {
namespace {

class Profile : public testing::TestWithParam<InstructionSet> {
 protected:
  // The values have so few digits that their sums are exact in any order.
  template <class T>
  void check() {
    constexpr int64_t kCount = 2 * kMaxRun + 3;
    constexpr T kValues[] = {0, -0.0, 1, 1.125, 1.5, -2, 3, 512, kInfinity<T>, -kInfinity<T>, NAN};
    constexpr Tolerance kTolerance{0.25, 0, false, false};
    constexpr Levels kLevels{.typical = 1, .gross = 0.5, .wild = 100, .constant = 3};
    std::mt19937 random(0);
    std::vector<T> a;
    std::vector<T> b;
    std::array<double, kTerms> expected{};
    for (int64_t i = 0; i < kCount; ++i) {
      a.push_back(kValues[random() % std::size(kValues)]);
      b.push_back(kValues[random() % std::size(kValues)]);
      assess(a[i], b[i], true, !is_close(a[i], b[i], kTolerance, kTolerance.atol), kLevels,
             [&](Term term, T value) { expected[term] += value; });
    }

    ProfileProblem problem{};
    problem.inputs[kA] = {a.data(), dtype_of(T{})};
    problem.inputs[kB] = {b.data(), dtype_of(T{})};
    problem.tolerance = kTolerance;
    problem.levels = kLevels;
    problem.detail.sums = true;
    problem.cell_count = problem.ndim = 1;
    problem.dims[0].size = kCount;
    problem.dims[0].strides[kA] = problem.dims[0].strides[kB] = 1;
    std::array<double, kTerms> found{};
    Notable notable{};
    make_profile(problem, {GetParam(), [](int64_t, const auto& work) { work(); }},
                 {found.data(), nullptr, &notable});
    EXPECT_EQ(found, expected);
  }
};

TEST_P(Profile, Float) { check<float>(); }
TEST_P(Profile, Double) { check<double>(); }

INSTANTIATE_TEST_SUITE_P(, Profile, testing::ValuesIn(supported_instruction_sets()), set_name);

}  // namespace
}  // namespace torchclose::cpu
