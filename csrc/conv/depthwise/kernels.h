// The three passes of a depthwise convolution. Tiling: see walk.h.
// Bound: instructions, about three for each multiply-add, or half that in packs; with few taps, memory.
#pragma once

#include <cmath>

#include "conv/depthwise/walk.h"
#include "conv/params.h"

namespace repro::depthwise {

// Both directions between the weight and float32 values in the workspace, which are [part][taps][result
// channel] if channels lie side by side, else [part][result channel][taps]. The taps count the group's source
// channels too.
template <class T>
struct Weights {
  static constexpr const char* kName = "a depthwise convolution's weights";
  // A team of threads adds up the parts of one weight.
  static constexpr int kResident = 4, kTeam = 16, kPerBlock = kBlockThreads / kTeam;
  static constexpr int kSharedBytes = kBlockThreads * sizeof(float);

  View w;
  float* values;
  int count, parts;  // with no parts, the weight is read
  bool side_by_side;
  bool transposed;  // the result's channels are those of x
  IndexDivisor channels, taps, sizes[4];
  int group_filters;

  int64_t blocks() const { return ceil_div(count, parts ? kPerBlock : kBlockThreads); }

  REPRO_HD void operator()(const Block& block) const {
    if (!parts) {
      return block.threads([&](int thread) {
        const int index = static_cast<int>(block.index) * kBlockThreads + thread;
        if (index < count) values[index] = widen(element(index));
      });
    }
    const int first = static_cast<int>(block.index) * kPerBlock;
    float* sums = reinterpret_cast<float*>(block.shared);
    block.threads_then_sync([&](int thread) {
      const int index = first + thread % kPerBlock;
      float sum = 0;
      for (int part = thread / kPerBlock; index < count && part < parts; part += kTeam)
        sum += values[int64_t{part} * count + index];
      sums[thread] = sum;
    });
    block.threads([&](int thread) {
      if (thread >= kPerBlock || first + thread >= count) return;
      float sum = 0;
      for (int member = 0; member < kTeam; ++member) sum += sums[member * kPerBlock + thread];
      element(first + thread) = round_to<T>(sum);
    });
  }

 private:
  // Of the weight, for a place in one part of the workspace.
  REPRO_HD T& element(uint32_t index) const {
    const uint32_t inner = (side_by_side ? channels : taps).peel(index);
    uint32_t channel = side_by_side ? inner : index, tap = side_by_side ? index : inner;
    T* found = static_cast<T*>(w.data);
    REPRO_UNROLL
    for (int d = 3; d > 0; --d) found += sizes[d].peel(tap) * w.stride[d + 1];
    // What is left of `tap` is the source's channel within its group.
    if (!transposed) return found[channel * w.stride[0] + tap * w.stride[1]];
    const uint32_t within = sizes[0].peel(channel);
    return found[(channel * group_filters + tap) * w.stride[0] + within * w.stride[1]];
  }
};

struct Tensors {
  const char* source;
  char* result;  // which a weight gradient reads
  const void* bias;
  float* weights;
  int channel_stride, source_channel_stride;  // of `weights`
};

// A forward pass or an input gradient.
template <class T, int kWidth, int kTaps, int kStride>
struct Correlate {
  static constexpr const char* kName = "a depthwise convolution";
  static constexpr int kResident = kWidth == 1  ? 4
                                   : kTaps == 1 ? 3
                                                : 2,
                       kLoads = Shape{kTaps, kStride}.loads();
  using Sums = Channels<kWidth>;

  Walk walk;
  Tensors tensors;
  uint32_t threads;

  REPRO_HD void operator()(const Block& block) const {
    block.threads([&](int thread) {
      uint32_t index = static_cast<uint32_t>(block.index) * kBlockThreads + thread;
      if (index >= threads) return;
      const int lane = walk.lanes.peel(index);
      Place at = walk.place(index);
      const int channel = (walk.lane_tiles.peel(at.rest) * walk.lanes.value + lane) * kWidth,
                results = walk.results_from(at.result[2]);
      if (channel >= walk.result_channels || results == 0) return;

      Sums sums[kRun], bias{};
      REPRO_UNROLL
      for (int c = 0; c < kWidth; ++c) {
        if (tensors.bias) bias[c] = widen(static_cast<const T*>(tensors.bias)[channel + c]);
      }
      REPRO_UNROLL
      for (Sums& sum : sums) sum = bias;
      const Axis& axis = walk.axes[2];
      const Reach inner = walk.axes[0].reach(at.result[0]), outer = walk.axes[1].reach(at.result[1]);
      REPRO_NO_UNROLL
      for (Reach run = axis.reach(at.result[2]); run.count > 0;
           run = {run.source + kTaps * axis.source_step, run.tap + kTaps * axis.tap_step,
                  run.count - kTaps}) {
        const char* source =
            tensors.source + walk.source_offset(at.rest, channel) + run.source * axis.source_stride;
        const int weight = channel * tensors.channel_stride + run.tap * axis.weight_stride;
        const uint32_t inside = walk.inside<kLoads>(run.source);
        if (inside == (1 << kLoads) - 1 && run.count >= kTaps) {
          add_taps(sums, source, weight, inner, outer, ~0u, kTaps);
        } else {
          add_taps(sums, source, weight, inner, outer, inside, run.count);
        }
      }
      char* to = tensors.result + walk.result_offset(at, at.rest, channel);
      REPRO_UNROLL
      for (int j = 0; j < kRun; ++j) {
        if (j < results) store<T>(to + int64_t{walk.result_bytes} * j, sums[j]);
      }
    });
  }

