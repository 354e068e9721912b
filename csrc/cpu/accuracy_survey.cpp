#include "cpu/accuracy_survey.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>

namespace torchclose::accuracy {
namespace {

constexpr double kNever = kInfinity<double>;

// Each of these has the fields of its namesake in torchclose/_core/judge.
struct Steadiness {
  double unsteady_bits, tie;
};

struct BaselineRules {
  double times, least, most, cancelled, few_peaks, least_beside_peaks, stray, luck, noise,
      least_unit, parts_per_outlier, most_outliers, least_parts_with_outlier,
      rounding_of_small_part;
};

struct SurveyRules {
  Steadiness steadiness;
  double least_in_band, most_bands, eps, tiny, room_of_worst, room_of_median, has_baseline;
  BaselineRules baseline;
};

struct SliceRules {
  Steadiness steadiness;
  double least_in_slice;
};

struct FillRules {
  double nearness, rank, least_repeats, hiding_share, flat, apart, gap, least_beside_gap,
      most_fills, gap_of_mask, share_of_mask, least_beside_mask;
};

struct Finding {
  double error = 0, baseline = 0, unit = 0, dim = -1, start = 0, stop = 0;

  double ratio() const { return error == 0 || unit == kNever ? 0 : error / unit; }
};

template <class Rules>
Rules rules_in(Numbers numbers) {
  Rules rules{};
  if (numbers.size_bytes() != sizeof(rules)) {
    throw std::invalid_argument("torchclose: expected one number in `rules` for each rule");
  }
  memcpy(&rules, numbers.data(), sizeof(rules));
  return rules;
}

using Values = std::vector<double>;

// Never NaN. An error that has overflowed stays infinite.
double quotient(double x, double y) { return x == kNever ? x : larger(x / y, 0.0); }

double steady(double sum, const Steadiness& rules) {
  const uint64_t step = uint64_t{1} << static_cast<int>(rules.unsteady_bits);
  return std::bit_cast<double>((std::bit_cast<uint64_t>(sum) + step / 2) & ~(step - 1));
}

template <class Range, class Function>
Values each(const Range& range, Function function) {
  Values values(range.size());
  std::ranges::transform(range, values.begin(), function);
  return values;
}

double nth_smallest(Values values, int64_t n) {
  std::ranges::nth_element(values, values.begin() + n);
  return values[n];
}

double median(Values values) {
  const int64_t middle = (std::ssize(values) - 1) / 2;
  return values.empty() ? 0 : nth_smallest(std::move(values), middle);
}

Values without_zeros(Values values) {
  std::erase(values, 0.0);
  return values;
}

size_t first_near(const Values& ratios, double wanted, const Steadiness& rules) {
  const auto found = std::ranges::find_if(ratios, [&](double x) {
    return x >= wanted * (1 - rules.tie) && x <= wanted * (1 + rules.tie);
  });
  return found == ratios.end() ? 0 : found - ratios.begin();
}

// The sample's elements by size, without those that have none. Equal sizes keep their order.
std::vector<const double*> by_size(Cells sample) {
  std::vector<const double*> elements;
  elements.reserve(sample.size());
  for (const Totals& cell : sample) {
    if (cell.maxima[kSize] > 0) {
      elements.push_back(cell.maxima);
    }
  }
  // A sort by comparisons mispredicts its branches, and would take most of a small call's time. So
  // the leading bytes are sorted by counting, which leaves the comparisons little to do.
  std::vector<const double*> moved(elements.size());
  for (const int shift : {40, 48, 56}) {
    const auto byte_of = [&](const double* x) {
      return std::bit_cast<uint64_t>(x[kSize]) >> shift & UINT8_MAX;
    };
    std::array<uint32_t, UINT8_MAX + 1> starts{};
    for (const double* element : elements) {
      ++starts[byte_of(element)];
    }
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0U);
    for (const double* element : elements) {
      moved[starts[byte_of(element)]++] = element;
    }
    elements.swap(moved);
  }
  for (size_t i = 1; i < elements.size(); ++i) {
    for (size_t j = i; j > 0 && elements[j][kSize] < elements[j - 1][kSize]; --j) {
      std::swap(elements[j], elements[j - 1]);
    }
  }
  return elements;
}

// A slice has its mean and its maximum. A band has only its median, as kUsual.
enum Figure { kUsual, kLargest, kFigures };

struct Part {
  double count, figures[kQuantities][kFigures];
  double dim, start, stop;

  double size() const { return figures[kSize][kUsual]; }

