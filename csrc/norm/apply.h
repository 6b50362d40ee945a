// Normalizes with known statistics, and applies the activation; or the gradient of both.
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

// y = activation((x - mean) * scale + shift), for the elements of a chunk.
template <class T>
struct Affine {
  using Value = Accumulator<T>;
  struct Channel {
    Value mean, scale, shift;
    Value slope, offset;  // backward: what reaches x through the statistics is (x - mean) * slope + offset
  };
  using Channels = Array<Channel, kPerChunk<T>>;

  NormVector weight, bias, mean, rstd, shift;
  Activation activation;
  Value negative_slope;

  explicit Affine(const NormParams& p)
      : weight(p.weight),
        bias(p.bias),
        mean(p.mean),
        rstd(p.rstd),
        shift(p.shift),
        activation(p.activation),
        negative_slope(static_cast<Value>(p.negative_slope)) {}

  REPRO_HD Channel look_up(int64_t statistic, int64_t channel) const {
    return {read<T>(mean, statistic), read<T>(rstd, statistic) * read<T>(weight, channel, 1),
            read<T>(bias, channel) + read<T>(shift, statistic)};
  }

  // The activation's result or, backward, `grad` times its derivative.
  template <bool kBackward>
  REPRO_HD Values<T> activate(const Channels& channels, const Values<T>& x, const Values<T>& grad) const {
    Values<T> result;
    const auto map = [&](const auto& function) {
      REPRO_UNROLL
      for (int j = 0; j < kPerChunk<T>; ++j) {
        const Value y = (x[j] - channels[j].mean) * channels[j].scale + channels[j].shift;
        result[j] = function(y, kBackward ? grad[j] : y);
      }
    };
    if (activation == Activation::kNone) {
      map([](Value, Value passed) { return passed; });
    } else if (activation == Activation::kRelu) {
      map([](Value y, Value passed) { return y <= 0 ? 0 : passed; });
    } else if (activation == Activation::kLeakyRelu) {
      map([&](Value y, Value passed) { return y > 0 ? passed : passed * negative_slope; });
    } else {
      map([](Value y, Value passed) {
        const Value gate = sigmoid(y);
        return kBackward ? passed * gate * (1 + y * (1 - gate)) : passed * gate;
      });
    }
    return result;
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
            Values<T> result = affine.template activate<kBackward>(channels, xs, grads);
            if constexpr (kBackward) {
              REPRO_UNROLL
              for (int j = 0; j < kPerChunk<T>; ++j) {
                const auto& channel = channels[j];
                result[j] = result[j] * channel.scale +
                            (slopes ? (xs[j] - channel.mean) * channel.slope + channel.offset : -0.f);
              }
            }
            const Chunk chunk = pack<T>(result);
            end - begin == kPerChunk<T> ? store_chunk(out + at, chunk)
                                        : store_elements(out + at, chunk, begin, end);
          });
    });
  }
};

}  // namespace repro
