// The profile's work on one run: in vectors, and for its tail and complex pairs one at a time.
#pragma once

// A run has a dozen totals, and adding their lanes in turn would take as long as finding them.
template <class T, size_t kBytes, class Lanes>
[[gnu::always_inline]] inline T total_by_halves(Lanes lanes) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return lanes[0] + lanes[1];
  } else {
    using Part [[gnu::vector_size(kBytes / 2)]] = T;
    Part halves[2];
    memcpy(halves, &lanes, kBytes);
    return total_by_halves<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

template <class T>
T total_of(const T* from, int64_t count) {
  Vector<T> even{};
  Vector<T> odd{};
  int64_t i = 0;
  for (; i + 2 * kLanes<T> <= count; i += 2 * kLanes<T>) {
    even += read_register<T>(from + i);
    odd += read_register<T>(from + i + kLanes<T>);
  }
  T total = total_by_halves<T, sizeof(Floats)>(even + odd);
  for (; i < count; ++i) {
    total += from[i];
  }
  return total;
}

template <class T>
void pool(const RunTerms& terms, Term term, int64_t begin, int64_t count, double& cell) {
  const T* from = reinterpret_cast<const T*>(terms.each[term]) + begin;
  if (term == kMostUsed) {
    for (int64_t i = 0; i < count; ++i) {
      cell = larger<double>(from[i], cell);
    }
  } else {
    cell += total_of(from, count);
  }
}

template <class T>
void pool_each(const RunTerms& terms, Term term, int64_t count, double* __restrict cells) {
  const T* __restrict from = reinterpret_cast<const T*>(terms.each[term]);
  for (int64_t i = 0; i < count; ++i) {
    cells[i] = pooled<double>(term, cells[i], from[i]);
  }
}

template <class T>
void stack(const RunTerms& terms, int64_t count, RunTerms& pile) {
  for (uint32_t rest = terms.present; rest != 0; rest &= rest - 1) {
    const auto term = static_cast<Term>(__builtin_ctz(rest));
    const T* __restrict from = reinterpret_cast<const T*>(terms.each[term]);
    T* __restrict to = reinterpret_cast<T*>(pile.each[term]);
    if ((pile.present >> term & 1U) == 0) {
      memset(to, 0, count * sizeof(T));
      pile.totals[term] = 0;
    }
    pile.totals[term] = pooled(term, pile.totals[term], terms.totals[term]);
    for (int64_t i = 0; i < count; ++i) {
      to[i] = pooled(term, to[i], from[i]);
    }
  }
  pile.present |= terms.present;
}

// Sets of terms, a bit for each.
inline constexpr uint32_t kAllCounts = (1U << kUnsummed) - 1;
inline constexpr uint32_t kAllSums = (1U << kMostUsed) - (1U << kError);

template <class Lanes>
[[gnu::always_inline]] inline void store(void* to, Lanes lanes) {
  memcpy(to, &lanes, sizeof(lanes));
}

template <class Value>
class RunAssessor {
 public:
  RunAssessor(const Run& run, const ProfileProblem& problem)
      : run_(run),
        problem_(problem),
        a_(static_cast<const Value*>(run.a)),
        b_(static_cast<const Value*>(run.b)) {
    if (run.factor != nullptr) {
      for (int64_t i = 0; i < run.count; ++i) {
        reference_[i] =
            transformed(b_[i], static_cast<T>(run.factor[i]), static_cast<T>(run.offset[i]));
      }
      b_ = reference_;
    }
    judge();
  }

  void write_terms(RunTerms& terms) const {
    terms.present = 0;
    if (problem_.detail.sums) {
      write_terms_among<kAllCounts | 1U << kUnsummed | kAllSums>(terms);
    } else if (any_missed_ || run_.mask != nullptr) {
      write_terms_among<kAllCounts>(terms);
    }
  }

  // Ranks the run, and shows `notable` only the pairs that could lead.
  void note(Notable& notable) const {
    if (!any_missed_) {
      return;
    }
    Ranks ranks;
    const auto highest = write_ranks(ranks);
    const Rounding rounding = problem_.rounding;
    const auto could_lead = [&](Rank<T> rank, Leader leader) {
      return rank >= 0 &&
             Leader{rank_of<double>(bit_cast<T>(rank)), run_.first_index}.beats(leader);
    };
    const Leader& last_worst = notable.by_tolerance_used[kWorstKept - 1];
    const bool absolute = could_lead(highest[0], notable.by_absolute);
    const bool relative = could_lead(highest[1], notable.by_relative);
    // The ranks know nothing of an element's own atol.
    const bool take_all = run_.atol != nullptr || could_lead(0, notable.first);
    if (!take_all && !absolute && !relative && !could_lead(highest[2], last_worst)) {
      return;
    }
    for (int64_t i = 0; i < run_.count; ++i) {
      if (missed_[i] != 0 &&
          (take_all || (absolute && ranks[0][i] == highest[0]) ||
           (relative && ranks[1][i] == highest[1]) || could_lead(ranks[2][i], last_worst))) {
        notable.add(a_[i], b_[i], run_.first_index + i * run_.index_stride, tolerance_at(i),
                    rounding);
      }
    }
  }

  void write_shades(RunTerms& terms, double* histogram) const {
    T* shades = reinterpret_cast<T*>(terms.each[kMostUsed]);
    terms.present |= 1U << kMostUsed;
    terms.totals[kMostUsed] = 0;
    for (int64_t i = 0; i < run_.count; ++i) {
      const double used =
          selected_[i] != 0 ? shade(a_[i], b_[i], missed_[i] != 0, tolerance_at(i)) : 0;
      shades[i] = static_cast<T>(used);
      terms.totals[kMostUsed] = larger<double>(shades[i], terms.totals[kMostUsed]);
      if (selected_[i] != 0 && used < kInfinity<double>) {
        ++histogram[histogram_bin(used)];
      }
    }
  }

 private:
  using T = Real<Value>;
  // By absolute difference, relative difference and tolerance used; -1 for a pair that has none.
  using Ranks = Rank<T>[3][kMaxRun];

  int64_t in_vectors() const { return kIsComplex<Value> ? 0 : run_.count / kLanes<T> * kLanes<T>; }

  // Returns the highest of each kind.
  std::array<Rank<T>, 3> write_ranks(Ranks& ranks) const {
    const Tolerance tolerance = problem_.tolerance;
    const Rounding rounding = problem_.rounding;
    const int64_t whole = in_vectors();
    if constexpr (!kIsComplex<Value>) {
      const ToleranceLanes<T> lanes(tolerance);
      const Vector<T> atol = splat(static_cast<T>(tolerance.atol));
      for (int64_t i = 0; i < whole; i += kLanes<T>) {
        const auto a = load<Value>(a_ + i);
        const auto b = load<Value>(b_ + i);
        const GapLanes<T> gap = measure_lanes<Value>(a, b, false);
        const Vector<T> absolute = rounded_lanes<T>(gap.error, rounding);
        const Vector<T> relative = absolute / rounded_lanes<T>(gap.scale, rounding);
        const Vector<T> limit =
            lanes.bound(measure_lanes<Value>(a, b, tolerance.symmetric).scale, atol);
        const Mask<T> close = ~read_register<Rank<T>>(missed_ + i);
        const Mask<T> finite = finite_lanes<Value>(a) & finite_lanes<Value>(b);
        store(ranks[0] + i, rank_lanes<T>(rounding.both_integers ? gap.error : absolute) | close);
        store(ranks[1] + i, rank_lanes<T>(rounded_lanes<T>(relative, rounding)) | close);
        store(ranks[2] + i, rank_lanes<T>(gap.error / limit) | close | ~finite);
      }
    }
    for (int64_t i = whole; i < run_.count; ++i) {
      const Differences<T> found = differences(a_[i], b_[i], rounding);
      const Gap<T> gap = measure(a_[i], b_[i], tolerance.symmetric);
      const Rank<T> unless_finite = is_finite(a_[i]) && is_finite(b_[i]) ? 0 : -1;
      ranks[0][i] = rank_of(found.absolute) | ~missed_[i];
      ranks[1][i] = rank_of(found.relative) | ~missed_[i];
      ranks[2][i] = rank_of(gap.error / bound(gap.scale, tolerance)) | ~missed_[i] | unless_finite;
    }
    std::array<Rank<T>, 3> highest{-1, -1, -1};
    for (int64_t i = 0; i < run_.count; ++i) {
      for (int kind = 0; kind < 3; ++kind) {
        highest[kind] = larger(ranks[kind][i], highest[kind]);
      }
    }
    return highest;
  }

  Tolerance tolerance_at(int64_t i) const {
    return run_.atol != nullptr ? for_ratios(problem_.tolerance, run_.atol[i]) : problem_.tolerance;
  }

  void judge() {
    bool close[kMaxRun];
    const int64_t count = run_.count;
    if (run_.atol == nullptr) {
      const Tolerance& tolerance = problem_.tolerance;
      write_verdicts<Row<Value, Value, Value, false>>(Batch::under(tolerance, a_, b_, count),
                                                      tolerance, close);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        close[i] = is_close(a_[i], b_[i], problem_.tolerance, run_.atol[i]);
      }
    }
    const auto* verdicts = reinterpret_cast<const uint8_t*>(close);
    const Bool* mask = run_.mask;
    Rank<T> any = 0;
    for (int64_t i = 0; i < count; ++i) {
      selected_[i] = mask == nullptr ? -1 : -static_cast<Rank<T>>(value_of(mask[i]));
      missed_[i] = selected_[i] & (verdicts[i] - 1);
      any |= missed_[i];
    }
    any_missed_ = any != 0;
  }

  // Writes `kWritten` for the whole vectors. Returns whether any pair has a term of `kWatched`.
  template <uint32_t kWritten, uint32_t kWatched>
  bool write_lanes(RunTerms& terms) const {
    const Levels levels = problem_.levels;
    const int64_t whole = in_vectors();
    const Value* a = a_;
    const Value* b = b_;
    Mask<T> seen{};
    for (int64_t i = 0; i < whole; i += kLanes<T>) {
      const auto sum = [&](Term term, Vector<T> values) {
        if ((kWritten >> term & 1U) != 0) {
          store(reinterpret_cast<T*>(terms.each[term]) + i, values);
        }
      };
      const auto count = [&](Term term, Mask<T> holds) {
        sum(term, kept<T>(holds, splat<T>(1)));
        seen |= (kWatched >> term & 1U) != 0 ? holds : Mask<T>{};
      };
      assess_lanes<Value>(load<Value>(a + i), load<Value>(b + i),
                          read_register<Rank<T>>(selected_ + i),
                          read_register<Rank<T>>(missed_ + i), levels, count, sum);
    }
    return lane_bits((Vector<T>)seen) != 0;
  }

  template <uint32_t kWanted>
  void write_terms_among(RunTerms& terms) const {
    constexpr uint32_t kUsual = kWanted & (1U << kMismatches | 1U << kMarginal | kAllSums);
    uint32_t written = kWanted;
    if constexpr (!kIsComplex<Value>) {
      if (write_lanes<kUsual, kWanted & ~kUsual>(terms) || in_vectors() < run_.count) {
        write_lanes<kWanted & ~kUsual, 0>(terms);
      } else {
        written = kUsual;
      }
    }
    for (int64_t i = in_vectors(); i < run_.count; ++i) {
      assess(a_[i], b_[i], selected_[i] != 0, missed_[i] != 0, problem_.levels,
             [&](Term term, T value) { reinterpret_cast<T*>(terms.each[term])[i] = value; });
    }
    for (; written != 0; written &= written - 1) {
      const int term = __builtin_ctz(written);
      terms.totals[term] = total_of(reinterpret_cast<const T*>(terms.each[term]), run_.count);
      // Signed terms can cancel.
      terms.present |= terms.totals[term] != 0 || term > kUnsummed ? 1U << term : 0U;
    }
  }

  const Run& run_;
  const ProfileProblem& problem_;
  const Value* a_;
  const Value* b_;
  Value reference_[kMaxRun];
  Rank<T> selected_[kMaxRun], missed_[kMaxRun];  // all bits or none, as wide as the values
  bool any_missed_ = false;
};

template <class Value>
void assess_run(const Run& run, const ProfileProblem& problem, RunTerms& terms,
                const ProfileTarget& target) {
  const RunAssessor<Value> assessor(run, problem);
  assessor.write_terms(terms);
  if (problem.detail.notable) {
    assessor.note(*target.notable);
  }
  if (problem.detail.picture) {
    assessor.write_shades(terms, target.histogram);
  }
}

// NOLINTNEXTLINE(misc-definitions-in-headers): once in each instruction set's namespace
ProfileKernels profile_kernels_for(const ProfileProblem& problem) {
  const Operand* inputs = problem.inputs;
  return visit_arithmetic(inputs[kA].dtype, inputs[kB].dtype, [&]<class Value>(Value) {
    ProfileKernels kernels{
        {}, assess_run<Value>, stack<Real<Value>>, pool<Real<Value>>, pool_each<Real<Value>>};
    kernels.widen[kA] = widener<Value>(inputs[kA].dtype);
    kernels.widen[kB] = widener<Value>(inputs[kB].dtype);
    kernels.widen[kAtol] = problem.has(kAtol) ? widener<double>(inputs[kAtol].dtype) : nullptr;
    return kernels;
  });
}
