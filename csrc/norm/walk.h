// How the threads of a norm walk a dense tensor, in either layout.
//
// A row is a run of memory along which the channels repeat in a cycle: one channel of one sample (a cycle of
// 1), or a whole channels-last sample. A row is cut into parts, and a team of threads, its lanes, takes a
// part in steps of one aligned 16-byte chunk to a lane. A step spans whole cycles, so each of a lane's
// elements keeps its channel, and the channel's sums or coefficients stay in registers:
//
//   3 channels, chunks of 4    lane 0    lane 1    lane 2
//   step 0                     0 1 2 0   1 2 0 1   2 0 1 2
//   step 1                     0 1 2 0   1 2 0 1   2 0 1 2
//
// Only the chunks at a row's two ends can be partial, so odd sizes cost next to nothing.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/chunks.h"
#include "common/divisor.h"
#include "norm/norm.h"

namespace repro {

// Which elements share a statistic.
struct NormShape {
  int64_t batch, spatial;
  Divisor channels;
  Divisor group;       // channels that share a statistic
  int64_t per_sample;  // statistics of one sample; 0 if the samples share theirs
  bool channels_last;

  REPRO_HD int64_t statistic(int64_t sample, int64_t channel) const {
    return sample * per_sample + group.divide(channel).quotient;
  }

  // The offset of the first element that counts towards this channel's statistic.
  REPRO_HD int64_t first_element(int64_t sample, int64_t channel) const {
    return (per_sample ? sample * channels.value * spatial : 0) +
           (channel - group.divide(channel).remainder) * (channels_last ? 1 : spatial);
  }

  int64_t statistics() const { return per_sample ? batch * per_sample : channels.value; }
};

// One thread's share of a row.
struct Lane {
  bool active;
  int64_t row, part, number;
  int64_t origin;      // the row's offset in the tensor
  int64_t first, end;  // in the row; the first chunk may start before the row does
  int skew;            // elements between the row's first aligned chunk and the row
};

struct Walk {
  static constexpr int kInFlight = 4;  // chunks of each input that a thread loads before it uses one

  NormShape shape;
  int64_t rows, length;
  Divisor lanes, parts;
  int64_t steps;  // of a part
  int threads;    // that a block uses: whole teams, unless a team is larger than a block
  int64_t blocks;

  // The steps of a thread that give each multiprocessor about 16 blocks, but at most `most`.
  static int64_t steps_for(const NormShape& shape, int per_chunk, int multiprocessors, int64_t most) {
    const int64_t chunks = shape.batch * shape.channels.value * shape.spatial / per_chunk;
    return std::clamp<int64_t>(chunks / (int64_t{16} * kBlockThreads * multiprocessors), kInFlight, most);
  }

  // A thread takes from `wanted` to twice as many steps, where the rows are long enough.
  Walk(const NormShape& shape, int per_chunk, int64_t wanted) : shape(shape) {
    rows = shape.batch * shape.channels.value / cycle();
    length = shape.spatial * cycle();
    const int64_t chunks = ceil_div(length + (length % per_chunk ? per_chunk - 1 : 0), per_chunk);
    const int64_t period = cycle() / std::gcd(cycle(), per_chunk);
    // A short row gets a small team, but one that reads 128 bytes in a step if the row allows it.
    const int64_t useful = std::max(chunks / wanted, std::min<int64_t>(chunks / kInFlight, 8));
    int64_t team = period;
    while (2 * team <= useful && team < kBlockThreads) team *= 2;
    if (period == 1 && chunks < 8 * kInFlight) team = std::max<int64_t>(chunks / kInFlight, 1);
    if (team > kBlockThreads / 2) team = std::max<int64_t>(kBlockThreads / period, 1) * period;
    const int64_t row_steps = ceil_div(chunks, team);
    steps = round_up(ceil_div(row_steps, std::max<int64_t>(row_steps / wanted, 1)), kInFlight);
    lanes = Divisor(team);
    parts = Divisor(ceil_div(row_steps, steps));
    threads = team > kBlockThreads ? kBlockThreads : static_cast<int>(kBlockThreads / team * team);
    blocks = ceil_div(rows * parts.value * team, threads);
  }

