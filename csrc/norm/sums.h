// The sums behind a norm's statistics and gradients, in two kernels and a fixed order.
// Idea: NormSums cuts every channel of every sample across all multiprocessors (see walk.h), and leaves
//   a pair of float64 sums for each part. NormTotals adds the pairs of one statistic or one channel, and
//   finishes it.
// Accuracy: a thread sums its differences from the first value that it reads, and then restates its sums in
//   float64 about the statistic's first value. So neither a large mean nor an outlier cancels the variance.
// Bound: memory. It reads x once, and backward the gradient too.
#pragma once

#include "norm/apply.h"

namespace repro {

enum class Sum {
  kMoments,   // of d and d * d, where d is x less the statistic's first value
  kGradient,  // of g and g * (x - mean), where g is the gradient
  kSquares,   // of x * x, as the second
};

// The value from which differences are taken. An infinity would make NaN of a mean that is infinite.
template <class T>
REPRO_HD Accumulator<T> pivot(T first) {
  const Accumulator<T> value = widen(first);
  return std::isfinite(value) ? value : 0;
}

// Adds up `copies` copies of `width` pairs into the first copy. Each team of `lanes` threads has its own.
REPRO_HD void add_copies(const Block& block, const TileDivisor& lanes, int width, int copies) {
  const int size = width * copies;
  for (; copies > 1; copies = (copies + 1) / 2) {
    block.threads_then_sync([&](int thread) {
      const Division<int> team = lanes.divide(thread);
      if ((team.quotient + 1) * lanes.value > kBlockThreads) return;
      Pair* pairs = reinterpret_cast<Pair*>(block.shared) + team.quotient * size;
      REPRO_NO_UNROLL
      for (int i = team.remainder; i < copies / 2 * width; i += lanes.value)
        pairs[i] += pairs[i + (copies + 1) / 2 * width];
    });
  }
}

// Where the sums go: [row][part][channel of the cycle].
struct Partials {
  Pair* pairs;
  int64_t parts;
  // For kSquares: the result, if there is one part and so nothing left to add; and how it is finished.
  NormVector result;
  double mean_factor;  // 1 / count for a mean; 0 for a root

  template <class T>
  REPRO_HD void write_squares(int64_t i, double sum) const {
    using Value = Accumulator<T>;
    write<T>(result, i, mean_factor ? sum * mean_factor : std::sqrt(static_cast<Value>(sum)));
  }
};

template <class T, Sum kSum>
struct NormSums {
  static constexpr const char* kName = "norm sums";
  static constexpr int kResident = kSum == Sum::kGradient                    ? 2
                                   : kSum == Sum::kMoments && sizeof(T) != 4 ? 3
                                                                             : 4;
  static constexpr int kCount = kPerChunk<T>;
  using Value = Accumulator<T>;

  Walk walk;
  Affine<T> affine;
  const T *x, *grad;
  Partials partials{};
  int64_t columns;        // sums that a team makes; column i is of channel i % cycle
  int copies;             // columns of one channel
  bool adds_copies;       // in shared memory; a team that spans blocks leaves each copy as a part of its own
  TileDivisor team_size;  // if it does

  NormSums(const NormParams& p, const NormShape& shape, int64_t steps)
      : walk(shape, kCount, steps),
        affine(p),
        x(static_cast<const T*>(p.x)),
        grad(static_cast<const T*>(p.grad)) {
    columns = walk.lanes.value * (shape.channels_last ? kCount : 1);
    copies = static_cast<int>(columns / walk.cycle());
    adds_copies = copies > 1 && walk.lanes.value <= kBlockThreads;
    if (adds_copies) team_size = TileDivisor(static_cast<int>(walk.lanes.value));
    partials.parts = walk.parts.value * (adds_copies ? 1 : copies);
  }

  int64_t pair_count() const { return walk.rows * partials.parts * walk.cycle(); }
  int shared_bytes() const {
    return adds_copies ? kBlockThreads * (columns / walk.lanes.value) * sizeof(Pair) : 0;
  }

