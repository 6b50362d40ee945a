// The separable weighted sum for whatever fits no tile: very long axes, or hundreds of taps for one result.
// Idea: a thread finds the taps of one result and adds them in float64.
// Bound: index arithmetic.
#pragma once

#include "common/chunks.h"
#include "resample/resample.h"

namespace repro {

template <class T>
struct DirectResample {
  static constexpr const char* kName = "direct resample";
  static constexpr int kResident = 2;

  const T* src;
  T* dst;
  int64_t count;
  AxisMap maps[3];  // depth, height, width
  Divisor sizes[3], channels;

  explicit DirectResample(const ResampleParams& p)
      : src(static_cast<const T*>(p.src)),
        dst(static_cast<T*>(p.dst)),
        count(p.planes * p.channels),
        maps{p.depth, p.height, p.width},
        channels(p.channels) {
    for (int d = 0; d < 3; ++d) sizes[d] = Divisor(maps[d].results()), count *= sizes[d].value;
  }

  REPRO_HD void operator()(const Block& block) const {
    block.threads([&](int thread) {
      const int64_t index = block.index * kBlockThreads + thread;
      if (index >= count) return;
      const Division<int64_t> channel = channels.divide(index), x = sizes[2].divide(channel.quotient);
      const Division<int64_t> y = sizes[1].divide(x.quotient), z = sizes[0].divide(y.quotient);
      const Taps deep = maps[0].taps(z.remainder), high = maps[1].taps(y.remainder),
                 wide = maps[2].taps(x.remainder);
      double sum = maps[2].start();
      REPRO_NO_UNROLL
      for (int64_t i = 0; i < deep.count; ++i) {
        REPRO_NO_UNROLL
        for (int64_t j = 0; j < high.count; ++j) {
          const int64_t row =
              ((z.quotient * maps[0].sources() + deep[i]) * maps[1].sources() + high[j]) * maps[2].sources();
          const double weight = maps[0].weight(z.remainder, deep[i]) * maps[1].weight(y.remainder, high[j]);
          REPRO_NO_UNROLL
          for (int64_t k = 0; k < wide.count; ++k) {
            sum += weight * maps[2].weight(x.remainder, wide[k]) *
                   widen(src[(row + wide[k]) * channels.value + channel.remainder]);
          }
        }
      }
      dst[index] = round_to<T>(static_cast<Accumulator<T>>(sum));
    });
  }
};

}  // namespace repro
