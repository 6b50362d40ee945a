// The index arithmetic of the general kernels, shared by the GPU and the CPU.
//
// Every pass is one matrix product with the same gathered matrix, patches[position, term], in which a term
// is a source channel and a tap:
//   result[position, channel] = sum over terms of     patches * weight[term, channel]
//   weight[term, channel]     = sum over positions of patches * result[position, channel]
// The input gradient is the first of these with x and y exchanged, once for each phase of the stride.
#pragma once

#include "conv/params.h"

namespace repro {

// A row or a column of the patches. The sum of a row's and a column's locates an element of the source.
struct Point {
  int64_t coordinate[3];
  int64_t source;  // offset in the source, which means nothing if the coordinates lie outside it
  int64_t offset;  // in the result for a position, in the weight for a term
};

// The positions (sample, depth, height, width) or the terms (source channel, three taps), as one flat index.
struct Axis {
  int64_t size[4];
  int64_t stride[4];  // of the result or the weight
  int64_t origin[3];  // source coordinates at index 0
  int64_t step[3];    // and how they move
  int64_t source_stride[4];
  bool outer_is_fastest;  // the flat index runs through size[0] first, rather than last

  REPRO_HD int64_t count() const { return size[0] * size[1] * size[2] * size[3]; }

  REPRO_HD Point operator[](int64_t flat) const {
    int64_t outer = 0;
    if (outer_is_fastest) {
      outer = flat % size[0];
      flat /= size[0];
    }
    Point point{};
    for (int d = 2; d >= 0; --d) {
      const int64_t rest = flat / size[d + 1];
      const int64_t index = flat - rest * size[d + 1];
      flat = rest;
      point.coordinate[d] = origin[d] + index * step[d];
      point.source += point.coordinate[d] * source_stride[d + 1];
      point.offset += index * stride[d + 1];
    }
    outer += flat;
    point.source += outer * source_stride[0];
    point.offset += outer * stride[0];
    return point;
  }
};

// The result or the weight: a matrix for each group, with an Axis one way and the channels the other.
struct Operand {
  void* data;
  int64_t group_stride;
  int64_t channel_stride;
  Axis axis;

  REPRO_HD int64_t offset(int64_t group, int64_t index) const {
    return group * group_stride + index * channel_stride;
  }

  template <class T>
  REPRO_HD T* channel(int64_t group, int64_t index) const {
    return static_cast<T*>(data) + offset(group, index);
  }
};

struct Source {
  const void* data;
  int64_t group_stride;
  int64_t extent[3];

  REPRO_HD bool holds(int dimension, int64_t coordinate) const {
    return static_cast<uint64_t>(coordinate) < static_cast<uint64_t>(extent[dimension]);
  }

  REPRO_HD bool holds(const Point& a, const Point& b) const {
    return holds(0, a.coordinate[0] + b.coordinate[0]) & holds(1, a.coordinate[1] + b.coordinate[1]) &
           holds(2, a.coordinate[2] + b.coordinate[2]);
  }
};

struct Correlation {
  Source source;
  Operand result;
  Operand weight;
  const void* bias;
  int64_t groups;
  int64_t channels;  // of the result, in each group
};

// How many correlations make up this pass: one, or for an input gradient one for each phase of the stride.
int64_t correlation_count(const ConvParams& params);

// They write disjoint parts of the output, and together all of it.
Correlation correlation(const ConvParams& params, int64_t index);

// All phases of an input gradient as one. Its coordinates are those in y times the stride, and a term exists
// only where the stride divides them.
Correlation all_phases(const ConvParams& params);

}  // namespace repro