  // How many elements a quantity effectively rests on.
  double spread(Quantity q) const {
    const double share = figures[q][kUsual] / figures[q][kLargest];
    return std::isnan(share) ? count : share * count;
  }
};

using Parts = std::vector<Part>;

// Those that are not empty, with each `joined` neighbours made into one.
Parts slices_of(Cells cells, const Layout::Family& family, int64_t joined,
                const Steadiness& rules) {
  Parts parts;
  parts.reserve(divide_up(family.count, joined));
  for (int64_t first = 0; first < family.count; first += joined) {
    Totals totals{};
    for (int64_t at = first; at < smaller(first + joined, family.count); ++at) {
      totals.merge(cells[family.first_cell + at]);
    }
    if (totals.count == 0) {
      continue;
    }
    const int64_t stop = smaller((first + joined) << family.shift, family.size);
    Part& part = parts.emplace_back(Part{.count = totals.count,
                                         .figures = {},
                                         .dim = static_cast<double>(family.dim),
                                         .start = static_cast<double>(first << family.shift),
                                         .stop = static_cast<double>(stop)});
    for (int q = 0; q < kQuantities; ++q) {
      const double mean = steady(totals.sums[q], rules) / totals.count;
      part.figures[q][kUsual] = smaller(mean, totals.maxima[q]);  // a sum may have overflowed
      part.figures[q][kLargest] = totals.maxima[q];
    }
  }
  return parts;
}

// Medians, since a band also holds large values that have cancelled, and their errors.
Parts bands_of(std::span<const double* const> sample, const SurveyRules& rules) {
  const size_t count = smaller(sample.size() / static_cast<size_t>(rules.least_in_band),
                               static_cast<size_t>(rules.most_bands));
  Parts parts;
  for (size_t i = 0; i < count; ++i) {
    // Where the sample does not divide evenly, a value between two bands is in neither.
    const auto band = sample.subspan(i * sample.size() / count, sample.size() / count);
    Part& part = parts.emplace_back(
        Part{static_cast<double>(band.size()), {}, -1, band.front()[kSize], band.back()[kSize]});
    for (int q = 0; q < kQuantities; ++q) {
      std::ranges::fill(part.figures[q], median(each(band, [&](const double* x) { return x[q]; })));
    }
  }
  return parts;
}

Values figures_of(const Parts& parts, Quantity q, Figure figure) {
  return each(parts, [&](const Part& part) { return part.figures[q][figure]; });
}

// Of the `count` largest. A few outliers do not move it.
double nearly_largest(const Values& values, double count, const BaselineRules& rules) {
  const double outliers =
      1 + std::floor((count - rules.least_parts_with_outlier) / rules.parts_per_outlier);
  const auto skipped = static_cast<int64_t>(smaller(outliers, rules.most_outliers));
  Values largest(std::clamp<int64_t>(skipped + 1, 1, std::ssize(values)));
  std::ranges::partial_sort_copy(values, largest, std::greater());
  return largest.back();
}

double count_of(const Parts& parts, auto predicate) {
  return static_cast<double>(std::ranges::count_if(parts, predicate));
}

bool has_size(const Part& part) { return part.size() > 0; }

// The size of the values that each part's errors may come from. A right kernel may leave errors of
// the usual size in a row that cancels to nothing.
Values scales_of(const Parts& parts, const SurveyRules& rules) {
  const BaselineRules& own = rules.baseline;
  const auto has_cancelled = [&](const Part& part) {
    return (part.count >= own.least_beside_peaks && part.spread(kSize) < own.few_peaks) ||
           own.cancelled * rules.eps * part.size() <= part.figures[kBaselineError][kUsual];
  };
  const double sized = count_of(parts, has_size);
  const double cancelled =
      count_of(parts, [&](const Part& part) { return has_size(part) && has_cancelled(part); });
  const Values sizes = figures_of(parts, kSize, kUsual);
  const double upper = nearly_largest(sizes, sized, own);
  const double usual = 2 * cancelled > sized ? upper : median(without_zeros(sizes));
  return each(parts, [&](const Part& part) {
    const double most =
        cancelled > 0 ? usual : part.size() * (own.rounding_of_small_part / rules.eps);
    return std::max({part.size(), rules.tiny, has_cancelled(part) ? upper : smaller(most, usual)});
  });
}

// The baseline's error in each part or, for their size, in its worse parts. Errors within a row are
// often alike, so the baseline can be lucky in a whole row.
Values units_beside_baseline(const Parts& parts, const Values& scales, Figure figure,
                             const SurveyRules& rules) {
  const BaselineRules& own = rules.baseline;
  Values units = figures_of(parts, kBaselineError, figure);
  Values relative(parts.size());
  std::ranges::transform(units, scales, relative.begin(), quotient);
  double elsewhere = nearly_largest(relative, static_cast<double>(parts.size()), own);
  for (size_t i = 0; i < parts.size(); ++i) {
    // An error in single elements could have struck any part.
    const bool is_stray = parts[i].spread(kBaselineError) < own.stray;
    elsewhere = larger(elsewhere, is_stray ? relative[i] : 0);
  }
  const double large =
      nearly_largest(figures_of(parts, kSize, figure), count_of(parts, has_size), own);
  const double least = fmax(own.noise * large, own.least_unit);
  for (size_t i = 0; i < parts.size(); ++i) {
    const double error = larger(elsewhere * scales[i], units[i]);
    const double rounding = rules.eps * scales[i];
    const double counted = smaller(own.times * error, own.most * rounding);
    units[i] = std::max({error, counted, own.least * rounding, least}) *
               (1 + own.luck / parts[i].spread(kError));
  }
  return units;
}

// Each part's size, or the median part's if that is more.
Values units_of_size(const Parts& parts, Figure figure, const SurveyRules& rules) {
  const Values sizes = figures_of(parts, kSize, figure);
  const double least = larger(median(without_zeros(sizes)), rules.tiny);
  return each(sizes, [&](double size) { return larger(size, least); });
}

// One figure of each part, beside what it is held against.
class Ratios {
 public:
  // `scales` is empty without a baseline.
  Ratios(const Parts& parts, const Values& scales, Figure figure, const SurveyRules& rules)
      : parts_(parts),
        figure_(figure),
        rules_(rules),
        units_(scales.empty() ? units_of_size(parts, figure, rules)
                              : units_beside_baseline(parts, scales, figure, rules)),
        ratios_(figures_of(parts, kError, figure)) {
    std::ranges::transform(ratios_, units_, ratios_.begin(), quotient);
  }

