// The profile's work on one run. The loops are core/profile.h's, for the compiler to vectorize.
#pragma once

template <class T>
T total_of(const T* from, int64_t count) {
  Vector<T> even{};
  Vector<T> odd{};
  int64_t i = 0;
  for (; i + 2 * kLanes<T> <= count; i += 2 * kLanes<T>) {
    even += read_register<T>(from + i);
    odd += read_register<T>(from + i + kLanes<T>);
  }
  T total = lane_total<T>(even + odd);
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
    cells[i] = pooled(term, cells[i], from[i]);
  }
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
      write_terms_before<kMostUsed>(terms);
    } else if (any_missed_ || run_.mask != nullptr) {
      write_terms_before<kUnsummed>(terms);
    }
  }

  // Ranks the run in vectors, and shows `notable` only the pairs that could lead.
  void note(Notable& notable) const {
    if (!any_missed_) {
      return;
    }
    Rank<T> ranks[3][kMaxRun];
    Rank<T> highest[3] = {-1, -1, -1};
    const Tolerance tolerance = problem_.tolerance;
    const Rounding rounding = problem_.rounding;
    for (int64_t i = 0; i < run_.count; ++i) {
      const Differences<T> found = differences(a_[i], b_[i], rounding);
      const Gap<T> gap = measure(a_[i], b_[i], tolerance.symmetric);
      const Rank<T> unless_missed = missed_[i] - 1;
      const Rank<T> unless_finite = static_cast<Rank<T>>(is_finite(a_[i]) & is_finite(b_[i])) - 1;
      ranks[0][i] = rank_of(found.absolute) | unless_missed;
      ranks[1][i] = rank_of(found.relative) | unless_missed;
      ranks[2][i] =
          rank_of(gap.error / bound(gap.scale, tolerance)) | unless_missed | unless_finite;
      highest[0] = larger(ranks[0][i], highest[0]);
      highest[1] = larger(ranks[1][i], highest[1]);
      highest[2] = larger(ranks[2][i], highest[2]);
    }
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
      selected_[i] = mask == nullptr ? 1 : value_of(mask[i]);
      missed_[i] = selected_[i] & ~verdicts[i];
      any |= missed_[i];
    }
    any_missed_ = any != 0;
  }

  template <Term kEnd>
  void write_terms_before(RunTerms& __restrict terms) const {
    const Levels levels = problem_.levels;
    const Value* __restrict a = a_;
    const Value* __restrict b = b_;
    const int64_t count = run_.count;
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) {
      assess(a[i], b[i], selected_[i] != 0, missed_[i] != 0, levels, [&](Term term, T value) {
        if (term < kEnd) {
          reinterpret_cast<T*>(terms.each[term])[i] = value;
        }
      });
    }
    for (int term = 0; term < kEnd; ++term) {
      terms.totals[term] = total_of(reinterpret_cast<const T*>(terms.each[term]), count);
      // Signed terms can cancel.
      terms.present |= terms.totals[term] != 0 || term > kUnsummed ? 1U << term : 0U;
    }
  }

  const Run& run_;
  const ProfileProblem& problem_;
  const Value* a_;
  const Value* b_;
  Value reference_[kMaxRun];
  Rank<T> selected_[kMaxRun], missed_[kMaxRun];  // 0 or 1, as wide as the values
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
    ProfileKernels kernels{{}, assess_run<Value>, pool<Real<Value>>, pool_each<Real<Value>>};
    kernels.widen[kA] = widener<Value>(inputs[kA].dtype);
    kernels.widen[kB] = widener<Value>(inputs[kB].dtype);
    kernels.widen[kAtol] = problem.has(kAtol) ? widener<double>(inputs[kAtol].dtype) : nullptr;
    return kernels;
  });
}