 private:
  // All source channels and all taps of the other two axes, with up to kTaps `taps` along the run.
  REPRO_HD void add_taps(Sums (&sums)[kRun], const char* source, int weight, Reach inner, Reach outer,
                         uint32_t inside, int taps) const {
    const Axis &a = walk.axes[0], &b = walk.axes[1];
    const int weight_step = walk.axes[2].tap_step * walk.axes[2].weight_stride * int{sizeof(float)};
    REPRO_NO_UNROLL
    for (int c = 0; c < (kWidth > 1 ? 1 : walk.group_sources);
         ++c, source += walk.source_strides[1], weight += tensors.source_channel_stride) {
      REPRO_NO_UNROLL
      for (Reach row = outer; row.count > 0;
           row = {row.source + b.source_step, row.tap + b.tap_step, row.count - 1}) {
        if (!b.holds(row.source)) continue;
        const char* from = source + row.source * b.source_stride + inner.source * a.source_stride;
        const float* first_weight =
            tensors.weights + (weight + row.tap * b.weight_stride + inner.tap * a.weight_stride);
        REPRO_NO_UNROLL
        for (int left = inner.count, column = inner.source; left > 0; --left, column += a.source_step,
                 from += a.source_step * a.source_stride, first_weight += a.tap_step * a.weight_stride) {
          if (!a.holds(column)) continue;
          const auto values = load_run<T, kWidth, kLoads>(from, walk.load_bytes, inside);
          const auto weights = load_run<float, kWidth, kTaps>(reinterpret_cast<const char*>(first_weight),
                                                              weight_step, (1 << lesser(taps, +kTaps)) - 1);
          REPRO_UNROLL
          for (int t = 0; t < kTaps; ++t) {
            if (t > 0 && t >= taps) break;
            REPRO_UNROLL
            for (int j = 0; j < kRun; ++j) {
              // An infinite weight would make NaN of a zero from outside.
              add_product(sums[j], values[j * kStride + t], weights[t], inside >> (j * kStride + t) & 1);
            }
          }
        }
      }
    }
  }
};

// The taps of the other two axes whose sums a thread of the weight gradient keeps.
REPRO_HD constexpr int other_taps(int run_taps, int width) {
  return lesser((width > 1 ? 10 : 28) / run_taps, 9);
}

// A block takes one job: some taps of one source channel, for its lanes' result channels. It adds them up
// over one part of the places.
template <class T, int kWidth, int kTaps, int kStride>
struct WeightGradient {
  static constexpr const char* kName = "a depthwise convolution's weight gradient";
  static constexpr int kResident = kWidth > 1   ? 2
                                   : kTaps == 1 ? 4
                                                : 3,
                       kLoads = Shape{kTaps, kStride}.loads(), kOthers = other_taps(kTaps, kWidth);
  static constexpr int kPitch = kBlockThreads + 1, kCount = kOthers * kTaps * kWidth,
                       kSharedBytes = kCount * kPitch * sizeof(float);
  using Sums = Channels<kWidth>;

  Walk walk;
  Tensors tensors;
  IndexDivisor jobs[3], inner_taps;  // blocks of other taps, blocks of the run's taps, source channels
  uint32_t places, part_places;
  int part_stride;

