// Normalizes with known statistics, or gives the gradient of that.
// Idea: a thread looks up its channels' coefficients once, and then streams chunks (see walk.h).
// Bound: memory. Forward, it reads x and writes out; backward, it reads the gradient too.
#pragma once

#include <cmath>

#include "norm/walk.h"

namespace repro {

struct alignas(16) Pair {
  double first, second;
  REPRO_HD void operator+=(const Pair& other) { first += other.first, second += other.second; }
};

template <class T>
REPRO_HD Accumulator<T> read(const NormVector& vector, int64_t i, Accumulator<T> absent = 0) {
  if (!vector.data) return absent;
  if (sizeof(T) == 2 && vector.dtype == DType::kF32) return static_cast<const float*>(vector.data)[i];
  return widen(static_cast<const T*>(vector.data)[i]);
}

template <class T>
REPRO_HD void write(const NormVector& vector, int64_t i, double value) {
  if (!vector.data) return;
  if (sizeof(T) == 2 && vector.dtype == DType::kF32) {
    static_cast<float*>(vector.data)[i] = static_cast<float>(value);
  } else {
    static_cast<T*>(vector.data)[i] = round_to<T>(static_cast<Accumulator<T>>(value));
  }
}

// y = (x - mean) * scale + shift, for the elements of a chunk.
template <class T>
struct Affine {
  using Value = Accumulator<T>;
  struct Channel {
    Value mean, scale, shift;
    Value slope, offset;  // backward: what reaches x through the statistics is (x - mean) * slope + offset
  };

  NormVector weight, bias, mean, rstd;

  explicit Affine(const NormParams& p) : weight(p.weight), bias(p.bias), mean(p.mean), rstd(p.rstd) {}

  REPRO_HD Channel look_up(int64_t statistic, int64_t channel) const {
    return {read<T>(mean, statistic), read<T>(rstd, statistic) * read<T>(weight, channel, 1),
            read<T>(bias, channel)};
  }
};

template <class T, bool kBackward>
struct NormApply {
  static constexpr const char* kName = "norm apply";
  static constexpr int kResident = kBackward ? 2 : 3;

  Walk walk;
  Affine<T> affine;
  const T *x, *grad;
  T* out;
  const Pair* slopes;  // backward: slope and offset of each statistic; null if these do not depend on x

  REPRO_HD void operator()(const Block& block) const {
    block.threads([&](int thread) {
      const Lane lane = walk.lane<T>(block.index, thread);
      if (!lane.active || lane.first >= lane.end) return;
      const auto channels = walk.per_element<T>(lane, [&](int, int64_t sample, int64_t channel) {
        const int64_t statistic = walk.shape.statistic(sample, channel);
        auto found = affine.look_up(statistic, channel);
        if (kBackward && slopes)
          found.slope = slopes[statistic].first, found.offset = slopes[statistic].second;
        return found;
      });
      walk.each_chunk<kBackward>(
          lane, x, grad, [&](int64_t at, const Values<T>& xs, const Values<T>& grads, int begin, int end) {
            Values<T> result;
            REPRO_UNROLL
            for (int j = 0; j < kPerChunk<T>; ++j) {
              const auto& channel = channels[j];
              const auto centred = xs[j] - channel.mean;
              result[j] = kBackward ? grads[j] * channel.scale +
                                          (slopes ? centred * channel.slope + channel.offset : -0.f)
                                    : centred * channel.scale + channel.shift;
            }
            const Chunk chunk = pack<T>(result);
            end - begin == kPerChunk<T> ? store_chunk(out + at, chunk)
                                        : store_elements(out + at, chunk, begin, end);
          });
    });
  }
};

}  // namespace repro
