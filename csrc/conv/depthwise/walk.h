// How the threads of a depthwise convolution share its positions.
//
// Neighbouring threads take neighbours in memory: columns, or in channels-last channels. So every load and
// store of a warp is one stretch of memory, whatever its alignment, and L1 serves the taps that read it
// again. Each thread takes a run of 8 results along another axis, and loads each value that they share once:
//
//   source    0 1 2 3 4 5 6 7 8 9     10 loads, for 3 taps along the run
//   results   0 1 2 3 4 5 6 7         24 multiply-adds
//
// With a dilation, or in the input gradient of a strided layer, a run's results lie `spacing` apart, so that
// they still share their values and their taps.
//
// In channels-last and 16 bits, a thread takes a pack of 4 channels, which share each load and its address.
#pragma once

#include "common/chunks.h"

namespace repro::depthwise {

constexpr int kRun = 8, kPack = 4;

// The taps that one result meets along an axis, in rising order of the source.
struct Reach {
  int source, tap, count;
};

struct Axis {
  int results, sources, taps;
  int64_t result_stride, source_stride;  // in bytes
  int weight_stride;
  // A forward pass multiplies a result's index by the stride, and an input gradient divides it.
  int multiplier, origin;
  IndexDivisor divisor;
  int source_step, tap_step;  // between the taps of a reach

  REPRO_HD Reach reach(int result) const {
    if (tap_step > 0) return {result * multiplier + origin, 0, taps};
    uint32_t source = result + origin;
    const int first = divisor.peel(source), count = divisor.quotient(taps - first - tap_step - 1);
    return {static_cast<int>(source) - (count - 1) * source_step, first - (count - 1) * tap_step, count};
  }

  REPRO_HD bool holds(int source) const {
    return static_cast<unsigned>(source) < static_cast<unsigned>(sources);
  }
};

struct Place {
  int result[3];  // along the axes; for the run's, its first result
  uint32_t rest;  // of the index that this was taken from
};

// The kernels that are compiled: for so many taps along the run at once, and a stride between its results.
struct Shape {
  int taps, stride;

  REPRO_HD constexpr int loads() const { return (kRun - 1) * stride + taps; }
};

constexpr Shape kShapes[] = {{1, 1}, {2, 1}, {3, 1}, {5, 1}, {7, 1}, {3, 2}};

struct Walk {
  Axis axes[3];  // the innermost other axis, the outer one, and the run's
  int shape;     // in kShapes
  IndexDivisor counts[3], spacing;
  IndexDivisor first_count;  // takes over counts[2] where neighbours in memory lie along the run's axis
  int load_step, load_bytes, result_bytes;  // between a run's loads in the source, and between its results
  int width;                                // channels of a thread: 1 or kPack
  IndexDivisor lanes, lane_tiles;           // threads whose channels lie side by side, and how many such sets
  IndexDivisor group_results;
  int result_channels, group_sources;
  int64_t source_strides[2], result_strides[2];  // of samples and channels, in bytes

  REPRO_HD Place place(uint32_t index) const {
    Place at;
    const int first = first_count.peel(index);
    REPRO_UNROLL
    for (int d = 0; d < 3; ++d) at.result[d] = counts[d].peel(index);
    at.result[2] += first;
    at.result[2] += spacing.quotient(at.result[2]) * spacing.value * (kRun - 1);
    at.rest = index;
    return at;
  }

  REPRO_HD int64_t result_offset(const Place& at, int64_t sample, int channel) const {
    int64_t offset = sample * result_strides[0] + channel * result_strides[1];
    REPRO_UNROLL
    for (int d = 0; d < 3; ++d) offset += at.result[d] * axes[d].result_stride;
    return offset;
  }

  REPRO_HD int64_t source_offset(int64_t sample, int result_channel) const {
    return sample * source_strides[0] +
           int64_t{group_results.quotient(result_channel)} * group_sources * source_strides[1];
  }

  // How many of a run's results exist.
  REPRO_HD int results_from(int first) const {
    return first < axes[2].results ? lesser<int>(spacing.quotient(axes[2].results - first - 1) + 1, kRun) : 0;
  }

  // A bit for each of a run's loads that lies in the source.
  template <int kLoads>
  REPRO_HD uint32_t inside(int first) const {
    if (first >= 0 && axes[2].holds(first + (kLoads - 1) * load_step)) return (1 << kLoads) - 1;
    uint32_t bits = 0;
    REPRO_NO_UNROLL
    for (int i = 0; i < kLoads; ++i) bits |= axes[2].holds(first + i * load_step) << i;
    return bits;
  }
};

template <int kWidth>
using Channels = Array<float, kWidth>;  // a thread's, at one position

// Those of positions that lie `step` bytes apart; zeros where `wanted` has no bit.
template <class T, int kWidth, int kCount>
REPRO_HD Array<Channels<kWidth>, kCount> load_run(const char* first, int step, uint32_t wanted) {
  std::conditional_t<kWidth == 1, T, Chunk> values[kCount] = {};
  REPRO_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const char* address = first + int64_t{step} * i;
    if constexpr (kWidth > 1) {
      if (wanted >> i & 1) values[i] = load_chunk<kWidth * sizeof(T)>(address);
    } else {
#ifdef __CUDA_ARCH__
      using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, float>;
      if (wanted >> i & 1) values[i] = bit_cast<T>(__ldg(reinterpret_cast<const Bits*>(address)));
#else
      if (wanted >> i & 1) values[i] = *reinterpret_cast<const T*>(address);
#endif
    }
  }
  Array<Channels<kWidth>, kCount> wide;
  REPRO_UNROLL
  for (int i = 0; i < kCount * kWidth; ++i) {
    if constexpr (kWidth > 1) {
      wide[i / kWidth][i % kWidth] = unpack<T>(values[i / kWidth])[i % kWidth];
    } else {
      wide[i][0] = widen(values[i]);
    }
  }
  return wide;
}

template <class T, int kWidth>
REPRO_HD void store(char* address, const Channels<kWidth>& values) {
  if constexpr (kWidth > 1) {
    store_chunk<kWidth * sizeof(T)>(address, pack<T>(values));
  } else {
    *reinterpret_cast<T*>(address) = round_to<T>(values[0]);
  }
}

template <int kWidth>
REPRO_HD void add_product(Channels<kWidth>& sums, const Channels<kWidth>& a, const Channels<kWidth>& b,
                          bool exists) {
  REPRO_UNROLL
  for (int c = 0; c < kWidth; ++c) sums[c] = exists ? sums[c] + a[c] * b[c] : sums[c];
}

}  // namespace repro::depthwise
