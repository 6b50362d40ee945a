#include "conv/halo/cost.h"

#include <algorithm>
#include <cmath>

namespace repro::halo {
namespace {

// The largest term, and something for the others, since they never overlap fully.
double overlapped(std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms) sum += std::pow(term, 3.3);
  return std::pow(sum, 1 / 3.3);
}

// What shared memory leaves to L1, in KB. It is handed out in steps.
int l1_kilobytes(int shared_bytes) {
  for (const int step : {64, 100, 132, 164, 196}) {
    if (shared_bytes + 1024 <= step * 1024) return 256 - step;
  }
  return 28;
}

struct StageCost {
  double tensor = 0;      // the tensor cores' time
  double shared = 0;      // the time of shared memory and L1
  double producer = 0;    // a producer's instructions and waits
  double filling = 0;     // the part of those that needs the stage to be empty
  double lines = 0;       // of L1, which loads hold while they are in flight
  double bytes = 0;       // from L2
  double handover = 150;  // which nothing hides

  // A product of 64 x width x 16 reads both operands from shared memory, at 128 bytes a cycle.
  void add_products(int64_t count, int width) {
    tensor += count * width / 2.0;
    shared += count * (16 + width / 4.0);
  }

  void add_window(const Window& w, Producers producers) {
    const int64_t rounds = ceil_div(w.items, kWarpgroup);
    const int64_t batches = ceil_div(rounds, batch_items(producers.words));
    const bool slots = w.load == Load::kSlots;
    const double per_round = slots ? 310 : 290;
    const double time = batches * (slots ? 720.0 : 1500.0) + rounds * per_round;
    filling += filling > 0 ? time : time * (batches - 1) / batches + rounds * 29;
    producer += time / producers.warpgroups;
    // A run is what lies side by side in memory: some channels of a position, or a row of one channel.
    const double item_bytes = (w.load == Load::kScalars ? 1 : 2) * sizeof(Slot), all = w.items * item_bytes;
    const bool whole = w.column_stride <= 8 * w.groups && (slots || w.column_stride > 1);
    const double run =
        slots && !whole ? 16.0 * w.groups : w.row_items.value * (whole ? 16.0 * w.groups : item_bytes / 8);
    const double touched = all / run * (run / 128 + (slots && !whole ? 1 - run / 128 : 1.6));
    lines += touched;
    bytes += all + all / run * 34;
    shared += w.items * (slots ? 0.85 : 0.66) + touched * 0.61;
  }

  // After the products. Those that start inside a wide swizzle's pattern take a little longer.
  void add_boxes(const Stencil& p) {
    const double places = p.box_slots() / p.source.window.groups;
    producer += places * 1.3;
    filling += 6900 + places * 5.3;
    bytes += p.box_slots() * 24.5 + places * 2.2;
    handover = 14;
    if (p.source.window.groups > 2) tensor *= 1.07, shared *= 1.07;
  }

  double cycles(int stages, int shared_bytes) const {
    const double l1 = lines * 13 / l1_kilobytes(shared_bytes);
    const double turn = (filling + std::max(tensor, shared)) * 0.23 / stages;
    return handover + overlapped({std::max(tensor, shared), producer + l1, bytes / 40, turn}) +
           0.064 * shared;
  }
};

// The share of a work's source planes that are no padding, and so are staged.
double staged_share(const Stencil& p) {
  if (p.shape.rolling) {
    const double planes = p.segments.value * (p.segment + 2.0);
    return std::max(1 - (std::max<int64_t>(-p.origin[0], 0) * 2.0) / planes, 0.1);
  }
  const int64_t planes = std::min<int64_t>(p.result_extent[0], 64);
  int staged = 0;
  for (int64_t i = 0; i < planes * p.depth_taps; ++i) {
    staged +=
        p.source.has_plane(p.origin[0] + i / p.depth_taps * p.plane_step + i % p.depth_taps * p.tap_step);
  }
  return static_cast<double>(staged) / (planes * p.depth_taps);
}

// One tile of one plane.
double store_cycles(const Stencil& p) {
  const int channels = std::min(p.shape.channels, p.result_channels), values = 128 * p.shape.tiles * channels;
  const int columns = std::min(1 << static_cast<int>(p.store), p.shape.tiles), run = p.shape.run();
  const int together = p.store == Store::kRuns ? run : p.store == Store::kHalfRuns ? run / 2 : columns;
  // Lanes with no channel to store take as long as the others.
  const int lanes = std::min(ceil_div(channels, run), 4);
  const double each = run < 8 || p.store < Store::kHalfRuns ? 4.7
                      : p.store == Store::kRuns             ? 8
                                                            : 4 * p.shape.tiles;
  double cycles = 92 + values / (8.0 * lanes * together) * each;
  if (p.store == Store::kPairs || p.store == Store::kScalars) {  // each row ends in parts of sectors
    cycles += channels * (128.0 / p.tile_slots) * 6.4;
  }
  // In channels-last each value touches a sector. With an odd number of channels, that holds for every shape.
  if (p.store == Store::kScalars && p.result_stride[1] == 1 && p.result_channels % 2 == 0) {
    cycles += 1.25 * 128 * p.shape.tiles * p.result_channels / p.group_tiles.value;
  }
  // The widest rolling kernel spills registers here.
  return cycles + p.shape.sums() * (!p.shape.rolling ? 6.2 : p.shape.sums() > 128 ? 13 : 2.4);
}

}  // namespace

double estimate(const Stencil& p, const Device& device) {
  const int blocks = p.chunks * (p.shape.rolling ? 1 : p.depth_taps);
  StageCost stage;
  stage.add_products(kStencilConsumers * (p.ends[0] + p.ends[2]) * p.shape.tiles / 2, p.shape.width());
  p.boxes.phases ? stage.add_boxes(p)
                 : stage.add_window(p.source.window, stencil_producers(device.tier, p.shape));
  if (p.channel_tiles.value > 1 || (blocks && p.stages % blocks)) {
    stage.shared += p.weight_slots * 0.066;
    stage.bytes += p.weight_slots * 4.8;
  }
  const double stages = (p.segment + p.depth_taps - 1.0) * p.chunks * staged_share(p);
  const double sums = stages * stage.cycles(p.stages, shared_bytes(p)), stores = p.segment * store_cycles(p);
  const double work = (sums + stores + 810) * (p.advance % p.pitch.value ? 1.09 : 1);
  return ceil_div(p.works, device.multiprocessors) * work;
}

double stage_cycles(const Gradient& p, const Device& device) {
  const Producers producers = gradient_producers(device.tier, p.width);
  StageCost stage;
  stage.add_products(std::min(p.taps[2], kGradientConsumers) * p.row_steps * p.column_steps, p.width);
  stage.add_window(p.y.window, producers);
  for (int plane = 0; plane < p.tile[2]; ++plane) stage.add_window(p.x.window, producers);
  return stage.cycles(p.stages, shared_bytes(p)) + 21 * p.row_steps;
}

}  // namespace repro::halo
