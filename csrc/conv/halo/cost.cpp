#include "conv/halo/cost.h"

#include <cmath>

namespace repro::halo {
namespace {

// The largest term, and something for the others, since they never overlap fully.
double overlapped(std::initializer_list<double> terms, const Coefficients& c) {
  double sum = 0;
  for (const double term : terms) sum += std::pow(term, c.overlap);
  return std::pow(sum, 1 / c.overlap);
}

// What shared memory leaves to L1, in KB. It is handed out in steps.
int l1_kilobytes(int shared_bytes) {
  for (const int step : {64, 100, 132, 164, 196}) {
    if (shared_bytes + 1024 <= step * 1024) return 256 - step;
  }
  return 28;
}

struct StageCost {
  const Coefficients& c;
  double tensor = 0;             // the tensor cores' time
  double shared = 0;             // the time of shared memory and L1
  double producer = 0;           // a producer's instructions and waits
  double filling = 0;            // the part of those that needs the stage to be empty
  double lines = 0;              // of L1, which loads hold while they are in flight
  double bytes = 0;              // from L2
  double handover = c.handover;  // which nothing hides

  // A product of 64 rows reads both operands from shared memory, at 128 bytes a cycle. With mma.sync each
  // warp reads the right one for itself, once for its `tiles` products.
  void add_products(int64_t count, int width, int tiles, Tier tier) {
    tensor += count * width / 2.0 * (tier == Tier::kSm90 ? 1 : c.mma_slowdown);
    shared += count * (16 + width / (tier == Tier::kSm90 ? 4.0 : tiles));
  }

  void add_window(const Window& w, Producers producers) {
    const int64_t rounds = ceil_div(w.items, kWarpgroup);
    const int64_t batches = ceil_div(rounds, batch_items(producers.words, w.load));
    const bool slots = w.load == Load::kSlots;
    const int sets = item_words(w.load) / 8, pieces = pieces_of(w.format), element = element_bytes(w.format);
    const double converting = sets * (w.format == Format::kTf32 ? c.tf32_round
                                      : pieces > 1              ? pieces * c.piece_round
                                                                : 0);
    const double time =
        batches * (slots ? c.slot_batch : c.pair_batch) + rounds * ((slots       ? c.slot_round
                                                                     : sets == 2 ? c.double_pair_round
                                                                                 : c.pair_round) +
                                                                    converting);
    filling += filling > 0 ? time
                           : time * (batches - 1) / batches +
                                 rounds * (sets * c.round_after_wait + converting / batches);
    producer += time / producers.warpgroups;
    // A run is what lies side by side in memory: some channels of a position, or a row of one channel.
    const int group_bytes = group_channels(w.format) * element, place_bytes = w.groups * group_bytes;
    const double item_bytes = slots ? 2 * sizeof(Slot) : sets * columns_per_item(w.load) * group_bytes,
                 all = w.items * item_bytes;
    const bool whole = w.column_stride <= place_bytes && (slots || w.column_stride > element);
    const double run = slots && !whole
                           ? place_bytes
                           : w.row_items.value * (whole ? place_bytes : columns_per_item(w.load) * element);
    const double touched =
        all / run * (slots && !whole ? std::max(run / 128, 1.0) : run / 128 + c.ragged_lines);
    lines += touched;
    bytes += all + all / run * c.bytes_per_run;
    shared += w.items * (slots ? c.shared_per_slot_item : sets * c.shared_per_pair_item) +
              touched * c.shared_per_line;
  }

  // After the products. Those that start inside a wide swizzle's pattern take a little longer.
  void add_boxes(const Stencil& p) {
    const double places = p.box_slots() / p.source.window.groups;
    producer += places * c.box_producer;
    filling += c.box_latency + places * c.box_filling;
    bytes += p.box_slots() * c.box_bytes_per_slot + places * c.box_bytes_per_place;
    handover = c.box_handover;
    if (p.source.window.groups > 2) tensor *= c.wide_swizzle, shared *= c.wide_swizzle;
  }

  void add_bulk_copies(int slots) {
    filling += c.bulk_latency + slots;
    bytes += slots * c.bulk_bytes_per_slot;
    shared += slots * c.shared_per_weight;
  }