  Finding worst() const { return finding(std::ranges::max(ratios_), rules_.room_of_worst); }
  Finding middle() const { return finding(median(ratios_), rules_.room_of_median); }

  double rms() const {
    const double squares = std::inner_product(ratios_.begin(), ratios_.end(), ratios_.begin(), 0.0);
    return std::sqrt(squares / static_cast<double>(ratios_.size()));
  }

 private:
  Finding finding(double ratio, double room) const {
    const size_t at = first_near(ratios_, ratio, rules_.steadiness);
    const Part& part = parts_[at];
    const double other = rules_.has_baseline != 0 ? part.figures[kBaselineError][figure_] : 0;
    return {
        part.figures[kError][figure_], other, units_[at] * room, part.dim, part.start, part.stop};
  }

  const Parts& parts_;
  Figure figure_;
  const SurveyRules& rules_;
  Values units_, ratios_;
};

Finding worst_of(const std::vector<Finding>& findings, const Steadiness& rules) {
  const Values ratios = each(findings, [](const Finding& x) { return x.ratio(); });
  const double most = ratios.empty() ? 0 : std::ranges::max(ratios);
  return most > 0 ? findings[first_near(ratios, most, rules)] : Finding{};
}

// From how large on the sizes are far above all ordinary ones. Both lists are in order.
double cut_above_ordinary(const Values& sizes, const Values& shared, const FillRules& rules) {
  const auto below = [&](double size) { return std::ranges::lower_bound(shared, size); };
  const auto rank = static_cast<size_t>(rules.rank);
  size_t ordinary = 0;
  for (auto size = sizes.rbegin(); size != sizes.rend(); ++size) {
    const auto alike = below(*size / rules.flat);
    const auto count = std::ranges::upper_bound(shared, *size * rules.flat) - alike;
    const bool is_ordinary =
        static_cast<double>(count) < rules.least_repeats || below(*size / rules.apart) < alike;
    if (is_ordinary && ++ordinary == rank) {
      return *size * rules.gap;
    }
  }
  return sizes.size() < rank ? kNever : sizes[sizes.size() - rank] * rules.gap;
}

// To the middle of the lowest gap that has only fills above it.
double lowered_to_gap(double cut, const Values& sizes, const FillRules& rules) {
  const auto count = static_cast<double>(sizes.size());
  const auto end = std::ranges::lower_bound(sizes, cut);
  const double largest = end == sizes.begin() ? 0 : *(end - 1);
  double distinct = 0;
  for (int64_t i = std::ssize(sizes) - 1; static_cast<double>(i) >= rules.least_beside_gap; --i) {
    const double lower = sizes[i - 1];
    const double upper = sizes[i];
    const double above = count - static_cast<double>(i);
    distinct += upper > lower ? 1 : 0;
    const bool are_few =
        upper >= rules.gap * lower && distinct <= rules.most_fills && distinct < above;
    const bool is_mask = upper > rules.gap_of_mask * lower &&
                         largest <= rules.gap_of_mask * upper &&
                         smaller(above, count - above) >= rules.least_beside_mask &&
                         above >= rules.share_of_mask * count;
    cut = are_few || is_mask ? smaller(cut, std::sqrt(lower) * std::sqrt(upper)) : cut;
  }
  return cut;
}

}  // namespace

