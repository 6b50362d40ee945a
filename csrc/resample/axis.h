// Which sources a result reads along one axis, and with which weights: its taps.
// `in` and `out` are the sizes of the forward pass. Backward, results lie along `in` and sources along `out`.
#pragma once

#include <cmath>

#include "common/grid.h"

namespace repro {

enum class AxisMode { kNearest, kNearestExact, kLinear, kReplicate, kReflect };  // the last two only backward

struct Span {
  int64_t begin, end;
};

// A run of sources, followed by up to two mirror images.
struct Taps {
  Span run;
  int64_t count, mirror, last_mirror;

  REPRO_HD int64_t operator[](int64_t k) const {
    return k < run.end - run.begin ? run.begin + k : k + 1 < count ? mirror : last_mirror;
  }
};

struct AxisMap {
  // Up to this size, nearest positions are rounded to float32 as torch's are. Past it, that loses whole
  // elements.
  static constexpr int64_t kLongAxis = 1 << 22;

  AxisMode mode = AxisMode::kNearest;
  bool backward = false;
  int64_t in = 1, out = 1;
  int64_t before = 0;  // padding
  double scale = 0;    // as the caller gave it; 0 to take it from the sizes
  double ratio = 1;    // input positions for each output position
  double centre = 0;   // of an element: 0.5 or 0
  // An output that lies on an input weighs the next one with 0, which makes NaN of an infinity there. So does
  // torch where its float32 position is exact. From this input on, it may round to either side.
  double first_inexact = INFINITY;
  double inverse = 1;  // of the ratio

  static AxisMap padding(AxisMode mode, int64_t in, int64_t out, int64_t before) {
    return {mode, true, in, out, before};
  }

  static AxisMap interpolation(AxisMode mode, bool backward, int64_t in, int64_t out, double scale,
                               bool align_corners) {
    if (in == out) return {AxisMode::kNearest, backward, in, out};
    AxisMap map{mode,
                backward,
                in,
                out,
                0,
                greater(scale, 0.0),
                scale > 0 ? 1 / scale : static_cast<double>(in) / out};
    if (align_corners) map.ratio = out > 1 ? static_cast<double>(in - 1) / (out - 1) : 0;
    map.inverse = 1 / map.ratio;
    map.centre = mode == AxisMode::kNearest || align_corners ? 0 : 0.5;
    if (static_cast<float>(map.ratio) != map.ratio)
      map.first_inexact = map.centre > 0 && map.unclamped(llrint(0.5 / map.ratio - 0.5)) == 0 ? 0 : 1;
    return map;
  }

  bool copies() const { return in == out && before == 0; }
  REPRO_HD int64_t results() const { return backward ? in : out; }
  REPRO_HD int64_t sources() const { return backward ? out : in; }

  // The sources of results `first` to `last` lie in this span.
  REPRO_HD Span window(int64_t first, int64_t last) const {
    if (!backward) return {input_of(first), lesser(input_of(last) + 1 + linear(), in)};
    if (mode != AxisMode::kReflect) return {first_output(first - linear()), first_output(last + 1)};
    const int64_t turn = before + 2 * (in - 1);
    return {clamp(first <= before ? before - last : before + first),
            clamp((turn - last < out ? turn - first : before + last) + 1)};
  }

  REPRO_HD Taps taps(int64_t result) const {
    Taps taps{mode == AxisMode::kReflect ? Span{clamp(before + result), clamp(before + result + 1)}
                                         : window(result, result)};
    if (!backward && reads_one(result)) taps.run.end = taps.run.begin + 1;
    while (backward && taps.run.begin < taps.run.end && reads_one(taps.run.begin) &&
           input_of(taps.run.begin) < result)
      ++taps.run.begin;
    taps.count = taps.run.end - taps.run.begin;
    if (mode != AxisMode::kReflect) return taps;
    const int64_t left = before - result, right = before + 2 * (in - 1) - result;
    if (result > 0 && left >= 0 && left < out) ++taps.count, taps.mirror = taps.last_mirror = left;
    if (result < in - 1 && right >= 0 && right < out) ++taps.count, taps.last_mirror = right;
    return taps;
  }

  REPRO_HD double weight(int64_t result, int64_t source) const {
    if (!linear()) return 1;
    return 1 - fabs(position(backward ? source : result) - static_cast<double>(backward ? result : source));
  }

  // What a sum starts from. -0 keeps the sign of a zero; torch adds a gradient's terms to +0.
  REPRO_HD float start() const { return backward ? 0.f : -0.f; }

  // No result has more taps.
  int64_t most_taps() const {
    if (!backward) return 1 + linear();
    if (mode == AxisMode::kReflect) return 3;
    // The slack is for positions in float32. The ends also take all outputs that fall outside the input.
    int64_t most = static_cast<int64_t>(lesser<double>((1 + linear()) / ratio + out * 0x1p-21 + 1, out));
    if (ratio == 1) most = 1 + linear();
    for (const int64_t end : {int64_t{0}, lesser<int64_t>(1, in - 1), in - 1})
      most = greater(most, taps(end).count);
    return most;
  }

 private:
  REPRO_HD int linear() const { return mode == AxisMode::kLinear; }
  REPRO_HD int64_t clamp(int64_t output) const { return lesser(greater<int64_t>(output, 0), out); }

  // The fused multiply-add is spelled out, so that the planner and the GPU round alike. A position that only
  // the rounding of `ratio` keeps from being whole is made whole.
  REPRO_HD double unclamped(int64_t output) const {
    const double found = fma(ratio, output + centre, -centre), whole = rint(found);
    return fabs(found - whole) <= (whole + 1) * 0x1p-50 ? whole : found;
  }

  REPRO_HD double position(int64_t output) const {
    return lesser(greater(unclamped(output), 0.0), static_cast<double>(in - 1));
  }

  // Whether an output's second tap is left out, since its weight is 0 and torch's need not be.
  REPRO_HD bool reads_one(int64_t output) const {
    if (!linear()) return false;
    const double at = position(output);
    return at >= first_inexact && at == rint(at);
  }

  // The first input that an output reads. It never falls as the output rises.
  REPRO_HD int64_t input_of(int64_t output) const {
    if (linear()) return static_cast<int64_t>(position(output));
    int64_t input;
    if (ratio == 1) {
      input = output - before;
    } else if (in <= kLongAxis && out <= kLongAxis) {
      input = static_cast<int64_t>(static_cast<float>(output + centre) * static_cast<float>(ratio));
    } else if (scale > 0) {
      input = static_cast<int64_t>((output + centre) / scale);
    } else {
      // The estimate is off by one at most. The remainder is small, so it does not matter that its terms
      // wrap.
      input = static_cast<int64_t>((output + centre) * ratio);
      const auto remainder =
          static_cast<int64_t>(uint64_t(2 * output + (centre > 0)) * in - uint64_t(2 * input) * out);
      input += (remainder >= 2 * out) - (remainder < 0);
    }
    return lesser(greater<int64_t>(input, 0), in - 1);
  }

  // The first output whose input_of is `input` or more; `out` if there is none.
  REPRO_HD int64_t first_output(int64_t input) const {
    if (input <= 0) return 0;
    if (input >= in) return out;
    if (ratio == 1 && !linear()) return clamp(before + input);
    const double estimate = (input + linear() * centre) * inverse - centre;
    int64_t output = clamp(static_cast<int64_t>(ceil(lesser(estimate, 0x1p62))));
    while (output > 0 && input_of(output - 1) >= input) --output;
    while (output < out && input_of(output) < input) ++output;
    return output;
  }
};

}  // namespace repro
