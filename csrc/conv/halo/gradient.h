// A weight gradient on tensor cores: its parameters, and all of its index arithmetic.
//
// Positions are the terms of the matrix product. Both windows are staged as [row][group][column], so a walk
// over groups of channels runs on into the next rows: the product's 64 rows are rows and channels of y, and
// its columns are rows, planes and channels of x. Each block of it belongs to one tap, or to none and is
// dropped. Each of three warpgroups takes one tap along the width. A job is one such product; it is split
// over the positions, and the parts are added in a fixed order.
#pragma once

#include "common/element.h"
#include "conv/halo/window.h"

namespace repro::halo {

constexpr int kGradientConsumers = 3;

struct GradientWork {
  int group, y_channel, x_channel, tap[3];  // the first of each
  int first_tile, end_tile;
};

struct Gradient {
  Input x, y;
  float* parts;  // [split][job][warpgroup][64][width]
  int width;     // of the product
  int64_t stride[3], padding[3];
  int dilation[3], taps[3];
  int shift;  // columns staged before the first one needed, so that pairs are aligned

  int fold;     // rows of y in a product
  int tile[5];  // of the weight in a job: channels of y and of x, and taps
  IndexDivisor job_tiles[5], jobs;

  int tile_rows, tile_columns;
  IndexDivisor column_tiles, row_tiles, planes;
  int tiles;
  // Splits that run together, `lanes` of them, take neighbouring tiles, `length` each.
  IndexDivisor lanes;
  int length, splits, works;

  int stages, y_slots, x_slots;
  int row_steps, column_steps;  // a step is 16 positions: 16 columns, or 8 of two rows
  // In slots, for y and for x: between row steps, and between the halves of a step.
  int row_advance[2], apart[2];

  REPRO_HD int stage_slots() const { return y_slots + x_slots; }
  REPRO_HD int part_size() const { return kGradientConsumers * 64 * width; }
  REPRO_HD int plane_slots() const { return x.window.groups * x.window.group_step; }

  REPRO_HD GradientWork work(uint32_t index) const {
    uint32_t job = jobs.peel(index);
    GradientWork w;
    for (int d = 2; d >= 0; --d) w.tap[d] = job_tiles[d + 2].peel(job) * tile[d + 2];
    w.x_channel = job_tiles[1].peel(job) * tile[1];
    w.y_channel = job_tiles[0].peel(job) * tile[0];
    w.group = job;
    const int lane = lanes.peel(index), round = length * lanes.value;
    w.first_tile = index * round + lane;
    w.end_tile = static_cast<int>(index + 1) * round < tiles ? (index + 1) * round : tiles;
    return w;
  }

  // The first slot of x for a warpgroup's tap, or -1 if the weight has no such tap.
  REPRO_HD int tap_slot(const GradientWork& w, int warpgroup) const {
    const int tap = w.tap[2] + warpgroup;
    return tap < taps[2] ? y_slots + x.window.slot(0, 0, shift + tap * dilation[2]) : -1;
  }

  // Calls stage(window, placement, first slot) for y, and for each plane of x.
  //
  // A tile that would pass the edge moves back, and its y is zero where the last one has been. So every
  // product of x is one that its tap really has, and a NaN in x reaches no other.
  template <class Stage>
  REPRO_HD void for_each_window(const GradientWork& w, uint32_t index, Stage&& stage) const {
    const int64_t first_column = int64_t{column_tiles.peel(index)} * tile_columns;
    int64_t plane = taps[0] > 1 ? planes.peel(index) : 0;
    const int64_t first_row = int64_t{row_tiles.peel(index)} * tile_rows;
    if (taps[0] == 1) plane = planes.peel(index);
    const int64_t last_row = y.extent[1] - tile_rows, last_column = y.extent[2] - tile_columns;
    const int64_t row = first_row < last_row ? first_row : last_row;
    const int64_t column = first_column < last_column ? first_column : last_column;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int t = -1; t < tile[2]; ++t) {
      Placement at;
      if (t < 0) {
        at = y.place(index, w.group, w.y_channel, plane, row, column);
        at.rows = clip(row, first_row, y.extent[1]);
        at.columns = clip(column, first_column, y.extent[2]);
      } else {
        at = x.place(
            index, w.group, w.x_channel, plane * stride[0] + (w.tap[0] + t) * dilation[0] - padding[0],
            row * stride[1] + w.tap[1] * dilation[1] - padding[1], column * stride[2] - padding[2] - shift);
      }
      stage((t < 0 ? y : x).window, at, t < 0 ? 0 : y_slots + t * plane_slots());
    }
  }

  // Where a consumer thread's sums 4n and 4n + 1 go for n = 0. The next two lie 8 rows on; then come 8
  // columns on.
  REPRO_HD float* part(int64_t index, int thread) const {
    return parts + index * part_size() + (thread / 32 * 16 + thread % 32 / 4) * width + thread % 4 * 2;
  }

  // The splits `first`, `first + every`, ... of one element, whose channel of y is counted within its group.
  REPRO_HD float add_parts(int group, const int (&element)[5], int first, int every) const {
    int job = group, within[5];
    for (int d = 0; d < 5; ++d) {
      job = job * job_tiles[d].value + element[d] / tile[d];
      within[d] = element[d] % tile[d];
    }
    const int x_row = tile[2] * tile[1];
    const float* from = parts + int64_t{job} * part_size() + (within[4] * 64 + within[0]) * width +
                        within[3] * dilation[1] * x_row + within[2] * tile[1] + within[1];
    const int64_t fold_step = tile[0] * width + stride[1] * x_row,
                  split_step = int64_t{jobs.value} * part_size();
    float sum = 0;
    for (int f = 0; f < fold; ++f) {
      for (int split = first; split < splits; split += every) sum += from[split * split_step + f * fold_step];
    }
    return sum;
  }

  // Adds up the element at a flat index that runs through the channels of x fastest, and says where it goes.
  REPRO_HD float reduce(uint32_t index, int first, int every, const int64_t (&strides)[5],
                        int64_t& offset) const {
    int element[5];
    element[1] = index % x.channels;
    index /= x.channels;
    for (int d = 2; d >= 0; --d) {
      element[d + 2] = index % taps[d];
      index /= taps[d];
    }
    offset = index * strides[0];
    for (int d = 1; d < 5; ++d) offset += element[d] * strides[d];
    element[0] = index % y.channels;
    return add_parts(index / y.channels, element, first, every);
  }
};

}  // namespace repro::halo