  REPRO_HD void operator()(const Block& block) const {
    uint32_t part = static_cast<uint32_t>(block.index);
    const int first_other = jobs[0].peel(part) * kOthers, first_tap = jobs[1].peel(part) * kTaps;
    const int source_channel = jobs[2].peel(part),
              first_channel = walk.lane_tiles.peel(part) * walk.lanes.value * kWidth;
    const int others = walk.axes[0].taps * walk.axes[1].taps - first_other;
    const int lanes = walk.lanes.value, teams = walk.lanes.quotient(kBlockThreads);
    float* shared = reinterpret_cast<float*>(block.shared);

    block.threads_then_sync([&](int thread) {
      uint32_t team = thread;
      const int channel = first_channel + walk.lanes.peel(team) * kWidth;
      if (static_cast<int>(team) >= teams || channel >= walk.result_channels) return;
      // Returns the total of the sums.
      const auto add_places = [&](auto careful) {
        Sums sums[kOthers][kTaps] = {};
        float total = 0;
        REPRO_NO_UNROLL
        for (uint32_t index = part * part_places + team; index < lesser((part + 1) * part_places, places);
             index += teams) {
          const Place at = walk.place(index);
          const Axis& axis = walk.axes[2];
          const int first = at.result[2] * axis.multiplier + axis.origin + first_tap * axis.source_step;
          const char* source = tensors.source + walk.source_offset(at.rest, channel) +
                               source_channel * walk.source_strides[1] + first * axis.source_stride;
          const char* result = tensors.result + walk.result_offset(at, at.rest, channel);
          const uint32_t inside = walk.inside<kLoads>(first);
          const int results = walk.results_from(at.result[2]);
          if (!careful && inside == (1 << kLoads) - 1 && results == kRun) {
            add_run<false>(sums, at, source, result, first_other, others, ~0u, kRun);
          } else {
            add_run<careful>(sums, at, source, result, first_other, others, inside, results);
          }
        }
        REPRO_UNROLL
        for (int i = 0; i < kCount; ++i)
          total += shared[i * kPitch + thread] = sums[i / kWidth / kTaps][i / kWidth % kTaps][i % kWidth];
        return total;
      };
      // A zero from outside makes NaN of an infinite gradient. Skipping those is slower, so it is a second
      // try.
      if (std::isnan(add_places(std::false_type{}))) add_places(std::true_type{});
    });

    block.threads([&](int thread) {
      REPRO_NO_UNROLL
      for (int i = thread; i < kCount * lanes; i += kBlockThreads) {
        uint32_t sum_index = i / kWidth;
        const int lane = walk.lanes.peel(sum_index), tap = first_tap + sum_index % kTaps;
        const int channel = first_channel + lane * kWidth + i % kWidth;
        uint32_t other = first_other + sum_index / kTaps;
        if (static_cast<int>(other) - first_other >= others || tap >= walk.axes[2].taps ||
            channel >= walk.result_channels)
          continue;
        float sum = 0;
        const float* sums = shared + (sum_index * kWidth + i % kWidth) * kPitch + lane;
        for (int team = 0; team < teams; ++team) sum += sums[team * lanes];
        const int inner = inner_taps.peel(other);
        tensors.weights[int64_t{part} * part_stride + channel * tensors.channel_stride +
                        source_channel * tensors.source_channel_stride + inner * walk.axes[0].weight_stride +
                        other * walk.axes[1].weight_stride + tap * walk.axes[2].weight_stride] = sum;
      }
    });
  }

 private:
  template <bool kSkipsOutside>
  REPRO_HD void add_run(Sums (&sums)[kOthers][kTaps], const Place& at, const char* source, const char* result,
                        uint32_t other, int others, uint32_t inside, int results) const {
    const Axis &a = walk.axes[0], &b = walk.axes[1];
    const auto grads = load_run<T, kWidth, kRun>(result, walk.result_bytes, (1 << results) - 1);
    int inner = inner_taps.peel(other);
    const int first_column = at.result[0] * a.multiplier + a.origin;
    int row = at.result[1] * b.multiplier + b.origin + other * b.source_step;
    REPRO_UNROLL
    for (int i = 0; i < kOthers; ++i) {
      const int column = first_column + inner * a.source_step;
      if (i < others && a.holds(column) && b.holds(row)) {
        const auto values = load_run<T, kWidth, kLoads>(
            source + row * b.source_stride + column * a.source_stride, walk.load_bytes, inside);
        REPRO_UNROLL
        for (int j = 0; j < kRun; ++j) {
          REPRO_UNROLL
          for (int t = 0; t < kTaps; ++t) {
            const bool exists = j < results && (!kSkipsOutside || inside >> (j * kStride + t) & 1);
            add_product(sums[i][t], values[j * kStride + t], grads[j], exists);
          }
        }
      }
      if (++inner == a.taps) inner = 0, row += b.source_step;
    }
  }
};

}  // namespace repro::depthwise
