// Any convolution on the CPU, as the matrix product of correlation.h.
// Tiling: patches of 32 terms by 256 positions are widened into a panel, and serve up to 64 channels.
//   Each sum has one order, whatever the number of threads.
// Bound: multiplies and adds from the first-level cache; the gather on narrow layers.
// Limits: none.
#include <algorithm>
#include <cmath>
#include <vector>

#include "common/element.h"
#include "common/parallel.h"
#include "conv/correlation.h"
#include "conv/general.h"

// Also compiled for AVX2, and chosen at load time. Without fused multiply-adds both give the same bits.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define REPRO_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define REPRO_VECTORISED
#endif

namespace repro {
namespace {

constexpr int64_t kPositions = 256, kTerms = 32, kChannels = 64;
constexpr int64_t kLanes = 32;      // positions whose sums stay in registers
constexpr int64_t kMostTasks = 64;  // that a weight gradient's sum is split to reach

template <class T>
REPRO_VECTORISED void widen_run(const T* from, int64_t stride, int64_t count, Accumulator<T>* __restrict to) {
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = widen(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = widen(from[i * stride]);
  }
}

template <class T>
REPRO_VECTORISED void round_run(const Accumulator<T>* from, int64_t count, T* __restrict to, int64_t stride) {
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = round_to<T>(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * stride] = round_to<T>(from[i]);
  }
}

// sums[position] += weights[term] * panel[term][position]
template <class A>
REPRO_VECTORISED void add_weighted(const A* panel, const A* weights, int64_t terms, int64_t positions,
                                   A* sums) {
  for (int64_t first = 0; first < positions; first += kLanes) {
    A lanes[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = sums[first + i];
    const A* line = panel + first;
    for (const A* weight = weights; weight != weights + terms; ++weight, line += kPositions) {
      for (int64_t i = 0; i < kLanes; ++i) lanes[i] += *weight * line[i];
    }
    for (int64_t i = 0; i < kLanes; ++i) sums[first + i] = lanes[i];
  }
}

template <class A>
REPRO_VECTORISED A dot(const A* a, const A* b, int64_t count) {
  constexpr int kSums = 8;
  A lanes[kSums] = {};
  int64_t first = 0;
  for (; first + kSums <= count; first += kSums) {
    for (int i = 0; i < kSums; ++i) lanes[i] += a[first + i] * b[first + i];
  }
  A sum = 0;
  for (; first < count; ++first) sum += a[first] * b[first];
  for (const A lane : lanes) sum += lane;
  return sum;
}

// Up to kPositions consecutive positions, as runs along the width.
struct Strip {
  struct Run {
    Point start;
    int64_t first, length;  // within the strip
  };
  std::vector<Run> runs;
  int64_t length;

  void move_to(const Axis& positions, int64_t index) {
    const int64_t first = index * kPositions, width = positions.size[3];
    length = std::min(kPositions, positions.count() - first);
    runs.clear();
    for (int64_t done = 0; done < length; done += runs.back().length) {
      runs.push_back(
          {positions[first + done], done, std::min(length - done, width - (first + done) % width)});
    }
  }
};

// An element's offset, after its offset in bytes has been kept in an Offset.
template <class T, class Offset>
int64_t through(int64_t offset) {
  constexpr int64_t size = sizeof(T);
  return (offset * size & std::numeric_limits<Offset>::max()) / size;
}

// One term of the patches, along a strip.
template <class T, class Offset>
void gather(const Correlation& c, int64_t group, const Strip& strip, const Point& term,
            Accumulator<T>* line) {
  const T* source = static_cast<const T*>(c.source.data);
  const int64_t step = c.result.axis.step[2], stride = step * c.result.axis.source_stride[3];
  for (const auto& [start, first, length] : strip.runs) {
    Accumulator<T>* to = line + first;
    const auto inside = [&, &start = start](int d, int64_t moved) {
      return c.source.holds(d, start.coordinate[d] + term.coordinate[d] + moved);
    };
    int64_t begin = 0, end = length;
    const bool row_inside = inside(0, 0) && inside(1, 0);
    while (begin < end && !(row_inside && inside(2, begin * step))) to[begin++] = 0;
    while (begin < end && !inside(2, (end - 1) * step)) to[--end] = 0;
    if (begin == end) continue;

    const int64_t offset = group * c.source.group_stride + start.source + term.source + begin * stride;
    const int64_t span = (end - 1 - begin) * stride;
    if (through<T, Offset>(offset + span) == through<T, Offset>(offset) + span) {
      widen_run(source + through<T, Offset>(offset), stride, end - begin, to + begin);
    } else {
      for (int64_t i = begin; i < end; ++i)
        to[i] = widen(source[through<T, Offset>(offset + (i - begin) * stride)]);
    }
  }
}

// Calls visit(place in the strip) where a term lies inside the source. Elsewhere, zero times an infinite
// factor would make a NaN.
template <class Visit>
void for_each_inside(const Correlation& c, const Strip& strip, const Point& term, const Visit& visit) {
  for (auto [position, first, length] : strip.runs) {
    for (int64_t i = first; i < first + length; ++i, position.coordinate[2] += c.result.axis.step[2]) {
      if (c.source.holds(position, term)) visit(i);
    }
  }
}

// A block of one group's channels.
struct Channels {
  int64_t group, first, count;

  static int64_t blocks(const Correlation& c) { return c.groups * ceil_div(c.channels, kChannels); }

  Channels(const Correlation& c, int64_t block)
      : group(block % c.groups),
        first(block / c.groups * kChannels),
        count(std::min(kChannels, c.channels - first)) {}
};

std::vector<Point> all_points(const Axis& axis) {
  std::vector<Point> points(axis.count());
  for (int64_t i = 0; i < axis.count(); ++i) points[i] = axis[i];
  return points;
}

template <class T, class Offset>
void write_result(const Correlation& c) {
  using A = Accumulator<T>;
  const std::vector<Point> terms = all_points(c.weight.axis);
  const int64_t depth = terms.size(), strips = ceil_div(c.result.axis.count(), kPositions);

  parallel_for(Channels::blocks(c) * strips, 1, [&](int64_t begin, int64_t end) {
    std::vector<A> panel(kTerms * kPositions), sums(std::min(kChannels, c.channels) * kPositions);
    Strip strip;
    for (int64_t task = begin; task < end; ++task) {
      const Channels channels(c, task / strips);
      strip.move_to(c.result.axis, task % strips);
      for (int64_t k = 0; k < channels.count; ++k) {
        const int64_t channel = channels.group * c.channels + channels.first + k;
        std::fill_n(&sums[k * kPositions], kPositions,
                    c.bias ? widen(static_cast<const T*>(c.bias)[channel]) : 0);
      }
      for (int64_t first = 0; first < depth; first += kTerms) {
        const int64_t count = std::min(kTerms, depth - first);
        for (int64_t t = 0; t < count; ++t) {
          gather<T, Offset>(c, channels.group, strip, terms[first + t], &panel[t * kPositions]);
        }
        for (int64_t k = 0; k < channels.count; ++k) {
          const T* weight = c.weight.channel<T>(channels.group, channels.first + k);
          A weights[kTerms];
          for (int64_t t = 0; t < count; ++t) weights[t] = widen(weight[terms[first + t].offset]);
          if (std::all_of(weights, weights + count, [](A value) { return std::isfinite(value); })) {
            add_weighted(panel.data(), weights, count, strip.length, &sums[k * kPositions]);
            continue;
          }
          for (int64_t t = 0; t < count; ++t) {
            for_each_inside(c, strip, terms[first + t], [&](int64_t i) {
              sums[k * kPositions + i] += weights[t] * panel[t * kPositions + i];
            });
          }
        }
      }
      for (int64_t k = 0; k < channels.count; ++k) {
        T* result = c.result.channel<T>(channels.group, channels.first + k);
        for (const auto& run : strip.runs) {
          round_run(&sums[k * kPositions + run.first], run.length, result + run.start.offset,
                    c.result.axis.stride[3]);
        }
      }
    }
  });
}

template <class T>
void write_weight(const Correlation& c) {
  using A = Accumulator<T>;
  const std::vector<Point> terms = all_points(c.weight.axis);
  const int64_t depth = terms.size(), strips = ceil_div(c.result.axis.count(), kPositions);
  const int64_t term_blocks = ceil_div(depth, kTerms), tiles = Channels::blocks(c) * term_blocks;
  if (tiles == 0) return;
  const int64_t splits = std::max<int64_t>(std::min(kMostTasks / tiles, strips), 1);
  const int64_t outputs = c.groups * c.channels * depth;
  std::vector<double> parts(splits * outputs);  // [split][channel][term]

  parallel_for(splits * tiles, 1, [&](int64_t begin, int64_t end) {
    std::vector<A> panel(kTerms * kPositions), gradient(kPositions);
    Strip strip;
    for (int64_t task = begin; task < end; ++task) {
      const Channels channels(c, task % tiles / term_blocks);
      const int64_t split = task / tiles, first = task % term_blocks * kTerms,
                    count = std::min(kTerms, depth - first);
      for (int64_t index = strips * split / splits; index < strips * (split + 1) / splits; ++index) {
        strip.move_to(c.result.axis, index);
        for (int64_t t = 0; t < count; ++t) {
          gather<T, int64_t>(c, channels.group, strip, terms[first + t], &panel[t * kPositions]);
        }
        for (int64_t k = channels.first; k < channels.first + channels.count; ++k) {
          const T* result = c.result.channel<T>(channels.group, k);
          for (const auto& run : strip.runs) {
            widen_run(result + run.start.offset, c.result.axis.stride[3], run.length, &gradient[run.first]);
          }
          double* sums = &parts[split * outputs + (channels.group * c.channels + k) * depth + first];
          for (int64_t t = 0; t < count; ++t) {
            const A* line = &panel[t * kPositions];
            if (const A sum = dot(gradient.data(), line, strip.length); !std::isnan(sum)) {
              sums[t] += sum;
            } else if (!std::isnan(sums[t])) {
              for_each_inside(c, strip, terms[first + t],
                              [&](int64_t i) { sums[t] += gradient[i] * line[i]; });
            }
          }
        }
      }
    }
  });

  for (int64_t channel = 0; channel < c.groups * c.channels; ++channel) {
    T* weight = c.weight.channel<T>(channel / c.channels, channel % c.channels);
    for (int64_t t = 0; t < depth; ++t) {
      double sum = 0;
      for (int64_t split = 0; split < splits; ++split) sum += parts[split * outputs + channel * depth + t];
      weight[terms[t].offset] = round_to<T>(static_cast<A>(sum));
    }
  }
}

}  // namespace

void conv_cpu(const ConvParams& params) {
  dispatch(params.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto write = params.pass == ConvPass::kGradWeight ? write_weight<T> : write_result<T, int64_t>;
    for (int64_t index = 0; index < correlation_count(params); ++index) write(correlation(params, index));
  });
}

void conv_cpu_with_int32_offsets(const ConvParams& params) {
  dispatch(params.dtype, [&](auto zero) { write_result<decltype(zero), int32_t>(correlation(params, 0)); });
}

}  // namespace repro
