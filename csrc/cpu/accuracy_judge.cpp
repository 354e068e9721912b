#include "cpu/accuracy_judge.h"

#include <algorithm>

#include "cpu/subnormals.h"

namespace torchclose::accuracy {
namespace {

constexpr int64_t kMaxBands = 16;
constexpr int64_t kEnoughInBand = 8;

// The least that a baseline's error counts as, in roundings: that of rounding once.
constexpr double kLeastLargest = 0.5;
constexpr double kLeastPooled = 0.25;
// Where the baseline is off by so many roundings of a part's own size, the part has cancelled.
constexpr double kCancelled = 16;
// Fills are at least so many times as large as the other values.
constexpr double kFillGap = 16;
constexpr double kHugeFill = 9000;
// The worst of many parts is worse than the whole by chance alone.
constexpr double kRoomOfWorst = 2;
constexpr double kRoomOfMedian = 1.1;

// A slice, or a band of values of like size.
struct Part {
  double count;
  double usual[kQuantities];  // a slice's means, or a band's medians
  double maxima[kQuantities];
  double dim, start, stop;

  // How many elements its error effectively rests on.
  double spread(Quantity q) const { return maxima[q] > 0 ? count * usual[q] / maxima[q] : count; }
};

using Figures = double (Part::*)[kQuantities];

double ranked(std::vector<double>& values, size_t rank) {
  if (values.empty()) {
    return 0;
  }
  std::nth_element(values.begin(), values.begin() + static_cast<ptrdiff_t>(rank), values.end());
  return values[rank];
}

double median(std::vector<double>& values) { return ranked(values, (values.size() - 1) / 2); }

// A few outliers do not move it.
double nearly_largest(std::vector<double>& values) {
  return ranked(values, values.size() - 1 - smaller<size_t>((values.size() + 12) / 16, 3));
}

// What a baseline's error counts as. On few elements a baseline can be accurate by luck. In
// float32 and float64 a kernel has no wider accumulator to give it a lead, and another order of
// summation alone changes the error several times over. Neither excuses more than a few roundings.
double counted_as(double error, double rounding, double least, double count,
                  const Setting& setting) {
  const double few = 1 / larger(count, 1.0);
  if (setting.eps > 0 && setting.eps < 1e-6) {
    return std::max({error, (2 + 30 * few) * rounding,
                     smaller((3 + 12 * few) * error, (32 + 1000 * few) * rounding)});
  }
  return std::max({error, (least + (1 - least) * few) * rounding,
                   smaller((1 + 3 * few) * error, 4 * rounding)});
}

// What the parts of one family are measured against.
class Yardstick {
 public:
  Yardstick(const std::vector<Part>& parts, Figures figures, const Setting& setting)
      : setting_(setting) {
    std::vector<double> sizes;
    std::vector<double> of_figures;
    size_t cancelled = 0;
    for (const Part& part : parts) {
      if (part.usual[kSize] > 0) {
        sizes.push_back(part.usual[kSize]);
        of_figures.push_back((part.*figures)[kSize]);
        cancelled += may_have_cancelled(part) ? 1 : 0;
      }
    }
    upper_ = nearly_largest(sizes);
    typical_ = 2 * cancelled > sizes.size() ? upper_ : median(sizes);
    const double of_float = smaller<double>(setting.eps, kEpsilon<float>);
    noise_ = setting.eps > 0 ? 4 * of_float * nearly_largest(of_figures) : 0.5;
  }

  // The size of the values that a part's errors may come from.
  double scale(const Part& part) const {
    return std::max(
        {part.usual[kSize], may_have_cancelled(part) ? upper_ : typical_, setting_.tiny});
  }

  // A kernel that works in float32 may leave its noise anywhere, as in the tails of 1 + erf(x).
  double noise() const { return noise_; }

 private:
  bool may_have_cancelled(const Part& part) const {
    // Here it takes only one element to cancel, as in the gradient of a sharp softmax.
    const bool is_peaked = part.count >= 16 && part.spread(kSize) < 4;
    return is_peaked || kCancelled * setting_.eps * part.usual[kSize] <= part.usual[kBaselineError];
  }

