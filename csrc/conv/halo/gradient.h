// A weight gradient on tensor cores: its parameters, and all of its index arithmetic.
//
// Positions are the terms of the matrix product. Both windows are staged as [row][group][column], so a walk
// over groups of channels runs on into the next rows: the product's 64 rows are rows and channels of y, and
// its columns are rows, planes and channels of x. Each block of it belongs to one tap, or to none and is
// dropped. Each of three warpgroups takes one tap along the width. A job is one such product; it is split
// over the positions, and the parts are added in a fixed order.
//
// In a wide layer many jobs read each window, and the producers cannot keep up. There the windows are
// prestaged: written once to the workspace just as a stage holds them, from where the jobs fetch them with
// bulk copies. That takes one launch for each slab of pillars, and each launch prestages the next slab while
// it multiplies its own. A pillar is one tile of every plane.
//
// The zeros of the padding, and those of a tile that has moved back, must meet no infinity or NaN. Checking
// each value would slow the producers, so the consumers check their sums. If one is not finite, the block
// does its works again with stand-ins, and leaves a mark (conv/nonfinite/nonfinite.h).
#pragma once

#include "conv/halo/window.h"
#include "conv/nonfinite/nonfinite.h"

namespace repro::halo {

constexpr int kGradientConsumers = 3;

struct GradientWork {
  int group, y_channel, x_channel, tap[3];  // the first of each
  int first_tile, end_tile;
};

// Where a tile lies in y. One that would pass the edge moves back, and its y is zero where the last one has
// been, or where it then starts before the plane.
struct GradientTile {
  int64_t sample, plane, first_row, first_column, row, column;
};

// A pillar in the workspace is [plane][y block] windows of y, and then [plane][x block] windows of x.
struct Slab {
  Slot* slots;
  int first, count;  // pillars
};

struct Prestaging {
  int pillars, slab_pillars;  // 0 if the producers stage the windows themselves
  int y_windows, windows;     // in a pillar
  IndexDivisor y_blocks, x_blocks;
  Slab current, next;
};

// Of the weight. Its channel of y is counted within its group.
struct WeightElement {
  int group, index[5];
};

// Puts stand-ins into a slot that holds T, or pieces of it. Returns whether it did.
template <class T>
REPRO_HD bool stand_in(Slot& slot) {
  using Operand = std::conditional_t<std::is_same_v<T, Half>, Half, BFloat16>;
  bool found = false;
  REPRO_UNROLL
  for (uint32_t& word : slot.words) {
    uint32_t high = word >> 16;
    found |= nonfinite::stand_in<Operand>(word) | nonfinite::stand_in<Operand>(high);
    word = (word & 0xffff) | high << 16;
  }
  return found;
}

struct Gradient {
  Input x, y;
  float* parts;  // [split][job][warpgroup][64][width]
  int width;     // of the product
  // Its later rows and columns read whatever shared memory holds. Both are multiples of 8.
  int staged_rows, staged_columns;
  nonfinite::Marks marks;
  int64_t stride[3], padding[3];
  int dilation[3], taps[3];
  int shift;  // columns staged before the first one needed, so that pairs are aligned

  int fold;     // rows of y in a product
  int tile[5];  // of the weight in a job: channels of y and of x, and taps
  IndexDivisor job_tiles[5], jobs;

  int tile_rows, tile_columns;
  IndexDivisor column_tiles, row_tiles, planes;
  int tiles;  // of one launch
  // Splits that run together, `lanes` of them, take neighbouring tiles, `length` each.
  IndexDivisor lanes;
  int length, splits, works;

  Prestaging prestaged;

  int stages, y_slots, x_slots;  // of all pieces
  int row_steps, column_steps;   // a step is 16 positions: 16 columns, or 8 of two rows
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

  REPRO_HD GradientTile tile_at(int64_t sample, int64_t plane, int row_tile, int column_tile) const {
    const int64_t row = int64_t{row_tile} * tile_rows, column = int64_t{column_tile} * tile_columns;
    return {sample,
            plane,
            row,
            column,
            lesser(row, y.extent[1] - tile_rows),
            lesser(column, y.extent[2] - tile_columns)};
  }

  REPRO_HD Placement place_y(const GradientTile& t, int group, int channel) const {
    Placement at = y.place(t.sample, group, channel, t.plane, t.row, t.column);
    at.rows = clip(t.row, t.first_row, y.extent[1]);
    at.columns = clip(t.column, t.first_column, y.extent[2]);
    return at;
  }

  // `plane` counts from the start of the padding.
  REPRO_HD Placement place_x(const GradientTile& t, int group, int channel, int64_t plane,
                             int row_tap) const {
    return x.place(t.sample, group, channel, plane - padding[0],
                   t.row * stride[1] + row_tap * dilation[1] - padding[1],
                   t.column * stride[2] - padding[2] - shift);
  }