  double cycles(int stages, int shared_bytes) const {
    const double l1 = lines * c.l1_per_line / l1_kilobytes(shared_bytes), products = std::max(tensor, shared);
    const double turn = (filling + products) * (stages == 1 ? c.single_stage : c.turn / stages);
    return handover + overlapped({products, producer + l1, bytes / c.l2_bytes, turn}, c) +
           c.exposed_shared * shared;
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
double store_cycles(const Stencil& p, const Coefficients& c) {
  const int channels = std::min(p.shape.channels, p.result_channels), values = 128 * p.shape.tiles * channels;
  const int columns = std::min(1 << static_cast<int>(p.store), p.shape.tiles), run = p.shape.run();
  const int together = p.store == Store::kRuns ? run : p.store == Store::kHalfRuns ? run / 2 : columns;
  // Lanes with no channel to store take as long as the others.
  const int lanes = std::min(ceil_div(channels, run), 4);
  const double each = run < 8 || p.store < Store::kHalfRuns ? c.narrow_store
                      : p.store == Store::kRuns             ? c.run_store
                                                            : c.half_run_store * p.shape.tiles;
  double cycles = c.store_start + values / (8.0 * lanes * together) * each;
  if (p.store < Store::kHalfRuns) {
    // Each row of a tile ends in parts of cache lines, and perhaps in parts of sectors.
    const int64_t edges =
        (p.result_stride[3] | p.tile_slots * p.shape.tiles) * element_bytes(p.source.window.format);
    const double each_row = p.store != Store::kQuads ? c.ragged_store
                            : edges % 32             ? c.split_sector_store
                            : edges % 128            ? c.split_line_store
                                                     : 0;
    cycles += channels * (128.0 / p.tile_slots) * each_row;
  }
  // In channels-last each value touches a sector. With an odd number of channels, that holds for every shape.
  if (p.store == Store::kScalars && p.result_stride[1] == 1 && p.result_channels % 2 == 0) {
    cycles += c.scattered_store * 128 * p.shape.tiles * p.result_channels / p.group_tiles.value;
  }
  if (p.source.window.format != Format::k16Bit) cycles *= c.float_store;
  // The widest rolling kernel spills registers here.
  return cycles + p.shape.sums() * (!p.shape.rolling       ? c.per_sum
                                    : p.shape.sums() > 128 ? c.per_spilled_sum
                                                           : c.per_rolling_sum);
}

}  // namespace

double estimate(const StencilPiece& piece, const Device& device, const Coefficients& c) {
  const Stencil& p = piece.stencil;
  const int blocks = p.chunks * (p.shape.rolling ? 1 : p.depth_taps);
  StageCost stage{c};
  stage.add_products(products_of(p.source.window.format) * kStencilConsumers * (p.ends[0] + p.ends[2]) *
                         p.shape.products() / 2,
                     p.shape.width(), p.shape.products(), device.tier);
  p.boxes.phases ? stage.add_boxes(p)
                 : stage.add_window(p.source.window, stencil_producers(device.tier, p.shape));
  if (device.tier != Tier::kSm90 || p.channel_tiles.value > 1 || (blocks && p.stages % blocks)) {
    stage.shared += p.weight_slots * c.shared_per_weight;
    stage.bytes += p.weight_slots * c.bytes_per_weight;
  }
  const double stages = (p.segment + p.depth_taps - 1.0) * p.chunks * staged_share(p);
  const double sums = stages * stage.cycles(p.stages, shared_bytes(p)),
               stores = p.segment * store_cycles(p, c);
  const double work = (sums + stores + c.work_start) * (p.advance % p.pitch.value == 0 ? 1
                                                        : p.boxes.phases               ? c.wrapped_boxes
                                                                                       : c.wrapped_band);
  const double repacking =
      piece.repacked_bytes()
          ? c.repack_start + piece.repacked_bytes() / (c.repack_bytes * device.multiprocessors)
          : 0;
  return repacking + ceil_div(p.works, device.multiprocessors) * work;
}

GradientCost::GradientCost(const Gradient& p, const Device& device, const Coefficients& c)
    : jobs_(p.jobs.value), tiles_(p.tiles), multiprocessors_(device.multiprocessors) {
  const Format format = p.y.window.format;
  const Producers producers = gradient_producers(device.tier, format, p.width);
  const Prestaging& s = p.prestaged;
  StageCost stage{c};
  stage.add_products(
      products_of(format) * std::min(p.taps[2], kGradientConsumers) * p.row_steps * p.column_steps, p.width,
      1, device.tier);
  if (s.pillars) {
    stage.add_bulk_copies(p.stage_slots());
    StageCost y{c}, x{c};
    y.add_window(p.y.window, {1, producers.words});
    x.add_window(p.x.window, {1, producers.words});
    const auto in_slab = [&](double of_y, double of_x) {
      return s.slab_pillars * (s.y_windows * of_y + (s.windows - s.y_windows) * of_x) / multiprocessors_;
    };
    const double written = in_slab(p.y_slots, p.x_slots) * sizeof(Slot);
    const double by_warps =
        in_slab(y.producer, x.producer) * 4 / (4 * producers.warpgroups - 1) * c.prestage_slowdown;
    slabs_ = static_cast<double>(s.pillars) / s.slab_pillars;
    before_ = (in_slab(y.bytes, x.bytes) + written) / c.memory_bytes;
    beside_ = std::max(by_warps, before_ + written / c.memory_bytes) * (1 - 1 / std::ceil(slabs_));
    launch_ = c.launch;
  } else {
    stage.add_window(p.y.window, producers);
    for (int plane = 0; plane < p.tile[2]; ++plane) stage.add_window(p.x.window, producers);
  }
  stage_ = stage.cycles(p.stages, shared_bytes(p)) + c.per_row_step * p.row_steps;
  per_split_ = c.split_start + p.part_size() * sizeof(float) / c.part_bytes;
}

double GradientCost::cycles(int64_t splits) const {
  const double products =
      ceil_div(jobs_ * splits, multiprocessors_) * (ceil_div(tiles_, splits) * stage_ + per_split_);
  return before_ + slabs_ * (std::hypot(products, beside_) + launch_);
}

}  // namespace repro::halo