  REPRO_HD void operator()(const Block& block) const {
    // Backwards, since the end of x may still be in the L2 cache, and its start is what is read next.
    const int64_t index = walk.blocks - 1 - block.index;
    Pair* shared = reinterpret_cast<Pair*>(block.shared);
    const int per_lane = walk.shape.channels_last ? kCount : 1;
    block.threads_then_sync([&](int thread) {
      const Lane lane = walk.lane<T>(index, thread);
      if (!lane.active) return;
      sum(lane, [&](int j, const Pair& pair) {
        int64_t column = walk.shape.channels_last ? lane.number * kCount + j - lane.skew : lane.number;
        if (column < 0) column += columns;
        if (adds_copies) {
          shared[static_cast<int>((thread - lane.number) * per_lane + column)] = pair;
        } else {
          emit((lane.row * walk.parts.value + lane.part) * columns + column, pair);
        }
      });
    });
    if (!adds_copies) return;
    const int cycle = static_cast<int>(walk.cycle());
    add_copies(block, team_size, cycle, copies);
    block.threads([&](int thread) {
      const Division<int> at = team_size.divide(thread);
      const int64_t team = index * team_size.divide(walk.threads).quotient + at.quotient;
      if (thread >= walk.threads || team >= walk.rows * walk.parts.value) return;
      REPRO_NO_UNROLL
      for (int channel = at.remainder; channel < cycle; channel += team_size.value) {
        emit(team * cycle + channel, shared[(thread - at.remainder) * per_lane + channel]);
      }
    });
  }

 private:
  REPRO_HD void emit(int64_t i, const Pair& pair) const {
    if (kSum == Sum::kSquares && partials.parts == 1) return partials.write_squares<T>(i, pair.second);
    partials.pairs[i] = pair;
  }

  // Calls take(j, sums) for each element j of the lane's chunks or, with a cycle of 1, once for them all.
  template <class Take>
  REPRO_HD void sum(const Lane& lane, const Take& take) const {
    const NormShape& shape = walk.shape;
    const auto channels = walk.per_element<T>(lane, [&](int j, int64_t sample, int64_t channel) {
      if constexpr (kSum == Sum::kGradient) return affine.look_up(shape.statistic(sample, channel), channel);
      typename Affine<T>::Channel found{};
      if constexpr (kSum == Sum::kMoments) {
        const int64_t own = lane.first + j, common = shape.first_element(sample, channel);
        found.mean = pivot(x[own >= 0 && own < lane.end ? lane.origin + own : common]);
        found.shift = pivot(x[common]);
      }
      return found;
    });
    Values<T> first{}, second{};
    int chunks = 0;
    Array<int, kCount> missing{};
    walk.each_chunk<kSum == Sum::kGradient>(
        lane, x, grad, [&](int64_t, const Values<T>& xs, const Values<T>& factors, int begin, int end) {
          ++chunks;
          REPRO_UNROLL
          for (int j = 0; j < kCount; ++j) {
            const Value centred = xs[j] - channels[j].mean,
                        factor = kSum == Sum::kGradient ? factors[j] : centred;
            if (j >= begin && j < end) {
              if constexpr (kSum != Sum::kSquares) first[j] += factor;
              second[j] += factor * centred;
            } else {
              ++missing[j];
            }
          }
        });
    if (!shape.channels_last) {
      chunks *= kCount;
      REPRO_UNROLL
      for (int j = 1; j < kCount; ++j) first[0] += first[j], second[0] += second[j], missing[0] += missing[j];
    }
    REPRO_UNROLL
    for (int j = 0; j < kCount; ++j) {
      if (j > 0 && !shape.channels_last) break;
      Pair pair{first[j], second[j]};
      if constexpr (kSum == Sum::kMoments) {
        const double gap = double{channels[j].mean} - channels[j].shift, gaps = gap * (chunks - missing[j]);
        pair += {gaps, gap * (2 * pair.first + gaps)};
      }
      take(j, pair);
    }
  }
};

enum class Total {
  kStatistics,  // mean and rstd, and the running statistics
  kRunning,     // mean and rstd from the running statistics; adds nothing
  kSquares,     // a vector norm or a mean square
  kSlopes,      // what a statistic passes on to the gradient of x
  kChannel,     // the gradients of a channel's weight and bias; for batch norm, kSlopes too
};

template <class T>
struct NormTotals {
  static constexpr const char* kName = "norm totals";
  static constexpr int kResident = 2, kSharedBytes = kBlockThreads * sizeof(Pair);

  Total total;
  NormParams p;
  NormShape shape;
  Partials partials;
  NormVector exact_mean, exact_rstd;  // kStatistics and kRunning: copies that are not rounded to 16 bits
  Pair* slopes = nullptr;
  int64_t results, terms;
  Divisor per_sample;  // results
  Divisor members;     // channels of one result
  Divisor parts, lanes;
  TileDivisor team_size;  // the lanes again

