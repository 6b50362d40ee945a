#include "conv/halo/gradient_plan.h"

#include <sstream>

#include "conv/halo/cost.h"

namespace repro::halo {
namespace {

constexpr int64_t kPrestagedPartBytes = kMaxWorkspace - 2 * kSlabBytes;

int x_rows(const Gradient& p, int y_rows) {
  return static_cast<int>((y_rows - 1) * p.stride[1]) + (p.tile[3] - 1) * p.dilation[1] + 1;
}

Gradient describe(const ConvParams& params) {
  Gradient p{};
  p.y = input_of(params.y, format_of(params), params.groups);
  // The last tile of a row starts wherever y ends, which must not split a pair of x.
  p.x = input_of(params.x, format_of(params), params.groups, params.y.size[4] * params.stride[2] % 2 == 0);
  p.shift = static_cast<int>(params.padding[2] % columns_per_item(p.x.window.load));
  for (int d = 0; d < 3; ++d) {
    p.stride[d] = params.stride[d];
    p.padding[d] = params.padding[d];
    p.dilation[d] = static_cast<int>(params.dilation[d]);
    p.taps[d] = static_cast<int>(params.w.size[d + 2]);
  }
  return p;
}

// Fills the product's columns with channels of x, given the rest of the job.
bool divide_weight(const ConvParams& params, Gradient& p) {
  const int room = p.width / 8 / (x_rows(p, p.fold) * p.tile[2]), needed = ceil_div(p.x.channels, 8);
  if (room == 0) return false;
  p.tile[1] = 8 * even_part(needed, room);
  p.tile[4] = kGradientConsumers;
  p.staged_rows = p.fold * p.tile[0];
  p.staged_columns = x_rows(p, p.fold) * p.tile[2] * p.tile[1];
  int64_t jobs = params.groups;
  for (int d = 0; d < 5; ++d) {
    p.job_tiles[d] = ceil_div(d == 0 ? p.y.channels : params.w.size[d], p.tile[d]);
    jobs *= p.job_tiles[d].value;
    if (jobs * p.part_size() * sizeof(float) > kMaxWorkspace) return false;
  }
  p.jobs = jobs;
  return true;
}

bool lay_out_tile(const ConvParams& params, const Device& device, Gradient& p) {
  const int rows = p.tile_rows, columns = p.tile_columns, rows_in_step = columns == 8 ? 2 * p.fold : p.fold;
  // Only a plane that holds no step gets a tile that is larger than itself.
  const bool is_tiny = p.y.extent[2] < (p.y.extent[1] > 1 ? 8 : 16);
  if (rows > round_up(p.y.extent[1], is_tiny ? 2 : 1) || columns > round_up(p.y.extent[2], is_tiny ? 8 : 1) ||
      rows % rows_in_step) {
    return false;
  }
  const int64_t x_columns =
      round_up(p.shift + (columns - 1) * p.stride[2] + (p.taps[2] - 1) * p.dilation[2] + 1,
               columns_per_item(p.x.window.load));
  const Producers producers = gradient_producers(device.tier, p.y.window.format, p.width);
  if (x_columns * x_rows(p, rows) > 1 << 14 ||
      !shape_window(p.y, params.y, p.tile[0] / 8, columns, rows * columns, 1, columns, producers) ||
      !shape_window(p.x, params.x, p.tile[1] / 8, x_columns, x_rows(p, rows) * x_columns, p.stride[2],
                    ceil_div(x_columns, p.stride[2]), producers)) {
    return false;
  }
  Window &y = p.y.window, &x = p.x.window;
  y.row_step = y.groups * y.group_step;
  x.row_step = p.tile[2] * p.plane_slots();
  // The rows and columns of the product that are dropped still read, so the stage has room for them.
  y.piece_step = round_up((rows - p.fold) * y.row_step + 8 * y.group_step, 8);
  const int x_reach = std::max(p.width / 8 * x.group_step, x.group_step + dense_slots(p.width));
  x.piece_step = round_up((x_rows(p, rows) - x_rows(p, p.fold)) * x.row_step + x_reach, 8);
  p.y_slots = pieces_of(y.format) * y.piece_step;
  p.x_slots = pieces_of(x.format) * x.piece_step;
  p.stages = std::min(stages_that_fit(p.stage_slots(), device), 3);

  p.row_steps = rows / rows_in_step;
  p.column_steps = ceil_div(columns, 16);
  const int fold_slots[2] = {p.fold * y.row_step, static_cast<int>(p.fold * p.stride[1]) * x.row_step};
  for (int side = 0; side < 2; ++side) {
    p.row_advance[side] = rows_in_step / p.fold * fold_slots[side];
    p.apart[side] = columns == 8 ? fold_slots[side] : 8;
  }

  const int64_t column_tiles = ceil_div(p.y.extent[2], columns), row_tiles = ceil_div(p.y.extent[1], rows);
  const int64_t tiles = params.y.size[0] * p.y.extent[0] * row_tiles * column_tiles;
  if (p.stages < 2 || tiles > kMaxIndex / 2) return false;
  p.column_tiles = column_tiles;
  p.row_tiles = row_tiles;
  p.planes = p.y.extent[0];
  p.tiles = static_cast<int>(tiles);
  return true;
}

// Cuts the pillars into slabs of about equal size. False if one alone is too large.
bool prestage(const ConvParams& params, int64_t slab_bytes, Gradient& p) {
  const int64_t planes = p.planes.value,
                x_planes = (planes - 1) * p.stride[0] + (p.taps[0] - 1) * p.dilation[0] + 1;
  const int64_t y_blocks = params.groups * p.job_tiles[0].value;
  const int64_t x_blocks = params.groups * p.job_tiles[1].value * p.job_tiles[3].value;
  const int64_t most =
      slab_bytes / sizeof(Slot) / (planes * y_blocks * p.y_slots + x_planes * x_blocks * p.x_slots);
  if (most == 0 || p.tile[2] > 1 || p.jobs.value * sizeof(float) * p.part_size() > kPrestagedPartBytes)
    return false;
  Prestaging& s = p.prestaged;
  s.pillars = static_cast<int>(p.tiles / planes);
  s.slab_pillars = even_part(s.pillars, most);
  s.y_windows = static_cast<int>(planes * y_blocks);
  s.windows = static_cast<int>(s.y_windows + x_planes * x_blocks);
  s.y_blocks = y_blocks, s.x_blocks = x_blocks;
  p.tiles = static_cast<int>(s.slab_pillars * planes);
  return true;
}

// Picks the number of splits, and returns the whole time.
double split_positions(const Device& device, Gradient& p) {
  const GradientCost cost(p, device);
  const int64_t room = p.prestaged.pillars ? kPrestagedPartBytes : kMaxWorkspace, jobs = p.jobs.value;
  const int64_t most = std::min<int64_t>(p.tiles, room / (jobs * p.part_size() * sizeof(float)));
  // The tensor cores truncate as they add, so a part is kept short enough for the result's precision, where
  // that costs little.
  const Format format = p.y.window.format;
  const double accurate_steps = format == Format::k16Bit       ? 1 << 14
                                : format == Format::kTwoPieces ? 1 << 10
                                                               : INFINITY;
  double best = INFINITY;
  for (const int64_t together : {device.multiprocessors / jobs, device.multiprocessors / jobs + 1}) {
    const int64_t lanes = std::clamp<int64_t>(together, 1, most);
    for (int64_t splits = lanes; splits <= std::min(most, 16 * lanes); splits += lanes) {
      const int64_t length = ceil_div(p.tiles, splits);
      const double excess = length / accurate_steps * p.row_steps * p.column_steps;
      const double cycles = cost.cycles(splits) * std::clamp(excess, 1.0, 1.2);
      if (cycles >= best) continue;
      best = cycles;
      p.lanes = lanes;
      p.length = static_cast<int>(length);
      p.splits = static_cast<int>(splits);
      p.works = static_cast<int>(jobs * splits);
    }
  }
  return best;
}

void add_tilings(const ConvParams& params, const Device& device, int64_t slab_bytes, int kernel, Gradient p,
                 Cutoff& cutoff, std::vector<GradientPlan>& all) {
  const auto add = [&](Gradient& each) {
    const double cycles = split_positions(device, each);
    if (cutoff.admits(cycles)) all.push_back({kernel, each, cycles});
  };
  for (p.tile_columns = 8; p.tile_columns <= 256; p.tile_columns *= 2) {
    for (const int rows : {1, 2, 4, 6, 8, 16}) {
      p.tile_rows = rows;
      if (!lay_out_tile(params, device, p)) continue;
      if (Gradient other = p; device.tier == Tier::kSm90 && prestage(params, slab_bytes, other)) add(other);
      for (; p.stages >= 2; --p.stages) {
        if (gradient_producers(device.tier, p.y.window.format, p.width).can_fill(p.stages)) add(p);
      }
    }
  }
}

// The ways to share a job's taps and channels between the rows and the columns of the product.
std::vector<Gradient> jobs_of(Gradient p) {
  std::vector<Gradient> all;
  for (p.tile[0] = 8; p.tile[0] <= 64 && (p.tile[0] == 8 || p.tile[0] < 2 * p.y.channels); p.tile[0] *= 2) {
    if (p.tile[0] < 32 && p.tile[0] < p.y.channels) continue;
    for (p.fold = 1; p.fold * p.tile[0] <= 64; p.fold *= 2) {
      for (p.tile[2] = p.taps[0]; p.tile[2] > 0; p.tile[2] = p.tile[2] > 1) {
        for (p.tile[3] = p.taps[1]; p.tile[3] > 0; p.tile[3] = p.tile[3] > 1) all.push_back(p);
      }
    }
  }
  return all;
}

template <Tier kTier>
std::vector<int> widths_of(const ConvParams& params) {
  return dispatch_format<Format::kTwoPieces>(params, [](auto, auto format) {
    const auto& all = GradientWidths<kTier, format>::kAll;
    return std::vector(std::begin(all), std::end(all));
  });
}

int64_t part_bytes(const Gradient& p) { return p.works * int64_t{sizeof(float)} * p.part_size(); }
// The bound on the parts leaves room for these.
int64_t mark_bytes(const Gradient& p) { return round_up(p.works, 256); }
int64_t slab_slots(const Gradient& p) {
  return p.prestaged.slab_pillars * p.slots_before(p.prestaged.windows);
}

}  // namespace

std::string GradientPlan::name() const {
  const Gradient& p = gradient;
  std::ostringstream text;
  text << "n" << p.width << (p.prestaged.pillars ? " prestaged" : "") << " k" << p.tile[0] << "x" << p.fold
       << " t" << p.tile[2] << "x" << p.tile[3] << " " << p.tile_rows << "x" << p.tile_columns << " s"
       << p.stages;
  return text.str();
}

int64_t GradientPlan::workspace() const {
  const Prestaging& s = gradient.prestaged;
  return part_bytes(gradient) + mark_bytes(gradient) +
         (s.pillars > s.slab_pillars ? 2 : 1) * slab_slots(gradient) * sizeof(Slot);
}

Gradient GradientPlan::for_each_launch(const ConvParams& params, int blocks, void* workspace,
                                       const std::function<void(const Gradient&)>& launch) const {
  Gradient p = gradient;
  p.x.data = static_cast<const char*>(params.x.data);
  p.y.data = static_cast<const char*>(params.y.data);
  p.parts = static_cast<float*>(workspace);
  if (nonfinite::meets_padding(params) || p.y.extent[1] % p.tile_rows || p.y.extent[2] % p.tile_columns)
    p.marks.data = static_cast<uint8_t*>(workspace) + part_bytes(p);
  const auto run = [&] {
    launch(p);
    if (p.tiles) p.marks.note_launch(blocks);
  };
  Prestaging& s = p.prestaged;
  if (!s.pillars) return run(), p;
  Slot* const slabs = static_cast<Slot*>(workspace) + (part_bytes(p) + mark_bytes(p)) / sizeof(Slot);
  for (int first = 0; first < s.pillars + s.slab_pillars; first += s.slab_pillars) {
    s.current = s.next;
    s.next = {slabs + first / s.slab_pillars % 2 * slab_slots(p), first,
              std::clamp(s.pillars - first, 0, s.slab_pillars)};
    p.tiles = s.current.count * p.planes.value;
    run();
  }
  return p;
}

std::vector<GradientPlan> gradient_candidates(const ConvParams& params, const Device& device,
                                              int64_t slab_bytes, Cutoff cutoff) {
  const auto widths =
      device.tier == Tier::kSm90 ? widths_of<Tier::kSm90>(params) : widths_of<Tier::kSm80>(params);
  std::vector<GradientPlan> all;
  for (Gradient p : jobs_of(describe(params))) {
    int channels = 0;
    for (int kernel = 0; kernel < static_cast<int>(widths.size()); ++kernel) {
      p.width = widths[kernel];
      if (!divide_weight(params, p) || p.tile[1] == channels) continue;  // a narrower product held as much
      channels = p.tile[1];
      add_tilings(params, device, slab_bytes, kernel, p, cutoff, all);
    }
  }
  return all;
}

GradientPlans plan_gradient(const ConvParams& params, const Device& device) {
  const char* refusal =
      params.pass == ConvPass::kGradWeight ? out_of_range(params) : "it is not a weight gradient";
  if (refusal) return {refusal, {}};
  const auto best =
      shortlist(gradient_candidates(params, device, kSlabBytes, Cutoff(params.rank)), params.rank);
  return {best.empty() ? "no tile holds these taps and strides" : nullptr, best};
}

}  // namespace repro::halo
