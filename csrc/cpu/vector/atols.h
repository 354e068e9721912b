// Merges a mask and a tensor atol into the one array of atols that the kernels read.
#pragma once

class AtolMarker {
 public:
  // Marks `count` entries, a register's worth at most. Writes a whole register.
  [[gnu::always_inline]] void mark(Doubles given, const Bool* mask, int64_t count, double* to) {
    uint64_t bytes = 0;
    memcpy(&bytes, mask, count);
    Vector<uint64_t> own_byte{};
    for (int lane = 0; lane < kLanes<double>; ++lane) {
      own_byte[lane] = uint64_t{0xff} << (8 * lane);
    }
    const Mask<double> left_out = (own_byte & bytes) == 0;
    const Doubles checked =
        given >= 0 ? vabs(given) : splat(std::numeric_limits<double>::quiet_NaN());
    const Doubles atols = left_out ? splat(kLeftOut) : checked;
    selected_ -= ~left_out;
    is_common_ &= (atols <= kMaxCommonTolerance) | (atols == kInfinity<double>);
    memcpy(to, &atols, sizeof(atols));
  }

  AtolSurvey survey() const {
    return {lane_total<int64_t>(selected_), lane_bits((Doubles)is_common_) != kAllLanes<double>};
  }

 private:
  Mask<double> selected_{};
  Mask<double> is_common_ = ~Mask<double>{};
};

// NOLINTNEXTLINE(misc-definitions-in-headers): once in each instruction set's namespace
AtolSurvey mark_atols(const Bool* mask, const double* shared, int64_t count, double* atols) {
  static constexpr Bool kAll[]{{1}, {1}, {1}, {1}, {1}, {1}, {1}, {1}};
  const Doubles shared_lanes = splat(shared == nullptr ? 0 : *shared);
  const int64_t mask_step = mask == nullptr ? 0 : 1;
  mask = mask == nullptr ? kAll : mask;
  AtolMarker marker;
  int64_t i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>) {
    marker.mark(shared == nullptr ? read_register<double>(atols + i) : shared_lanes,
                mask + i * mask_step, kLanes<double>, atols + i);
  }
  if (i < count) {
    marker.mark(shared == nullptr ? read_register<double>(atols + i) : shared_lanes,
                mask + i * mask_step, count - i, atols + i);
  }
  return marker.survey();
}