  const Setting& setting_;
  double typical_, upper_, noise_;
};

std::vector<Finding> against_sizes(const std::vector<Part>& parts, Figures figures, double tiny) {
  std::vector<double> sizes;
  for (const Part& part : parts) {
    if (part.usual[kSize] > 0) {
      sizes.push_back((part.*figures)[kSize]);
    }
  }
  const double least = larger(median(sizes), tiny);
  std::vector<Finding> findings;
  findings.reserve(parts.size());
  for (const Part& part : parts) {
    const double* own = part.*figures;
    findings.push_back(
        {own[kError], 0, larger(own[kSize], least), part.dim, part.start, part.stop});
  }
  return findings;
}

// A part may have the error that the baseline has there, or, for its size, has in its worse parts:
// errors within a row are often alike, so the baseline can be lucky in a whole row.
std::vector<Finding> against_baseline(const std::vector<Part>& parts, Figures figures,
                                      const Setting& setting) {
  const Yardstick yardstick(parts, figures, setting);
  std::vector<double> relative;
  // An error in single elements, as where a threshold is crossed, could have struck any part.
  double stray = 0;
  for (const Part& part : parts) {
    relative.push_back(quotient((part.*figures)[kBaselineError], yardstick.scale(part)));
    stray = part.spread(kBaselineError) < 2.5 ? larger(relative.back(), stray) : stray;
  }
  const double elsewhere = larger(nearly_largest(relative), stray);
  std::vector<Finding> findings;
  findings.reserve(parts.size());
  for (const Part& part : parts) {
    const double* own = part.*figures;
    const double scale = yardstick.scale(part);
    const double unit = counted_as(larger(elsewhere * scale, own[kBaselineError]),
                                   setting.eps * scale, kLeastPooled, kInfinity<double>, setting);
    findings.push_back({own[kError], own[kBaselineError],
                        larger(unit, yardstick.noise()) * (1 + 3 / part.spread(kError)), part.dim,
                        part.start, part.stop});
  }
  return findings;
}

std::vector<Part> slices_of(const Totals* cells, const Layout::Family& family) {
  std::vector<Part> slices;
  slices.reserve(family.count);
  for (int64_t i = 0; i < family.count; ++i) {
    if (const Totals& cell = cells[family.first_cell + i]; cell.count > 0) {
      Part& slice = slices.emplace_back(
          Part{cell.count,
               {},
               {},
               static_cast<double>(family.dim),
               static_cast<double>(i << family.shift),
               static_cast<double>(smaller((i + 1) << family.shift, family.size))});
      for (int q = 0; q < kQuantities; ++q) {
        slice.usual[q] = smaller(cell.sums[q] / cell.count, cell.maxima[q]);
        slice.maxima[q] = cell.maxima[q];
      }
    }
  }
  return slices;
}

// Medians, since a band also holds large values that have cancelled, with their large errors.
std::vector<Part> bands_of(const std::vector<const Totals*>& sample) {
  const size_t count = smaller<size_t>(sample.size() / kEnoughInBand, kMaxBands);
  std::vector<Part> bands;
  std::vector<double> values;
  for (size_t i = 0; i < count; ++i) {
    const size_t begin = sample.size() * i / count;
    const size_t end = sample.size() * (i + 1) / count;
    Part& band = bands.emplace_back(Part{static_cast<double>(end - begin),
                                         {},
                                         {},
                                         -1,
                                         sample[begin]->sums[kSize],
                                         sample[end - 1]->sums[kSize]});
    for (int q = 0; q < kQuantities; ++q) {
      values.clear();
      for (size_t at = begin; at < end; ++at) {
        values.push_back(sample[at]->sums[q]);
      }
      band.usual[q] = median(values);
    }
  }
  return bands;
}

// By size, and without zeros, fills or what the mask leaves out.
std::vector<const Totals*> sorted_sample(const Totals* cells, int64_t numel) {
  std::vector<const Totals*> sample;
  for (const Totals& cell : std::span(cells + kWholeCells, sample_count(numel))) {
    if (cell.sums[kSize] > 0) {
      sample.push_back(&cell);
    }
  }
  std::ranges::stable_sort(sample, {}, [](const Totals* cell) { return cell->sums[kSize]; });
  return sample;
}

// The elements of one of the first cells, which may have others' squares to add.
struct Population {
  Totals squares, tiny, huge;

