// The separable weighted sum with no tables: for long lines, whose tables would be as large as the tensor,
// and for whatever else fits no tile. Idea: a thread finds the taps of one position, and uses them for many
// planes, eight at a time. Bound: memory with narrow accesses; index arithmetic where the planes are few.
#pragma once

#include "common/chunks.h"
#include "resample/resample.h"

namespace repro {

// With kLine only the width is resampled, and the other two axes count as planes.
template <class T, bool kLine>
struct DirectResample {
  using Value = std::conditional_t<kLine, Accumulator<T>, double>;  // a volume may have hundreds of taps
  static constexpr const char* kName = "direct resample";
  static constexpr int kResident = kLine ? 4 : 2, kTogether = 8, kMostPlanes = 32;

  const T* src;
  T* dst;
  AxisMap maps[3];  // depth, height, width
  Divisor sizes[3], channels, plane_blocks;
  int64_t planes, src_plane, dst_plane;
  int block_planes;

  DirectResample(const ResampleParams& p, int multiprocessors)
      : src(static_cast<const T*>(p.src)),
        dst(static_cast<T*>(p.dst)),
        maps{p.depth, p.height, p.width},
        channels(p.channels),
        planes(p.planes * (kLine ? p.depth.in * p.height.in : 1)),
        src_plane(p.channels),
        dst_plane(p.channels) {
    for (int d = kLine ? 2 : 0; d < 3; ++d)
      sizes[d] = Divisor(maps[d].results()), src_plane *= maps[d].sources(), dst_plane *= maps[d].results();
    plane_blocks = Divisor(ceil_div(dst_plane, kBlockThreads));
    const int64_t fills = planes * plane_blocks.value / (16 * multiprocessors) / kTogether * kTogether;
    block_planes = static_cast<int>(lesser<int64_t>(greater<int64_t>(fills, kTogether), kMostPlanes));
  }

  int64_t blocks() const { return plane_blocks.value * ceil_div(planes, block_planes); }

  REPRO_HD void operator()(const Block& block) const {
    const Division<int64_t> at = plane_blocks.divide(block.index);
    const int64_t first = at.quotient * block_planes;
    const int count = static_cast<int>(lesser<int64_t>(planes - first, block_planes));
    block.threads([&](int thread) {
      const int64_t index = at.remainder * kBlockThreads + thread;
      if (index >= dst_plane) return;
      const Division<int64_t> channel = channels.divide(index);
      Place place{{0, 0, channel.quotient}};
      if constexpr (!kLine) {
        const Division<int64_t> x = sizes[2].divide(channel.quotient), y = sizes[1].divide(x.quotient);
        place = {{y.quotient, y.remainder, x.remainder},
                 {maps[0].taps(y.quotient), maps[1].taps(y.remainder)}};
      }
      place.taps[2] = maps[2].taps(place.result[2]);
      REPRO_NO_UNROLL
      for (int plane = 0; plane < count; plane += kTogether) {
        const Sums sums =
            blend(place, src + ((first + plane) * src_plane + channel.remainder), count - plane);
        T* target = dst + ((first + plane) * dst_plane + index);
        REPRO_UNROLL
        for (int r = 0; r < kTogether; ++r, target += dst_plane) {
          if (r < count - plane) *target = round_to<T>(static_cast<Accumulator<T>>(sums[r]));
        }
      }
    });
  }

 private:
  using Sums = Array<Value, kTogether>;
  struct Place {
    int64_t result[3];
    Taps taps[3];
  };

  REPRO_HD Sums blend(const Place& place, const T* source, int count) const {
    Sums sums;
    REPRO_UNROLL
    for (int r = 0; r < kTogether; ++r) sums[r] = maps[2].start();
    if constexpr (kLine) return add_row(sums, place, source, 1, count), sums;
    const Taps &deep = place.taps[0], &high = place.taps[1];
    REPRO_NO_UNROLL
    for (int64_t i = 0; i < deep.count; ++i) {
      REPRO_NO_UNROLL
      for (int64_t j = 0; j < high.count; ++j) {
        const int64_t row = (deep[i] * maps[1].sources() + high[j]) * maps[2].sources() * channels.value;
        const double weight =
            maps[0].weight(place.result[0], deep[i]) * maps[1].weight(place.result[1], high[j]);
        add_row(sums, place, source + row, weight, count);
      }
    }
    return sums;
  }

  REPRO_HD void add_row(Sums& sums, const Place& place, const T* row, double scale, int count) const {
    const Taps& wide = place.taps[2];
    REPRO_NO_UNROLL
    for (int64_t k = 0; k < wide.count; ++k) {
      const T* source = row + wide[k] * channels.value;
      T values[kTogether] = {};
      REPRO_UNROLL
      for (int r = 0; r < kTogether; ++r, source += src_plane) {
        if (r < count) values[r] = *source;
      }
      const auto weight = static_cast<Value>(scale * maps[2].weight(place.result[2], wide[k]));
      REPRO_UNROLL
      for (int r = 0; r < kTogether; ++r) sums[r] += weight * widen(values[r]);
    }
  }
};

}  // namespace repro