std::vector<double> survey(Cells cells, const Layout& layout, Numbers numbers) {
  const auto rules = rules_in<SurveyRules>(numbers);
  const auto scales_for = [&](const Parts& parts) {
    return rules.has_baseline != 0 ? scales_of(parts, rules) : Values{};
  };
  double evened = 0;
  std::vector<Finding> means;
  std::vector<Finding> maxima;
  std::vector<Finding> middles;
  std::vector<Finding> bands;
  for (const Layout::Family& family : layout.families) {
    const Parts slices = slices_of(cells, family, 1, rules.steadiness);
    if (slices.empty()) {
      continue;
    }
    const Values scales = scales_for(slices);
    const Ratios of_means(slices, scales, kUsual, rules);
    evened = larger(evened, of_means.rms());
    means.push_back(of_means.worst());
    middles.push_back(of_means.middle());
    maxima.push_back(Ratios(slices, scales, kLargest, rules).worst());
  }
  const auto sample = by_size(cells.subspan(kWholeCells, sample_count(layout.numel)));
  if (const Parts parts = bands_of(sample, rules); !parts.empty()) {
    bands.push_back(Ratios(parts, scales_for(parts), kUsual, rules).worst());
  }
  Values found{sample.empty() ? 0 : sample[(sample.size() - 1) / 2][kSize], evened};
  for (const auto* findings : {&means, &maxima, &middles, &bands}) {
    const auto [error, baseline, unit, dim, start, stop] = worst_of(*findings, rules.steadiness);
    found.insert(found.end(), {error, baseline, unit, dim, start, stop});
  }
  return found;
}

std::vector<double> worst_slices(Cells cells, const Layout& layout, Numbers numbers) {
  const auto rules = rules_in<SliceRules>(numbers);
  const auto least = larger<int64_t>(static_cast<int64_t>(rules.least_in_slice), 1);
  Values found;
  for (const Layout::Family& family : layout.families) {
    const int64_t in_each = layout.numel / family.size << family.shift;
    const int64_t joined = smaller(divide_up(least, in_each), family.count);
    Parts slices = slices_of(cells, family, joined, rules.steadiness);
    std::erase_if(slices, [&](const Part& part) { return part.count < rules.least_in_slice; });
    if (family.dim >= 0 && !slices.empty()) {
      const Values squares = figures_of(slices, kBaselineError, kUsual);
      const size_t at = first_near(squares, std::ranges::max(squares), rules.steadiness);
      const Part& part = slices[at];
      found.insert(found.end(),
                   {std::sqrt(squares[at]), part.dim, part.start, part.stop, part.count});
    }
  }
  return found;
}

FillSizes sizes_of_fill(Cells sample, Numbers numbers) {
  const auto rules = rules_in<FillRules>(numbers);
  const auto size_of = [](const double* x) { return x[kSize]; };
  auto elements = by_size(sample);
  const Values sizes = each(elements, size_of);
  std::erase_if(elements, [&](const double* x) {
    return !(larger(x[kError], x[kBaselineError]) <= x[kSize] * rules.nearness);
  });
  const Values shared = each(elements, size_of);
  FillSizes fill{.cut = lowered_to_gap(cut_above_ordinary(sizes, shared, rules), sizes, rules)};

  const std::span others(sizes.begin(), std::ranges::lower_bound(sizes, fill.cut));
  const auto square = [&](double size) { return size / others.back() * (size / others.back()); };
  const double total =
      std::transform_reduce(others.begin(), others.end(), 0.0, std::plus(), square);
  for (auto at = shared.begin(); at != shared.end() && *at < fill.cut;) {
    const double size = *at;
    const auto next = std::find_if(at, shared.end(), [&](double x) { return x > size; });
    const auto repeats = static_cast<double>(next - at);
    const bool is_all_that_is_left = sizes.back() >= fill.cut && next - at == std::ssize(others);
    if (repeats >= rules.least_repeats && repeats * square(size) > rules.hiding_share * total &&
        !is_all_that_is_left) {
      fill.low = fill.high = size;
      break;
    }
    at = next;
  }
  return fill;
}

}  // namespace torchclose::accuracy