  // Calls stage(window, placement, first slot) for y, and for each plane of x.
  template <class Stage>
  REPRO_HD void for_each_window(const GradientWork& w, uint32_t index, Stage&& stage) const {
    const int column_tile = column_tiles.peel(index);
    int64_t plane = taps[0] > 1 ? planes.peel(index) : 0;
    const int row_tile = row_tiles.peel(index);
    if (taps[0] == 1) plane = planes.peel(index);
    const GradientTile at = tile_at(index, plane, row_tile, column_tile);
    REPRO_NO_UNROLL
    for (int t = -1; t < tile[2]; ++t) {
      stage((t < 0 ? y : x).window,
            t < 0 ? place_y(at, w.group, w.y_channel)
                  : place_x(at, w.group, w.x_channel, plane * stride[0] + (w.tap[0] + t) * dilation[0],
                            w.tap[1]),
            t < 0 ? 0 : y_slots + t * plane_slots());
    }
  }

  // The slots of a pillar before one of its windows.
  REPRO_HD int64_t slots_before(int window) const {
    const int of_y = lesser(window, prestaged.y_windows);
    return int64_t{of_y} * y_slots + int64_t{window - of_y} * x_slots;
  }

  REPRO_HD Slot* prestaged_at(const Slab& slab, int pillar, int window) const {
    return slab.slots + pillar * slots_before(prestaged.windows) + slots_before(window);
  }

  // One lane's share of one window of the next slab.
  template <Format kFormat, int kWords>
  REPRO_HD void prestage(uint32_t index, int lane) const {
    const Slab& slab = prestaged.next;
    const int within = index % slab.count, window = index / slab.count;
    uint32_t pillar = slab.first + within;
    const int column_tile = column_tiles.peel(pillar), row_tile = row_tiles.peel(pillar);
    const bool of_y = window < prestaged.y_windows;
    uint32_t plane = of_y ? window : window - prestaged.y_windows;
    uint32_t block = (of_y ? prestaged.y_blocks : prestaged.x_blocks).peel(plane);
    const int row_tap = of_y ? 0 : job_tiles[3].peel(block) * tile[3];
    const int channel = job_tiles[!of_y].peel(block) * tile[!of_y];
    const GradientTile at = tile_at(pillar, plane, row_tile, column_tile);
    stage<kFormat, kWords, 32>(
        (of_y ? y : x).window,
        of_y ? place_y(at, block, channel) : place_x(at, block, channel, plane, row_tap), lane,
        prestaged_at(slab, within, window), [] {});
  }

  // Calls copy(source, first slot, slots) for the two windows of a tile of the current slab.
  template <class Copy>
  REPRO_HD void for_each_prestaged(const GradientWork& w, uint32_t index, Copy&& copy) const {
    const int plane = planes.peel(index),
              x_plane = static_cast<int>(plane * stride[0]) + w.tap[0] * dilation[0];
    const auto block = [&](int side, int channel) {
      return w.group * job_tiles[side].value + channel / tile[side];
    };
    const int x_block = block(1, w.x_channel) * job_tiles[3].value + w.tap[1] / tile[3];
    copy(prestaged_at(prestaged.current, index, plane * prestaged.y_blocks.value + block(0, w.y_channel)), 0,
         y_slots);
    copy(prestaged_at(prestaged.current, index,
                      prestaged.y_windows + x_plane * prestaged.x_blocks.value + x_block),
         y_slots, x_slots);
  }

  // Where a consumer thread's sums 4n and 4n + 1 go for n = 0. The next two lie 8 rows on; then come 8
  // columns on.
  REPRO_HD float* part(int64_t index, int thread) const {
    return parts + index * part_size() + (thread / 32 * 16 + thread % 32 / 4) * width + thread % 4 * 2;
  }

  // The element at a flat index that runs through the channels of x fastest.
  REPRO_HD WeightElement element_at(uint32_t index) const {
    WeightElement element;
    element.index[1] = index % x.channels;
    index /= x.channels;
    for (int d = 2; d >= 0; --d) {
      element.index[d + 2] = index % taps[d];
      index /= taps[d];
    }
    element.index[0] = index % y.channels;
    element.group = index / y.channels;
    return element;
  }

  // Its sum over the first split, and the first of the rows that are folded.
  REPRO_HD float* first_part(const WeightElement& element) const {
    int job = element.group, within[5];
    for (int d = 0; d < 5; ++d) {
      job = job * job_tiles[d].value + element.index[d] / tile[d];
      within[d] = element.index[d] % tile[d];
    }
    return parts + int64_t{job} * part_size() + (within[4] * 64 + within[0]) * width +
           (within[3] * dilation[1] * tile[2] + within[2]) * tile[1] + within[1];
  }

  // Adds up the splits `first`, `first + every`, ... of the element at a flat index, and says where it goes.
  REPRO_HD float reduce(uint32_t index, int first, int every, const int64_t (&strides)[5],
                        int64_t& offset) const {
    const WeightElement element = element_at(index);
    offset = int64_t{element.group} * y.channels * strides[0];
    for (int d = 0; d < 5; ++d) offset += element.index[d] * strides[d];
    const float* from = first_part(element);
    const int64_t fold_step = tile[0] * width + stride[1] * tile[2] * tile[1],
                  split_step = int64_t{jobs.value} * part_size();
    float sum = 0;
    for (int f = 0; f < fold; ++f) {
      for (int split = first; split < splits; split += every) sum += from[split * split_step + f * fold_step];
    }
    return sum;
  }
};

}  // namespace repro::halo