  REPRO_HD int64_t cycle() const { return shape.channels_last ? shape.channels.value : 1; }

  template <class T>
  REPRO_HD Lane lane(int64_t block, int thread) const {
    const Division<int64_t> team = lanes.divide(block * threads + thread), row = parts.divide(team.quotient);
    Lane lane{thread < threads && row.quotient < rows, row.quotient, row.remainder, team.remainder};
    lane.origin = lane.row * length;
    lane.skew = static_cast<int>(lane.origin & (kPerChunk<T> - 1));
    const int64_t span = steps * lanes.value * kPerChunk<T>, start = lane.part * span - lane.skew;
    lane.first = start + lane.number * kPerChunk<T>;
    lane.end = lesser(start + span, length);
    return lane;
  }

  // look_up(j, sample, channel) for each element j of the lane's chunks. With a cycle of 1, only for j = 0.
  template <class T, class LookUp>
  REPRO_HD auto per_element(const Lane& lane, const LookUp& look_up) const {
    Array<decltype(look_up(0, 0, 0)), kPerChunk<T>> found;
    const Division<int64_t> at = shape.channels.divide(
        shape.channels_last ? (lane.number + shape.channels.value) * kPerChunk<T> - lane.skew : lane.row);
    int64_t channel = at.remainder;
    found[0] = look_up(0, shape.channels_last ? lane.row : at.quotient, channel);
    if (shape.channels_last) {
      REPRO_UNROLL
      for (int j = 1; j < kPerChunk<T>; ++j) {
        if (++channel == shape.channels.value) channel = 0;
        found[j] = look_up(j, lane.row, channel);
      }
    } else {
      REPRO_UNROLL
      for (int j = 1; j < kPerChunk<T>; ++j) found[j] = found[0];
    }
    return found;
  }

  // Calls body(offset, x, grad, begin, end) for each of the lane's chunks, of which [begin, end) is in the
  // row.
  template <bool kWithGrad, class T, class Body>
  REPRO_HD void each_chunk(const Lane& lane, const T* x, const T* grad, const Body& body) const {
    constexpr int kCount = kPerChunk<T>;
    const int64_t step = lanes.value * kCount, row_end = lane.origin + lane.end, last = row_end - kCount;
    int64_t at = lane.origin + lane.first + (lane.first < 0 ? step : 0);
    // No condition stands between these loads and their uses, or the compiler would move the loads past it.
    REPRO_NO_UNROLL
    for (; at + (kInFlight - 1) * step <= last; at += kInFlight * step) {
      Chunk xs[kInFlight], grads[kInFlight];
      REPRO_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        xs[i] = load_chunk(x + at + i * step);
        grads[i] = kWithGrad ? load_chunk(grad + at + i * step) : Chunk{};
      }
      REPRO_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        body(at + i * step, unpack<T>(xs[i]), unpack<T>(grads[i]), 0, kCount);
    }
    // What is left: a partial chunk at the row's start, and the last few.
    int begin = lane.first < 0 ? lane.skew : 0;
    REPRO_NO_UNROLL
    for (; begin || at < row_end; at += begin ? 0 : step, begin = 0) {
      const int64_t from = begin ? lane.origin + lane.first : at;
      const int end = static_cast<int>(lesser<int64_t>(row_end - from, kCount));
      Chunk xs, grads{};
      if (end - begin == kCount) {
        xs = load_chunk(x + from);
        if (kWithGrad) grads = load_chunk(grad + from);
      } else {
        xs = load_elements(x + from, begin, end);
        if (kWithGrad) grads = load_elements(grad + from, begin, end);
      }
      body(from, unpack<T>(xs), unpack<T>(grads), begin, end);
    }
  }
};

}  // namespace repro
