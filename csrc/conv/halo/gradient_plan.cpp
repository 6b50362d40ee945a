#include "conv/halo/gradient_plan.h"

#include <algorithm>

#include "conv/halo/cost.h"

namespace repro::halo {
namespace {

// The tensor cores truncate as they add, so a part is kept to this many steps where the workspace allows.
constexpr int64_t kAccurateSteps = 1 << 14;

int x_rows(const Gradient& p, int y_rows) {
  return static_cast<int>((y_rows - 1) * p.stride[1]) + (p.tile[3] - 1) * p.dilation[1] + 1;
}

Gradient describe(const ConvParams& params) {
  Gradient p{};
  p.y = input_of(params.y, params.groups);
  // The last tile of a row starts wherever y ends, which must not split a pair of x.
  p.x = input_of(params.x, params.groups, params.y.size[4] * params.stride[2] % 2 == 0);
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
  p.tile[1] = 8 * ceil_div(needed, ceil_div(needed, room));
  p.tile[4] = kGradientConsumers;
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
  if (rows > p.y.extent[1] || columns > p.y.extent[2] || rows % rows_in_step) return false;
  const int64_t x_columns =
      round_up(p.shift + (columns - 1) * p.stride[2] + (p.taps[2] - 1) * p.dilation[2] + 1,
               columns_per_item(p.x.window.load));
  if (x_columns * x_rows(p, rows) > 1 << 14 ||
      !shape_window(p.y, params.y, p.tile[0] / 8, columns, rows * columns, 1, columns) ||
      !shape_window(p.x, params.x, p.tile[1] / 8, x_columns, x_rows(p, rows) * x_columns, p.stride[2],
                    ceil_div(x_columns, p.stride[2]))) {
    return false;
  }
  Window &y = p.y.window, &x = p.x.window;
  y.row_step = y.groups * y.group_step;
  x.row_step = p.tile[2] * p.plane_slots();
  // The rows and columns of the product that are dropped still read, so the stage has room for them.
  p.y_slots = round_up((rows - p.fold) * y.row_step + 8 * y.group_step, 8);
  const int x_reach = std::max(p.width / 8 * x.group_step, x.group_step + dense_slots(p.width));
  p.x_slots = round_up((x_rows(p, rows) - x_rows(p, p.fold)) * x.row_step + x_reach, 8);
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

// Picks the number of splits, and returns the whole time.
double split_positions(const Device& device, Gradient& p) {
  const double stage = stage_cycles(p, device), part_bytes = p.part_size() * sizeof(float);
  const int64_t jobs = p.jobs.value, most = std::min<int64_t>(p.tiles, kMaxWorkspace / (jobs * part_bytes));
  double best = 1e300;
  for (const int64_t together : {device.multiprocessors / jobs, device.multiprocessors / jobs + 1}) {
    const int64_t lanes = std::clamp<int64_t>(together, 1, most);
    for (int64_t splits = lanes; splits <= std::min(most, 16 * lanes); splits += lanes) {
      const int64_t length = ceil_div(p.tiles, splits);
      const double excess = static_cast<double>(length) * p.row_steps * p.column_steps / kAccurateSteps;
      const double cycles = ceil_div(jobs * splits, device.multiprocessors) *
                            (length * stage + 1000 + part_bytes / 8) * std::clamp(excess, 1.0, 1.2);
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

void add_tilings(const ConvParams& params, const Device& device, int kernel, Gradient p,
                 std::vector<GradientPlan>& all) {
  for (p.tile_columns = 8; p.tile_columns <= 256; p.tile_columns *= 2) {
    for (const int rows : {1, 2, 4, 6, 8, 16}) {
      p.tile_rows = rows;
      if (!lay_out_tile(params, device, p)) continue;
      for (; p.stages >= 2; --p.stages) {
        if (!gradient_producers(device.tier, p.width).can_fill(p.stages)) continue;
        const double cycles = split_positions(device, p);
        all.push_back({{nullptr, p.works * int64_t{sizeof(float)} * p.part_size()}, kernel, p, cycles});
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
std::vector<int> widths_of() {
  return {std::begin(GradientWidths<kTier>::kAll), std::end(GradientWidths<kTier>::kAll)};
}

}  // namespace

GradientPlan GradientPlan::bind(const ConvParams& params, void* workspace) const {
  GradientPlan bound = *this;
  bound.gradient.x.data = static_cast<const uint16_t*>(params.x.data);
  bound.gradient.y.data = static_cast<const uint16_t*>(params.y.data);
  bound.gradient.parts = static_cast<float*>(workspace);
  return bound;
}

std::vector<GradientPlan> gradient_candidates(const ConvParams& params, const Device& device) {
  const auto widths = device.tier == Tier::kSm90 ? widths_of<Tier::kSm90>() : widths_of<Tier::kSm80>();
  std::vector<GradientPlan> all;
  for (Gradient p : jobs_of(describe(params))) {
    int channels = 0;
    for (int kernel = 0; kernel < static_cast<int>(widths.size()); ++kernel) {
      p.width = widths[kernel];
      if (!divide_weight(params, p) || p.tile[1] == channels) continue;  // a narrower product held as much
      channels = p.tile[1];
      add_tilings(params, device, kernel, p, all);
    }
  }
  if (!all.empty()) {
    std::iter_swap(all.begin(), std::min_element(all.begin(), all.end(),
                                                 [](auto& a, auto& b) { return a.cycles < b.cycles; }));
  }
  return all;
}

GradientPlan plan_gradient(const ConvParams& params, const Device& device) {
  const char* refusal =
      params.pass == ConvPass::kGradWeight ? out_of_range(params) : "it is not a weight gradient";
  if (refusal) return {{refusal}, 0, {}, 0};
  const auto candidates = gradient_candidates(params, device);
  return candidates.empty() ? GradientPlan{{"no tile holds these taps and strides"}, 0, {}, 0}
                            : candidates.front();
}

}  // namespace repro::halo