  NormTotals(Total total, const NormParams& p, const NormShape& shape, const Partials& partials)
      : total(total), p(p), shape(shape), partials(partials), parts(greater<int64_t>(partials.parts, 1)) {
    const bool all_samples = total == Total::kChannel || !shape.per_sample;
    if (!all_samples) members = shape.group;
    per_sample = Divisor(shape.channels.value / members.value);
    results = per_sample.value * (all_samples ? 1 : shape.batch);
    terms = members.value * partials.parts * (all_samples ? shape.batch : 1);
    int team = 1;
    while (team < kBlockThreads && 2 * team < terms) team *= 2;
    lanes = Divisor(team), team_size = TileDivisor(team);
  }

  int64_t blocks() const { return ceil_div(results * lanes.value, kBlockThreads); }

  REPRO_HD void operator()(const Block& block) const {
    Pair* shared = reinterpret_cast<Pair*>(block.shared);
    block.threads_then_sync([&](int thread) {
      const Division<int64_t> result = lanes.divide(block.index * kBlockThreads + thread);
      shared[thread] = result.quotient < results ? add(result.quotient, result.remainder) : Pair{};
    });
    add_copies(block, team_size, 1, team_size.value);
    block.threads([&](int thread) {
      const Division<int64_t> result = lanes.divide(block.index * kBlockThreads + thread);
      if (result.quotient < results && result.remainder == 0) finish(result.quotient, shared[thread]);
    });
  }

 private:
  REPRO_HD Pair add(int64_t result, int64_t lane) const {
    constexpr int kInFlight = 4;
    const Division<int64_t> start = per_sample.divide(result);
    Pair sum{};
    REPRO_NO_UNROLL
    for (int64_t first = lane; first < terms; first += kInFlight * lanes.value) {
      Pair pairs[kInFlight];
      Accumulator<T> factors[kInFlight];
      REPRO_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Division<int64_t> member = members.divide(lesser(first + i * lanes.value, terms - 1));
        const Division<int64_t> part = parts.divide(member.quotient);
        const int64_t sample = start.quotient + part.quotient,
                      channel = start.remainder * members.value + member.remainder;
        pairs[i] =
            partials.pairs[shape.channels_last
                               ? (sample * parts.value + part.remainder) * shape.channels.value + channel
                               : (sample * shape.channels.value + channel) * parts.value + part.remainder];
        factors[i] = total == Total::kSlopes    ? read<T>(p.weight, channel, 1)
                     : total == Total::kChannel ? read<T>(p.rstd, shape.statistic(sample, channel))
                                                : 1;
      }
      REPRO_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * lanes.value >= terms) break;
        sum += {total == Total::kSlopes ? pairs[i].first * factors[i] : pairs[i].first,
                pairs[i].second * factors[i]};
      }
    }
    return sum;
  }

  REPRO_HD void finish(int64_t i, const Pair& sum) const {
    const double count =
        static_cast<double>(shape.group.value * shape.spatial * (shape.per_sample ? 1 : shape.batch));
    if (total == Total::kSquares) return partials.write_squares<T>(i, sum.second);
    if (total == Total::kChannel) {
      write<T>(p.grad_bias, i, sum.first);
      write<T>(p.grad_weight, i, sum.second);
    }
    if (total == Total::kChannel || total == Total::kSlopes) {
      if (!slopes) return;
      const double rstd = read<T>(p.rstd, i);
      const double factor = -rstd / count * (total == Total::kChannel ? read<T>(p.weight, i, 1) : 1);
      slopes[i] = {factor * sum.second * (total == Total::kChannel ? rstd : rstd * rstd), factor * sum.first};
      return;
    }
    double mean = read<T>(p.running_mean, i), variance = read<T>(p.running_var, i);
    if (total == Total::kStatistics) {
      const double old_mean = mean, old_variance = variance, gap = sum.first / count;
      const Division<int64_t> at = per_sample.divide(i);
      mean =
          pivot(static_cast<const T*>(p.x)[shape.first_element(at.quotient, at.remainder * members.value)]) +
          gap;
      variance = greater(sum.second / count - gap * gap, 0.0);
      write<T>(p.running_mean, i, (1 - p.momentum) * old_mean + p.momentum * mean);
      write<T>(p.running_var, i,
               (1 - p.momentum) * old_variance + p.momentum * variance * count / (count - 1));
    }
    // torch's batch norm gives a constant channel an rstd of 0 if eps is 0.
    const double rstd =
        !shape.per_sample && p.training && variance == 0 && p.eps == 0 ? 0 : 1 / std::sqrt(variance + p.eps);
    write<T>(p.mean, i, mean), write<T>(exact_mean, i, mean);
    write<T>(p.rstd, i, rstd), write<T>(exact_rstd, i, rstd);
  }
};

}  // namespace repro