  // Unlike a norm it cannot overflow.
  double rms(Quantity q) const {
    const auto root = [&](const Totals& cell) {
      return std::sqrt(quotient(cell.sums[q], squares.count));
    };
    return std::hypot(std::hypot(root(huge) * kRescale, root(squares)), root(tiny) / kRescale);
  }
};

// Whether what may be fills stands apart from the rest as a mask does. Without a baseline, right
// values can fail by themselves, so it must also be one value, or a huge one.
bool is_mask(const Population& fills, const Population& rest, const Setting& setting) {
  const double size = fills.rms(kSize);
  return size > 0 && size >= kFillGap * rest.rms(kSize) && size >= 4 * rest.squares.maxima[kSize] &&
         (setting.has_baseline || size >= kHugeFill || fills.squares.maxima[kSize] <= 1.05 * size);
}

Conclusions judge_whole(const Population& all, const Setting& setting) {
  const double* maxima = all.squares.maxima;
  const double size = maxima[kSize];
  const double rms = all.rms(kSize);
  Conclusions found{};
  found.largest_size = size;
  found.largest = {maxima[kError], 0, size};
  found.l2 = {quotient(all.rms(kError), rms), 0, 1};
  if (!setting.has_baseline) {
    return found;
  }
  // How many elements the figures effectively rest on.
  const double count = 2 * all.squares.count * std::pow(quotient(rms, size), 2) - 1;
  found.largest.baseline = maxima[kBaselineError];
  found.largest.unit = counted_as(found.largest.baseline, setting.eps * larger(size, setting.tiny),
                                  kLeastLargest, count, setting);
  found.l2.baseline = quotient(all.rms(kBaselineError), rms);
  found.l2.unit = size > 0
                      ? counted_as(found.l2.baseline, setting.eps * larger(setting.tiny / rms, 1.0),
                                   kLeastPooled, count, setting)
                      : kInfinity<double>;
  return found;
}

// With the fills or without them, whichever is worse.
Conclusions judge_whole(const Population& fills, const Population& rest, const Setting& setting) {
  Population all = rest;
  all.squares.merge(fills.squares);
  const Conclusions with = judge_whole(all, setting);
  if (!is_mask(fills, rest, setting) || rest.rms(kSize) == 0) {
    return with;
  }
  Conclusions without = judge_whole(rest, setting);
  without.fills = fills.squares.count;
  const auto badness = [&](const Conclusions& found) {
    return larger(found.l2.ratio(), setting.has_baseline ? found.largest.ratio() : 0);
  };
  return badness(without) >= badness(with) ? without : with;
}

}  // namespace

Conclusions judge(const Totals* cells, const Layout& layout, const Setting& setting) {
  const cpu::KeepSubnormals guard;
  const Totals& tallies = cells[kTallies];
  const Population fills{cells[kFills], {}, {}};
  const Population rest{cells[kSquares], cells[kTinySquares], cells[kHugeSquares]};
  Conclusions found = judge_whole(fills, rest, setting);
  found.selected = tallies.count;
  found.nonfinite = tallies.sums[kError];
  found.baseline_nonfinite = setting.has_baseline ? tallies.sums[kBaselineError] : 0;
  const std::vector<const Totals*> sample = sorted_sample(cells, layout.numel);
  found.typical_size = sample.empty() ? 0 : sample[(sample.size() - 1) / 2]->sums[kSize];
  // Most values are only large and negative. The parts lack them, so their sizes would mislead.
  if (!setting.has_baseline && fills.squares.count > rest.squares.count &&
      !is_mask(fills, rest, setting)) {
    return found;
  }

  const auto findings_of = [&](const std::vector<Part>& parts, Figures figures) {
    return setting.has_baseline ? against_baseline(parts, figures, setting)
                                : against_sizes(parts, figures, setting.tiny);
  };
  const auto keep_worst = [&](Finding& worst, std::span<const Finding> findings, double room) {
    for (Finding finding : findings) {
      finding.unit *= setting.has_baseline ? room : 1;
      worst = finding.ratio() > worst.ratio() ? finding : worst;
    }
  };
  for (const Layout::Family& family : layout.families) {
    const std::vector<Part> slices = slices_of(cells, family);
    if (slices.empty()) {
      continue;
    }
    keep_worst(found.slice_largest, findings_of(slices, &Part::maxima), kRoomOfWorst);
    std::vector<Finding> findings = findings_of(slices, &Part::usual);
    keep_worst(found.slice, findings, kRoomOfWorst);
    double squares = 0;
    for (const Finding& finding : findings) {
      squares += finding.ratio() * finding.ratio();
    }
    found.evened = larger(std::sqrt(squares / static_cast<double>(findings.size())), found.evened);
    const auto middle = findings.begin() + static_cast<ptrdiff_t>((findings.size() - 1) / 2);
    std::ranges::nth_element(findings, middle, {}, &Finding::ratio);
    keep_worst(found.median_slice, {middle, 1}, kRoomOfMedian);
  }
  keep_worst(found.band, findings_of(bands_of(sample), &Part::usual), kRoomOfWorst);
  return found;
}

}  // namespace torchclose::accuracy
