#include "conv/depthwise/plan.h"

#include <algorithm>
#include <numeric>

#include "common/constants.h"

namespace repro {
namespace depthwise {
namespace {

constexpr int64_t kMaxIndex = 1 << 30;  // coordinates and counts of threads have 32 bits

int64_t count_of(const View& view) {
  return std::accumulate(view.size, view.size + 5, int64_t{1}, std::multiplies());
}

Axis axis_of(const ConvParams& p, const View& source, const View& result, int d, int weight_stride) {
  const auto small = [](int64_t value) { return static_cast<int>(value); };
  const int bytes = size_of(p.dtype), stride = small(p.stride[d]), padding = small(p.padding[d]);
  const bool divides = p.pass == ConvPass::kGradInput;
  const auto stride_of = [&](const View& view) {
    return view.size[d + 2] > 1 ? view.stride[d + 2] * bytes : 0;
  };
  return {small(result.size[d + 2]),
          small(source.size[d + 2]),
          small(p.w.size[d + 2]),
          stride_of(result),
          stride_of(source),
          weight_stride,
          stride,
          divides ? padding : -padding,
          stride,
          small(p.dilation[d]),
          divides ? -stride : 1};
}

// Sets the spacing and the shape of runs along axes[2]. With `side_by_side`, neighbouring threads lie along
// it too.
bool shape_runs(Walk& walk, bool side_by_side) {
  const Axis& axis = walk.axes[2];
  const bool divides = axis.tap_step < 0;
  const int stride = axis.multiplier, common = std::gcd(stride, axis.source_step);
  int64_t spacing = divides ? stride * axis.source_step : axis.source_step / common;
  Shape wanted{divides ? ceil_div(axis.taps, stride) : axis.taps, divides ? 1 : stride / common};
  int64_t load_step = axis.source_step;
  if (side_by_side || wanted.stride > 2 || wanted.taps == 1 ||
      spacing * kRun > 2 * axis.results) {  // results then share no loads
    spacing = round_up(side_by_side ? std::min(32, ceil_div(axis.results, kRun)) : 1, divides ? stride : 1);
    load_step = divides ? spacing / stride : spacing * stride;
    wanted = {1, 1};
  }
  const auto loads = [&](Shape shape) {
    return shape.stride == wanted.stride ? ceil_div(wanted.taps, shape.taps) * shape.loads() : INT32_MAX;
  };
  walk.shape = static_cast<int>(std::min_element(std::begin(kShapes), std::end(kShapes),
                                                 [&](Shape a, Shape b) { return loads(a) < loads(b); }) -
                                kShapes);
  if (std::max(load_step * axis.source_stride, spacing * axis.result_stride) > INT32_MAX) return false;
  walk.spacing = spacing;
  const int64_t runs = ceil_div(axis.results, spacing * kRun) * spacing;
  walk.first_count = side_by_side ? runs : 1;
  walk.counts[2] = side_by_side ? 1 : runs;
  walk.load_step = static_cast<int>(load_step);
  walk.load_bytes = static_cast<int>(load_step * axis.source_stride);
  walk.result_bytes = static_cast<int>(spacing * axis.result_stride);
  return true;
}

// Enough blocks for several waves, each with several runs to a thread.
void divide_gradient(Plan& plan, int multiprocessors) {
  const Walk& walk = plan.walk;
  const int taps = kShapes[walk.shape].taps;
  plan.jobs[0] = ceil_div(walk.axes[0].taps * walk.axes[1].taps, other_taps(taps, walk.width));
  plan.jobs[1] = ceil_div(walk.axes[2].taps, taps);
  plan.jobs[2] = walk.group_sources;
  const int64_t jobs = plan.jobs[0] * plan.jobs[1] * plan.jobs[2] * walk.lane_tiles.value;
  const int64_t most =
      std::min<int64_t>(plan.places * walk.lanes.value / (constants().depthwise_runs * kBlockThreads),
                        kMaxWorkspace / sizeof(float) / plan.weights);
  const double blocks = walk.width > 1 ? constants().depthwise_pack_blocks : constants().depthwise_blocks;
  plan.parts = std::max<int64_t>(std::min<int64_t>(blocks * multiprocessors / jobs, most), 1);
}

// Whether each group is one channel, and every pack of them is one aligned load in x and in y.
bool has_packs(const ConvParams& p) {
  const auto is_packed = [&](const View& view) {
    return view.size[1] == p.groups && is_vectorised(view, size_of(p.dtype), 1, kPack);
  };
  return size_of(p.dtype) == 2 && is_packed(p.x) && is_packed(p.y);
}

int lanes_for(int channels, int width) {
  const auto most = static_cast<int>(width > 1 ? constants().depthwise_packs : constants().depthwise_lanes);
  if (width == 1) return std::min(channels, channels % most ? most / 2 : most);
  const int packs = channels / width, in_sector = 4;
  return std::min(packs, round_up(ceil_div(packs, ceil_div(packs, most)), in_sector));
}

std::optional<Plan> plan_along(const ConvParams& p, int run, int multiprocessors) {
  const bool transposed = p.pass == ConvPass::kGradInput;
  const View &source = transposed ? p.y : p.x, &result = transposed ? p.x : p.y;
  const int bytes = size_of(p.dtype), channels = static_cast<int>(result.size[1]);
  const bool channels_last =
      channels > 1 && (result.stride[1] < result.stride[4] || result.size[4] == 1) && result.stride[1] == 1;
  Plan plan{};
  Walk& walk = plan.walk;
  plan.weights = static_cast<int>(count_of(p.w));
  plan.channel_stride = channels_last ? 1 : plan.weights / channels;
  plan.tap_stride = channels_last ? channels : 1;
  bool side_by_side = !channels_last;
  for (int d = 2, other = 0, weight_stride = plan.tap_stride; d >= 0; weight_stride *= p.w.size[d-- + 2]) {
    walk.axes[d == run ? 2 : other++] = axis_of(p, source, result, d, weight_stride);
    side_by_side &= d <= run || result.size[d + 2] == 1;
  }
  if (!shape_runs(walk, side_by_side)) return {};
  for (const int d : {0, 1}) {
    walk.counts[d] = walk.axes[d].results;
    walk.source_strides[d] = source.stride[d] * bytes;
    walk.result_strides[d] = result.stride[d] * bytes;
  }
  walk.width = channels_last && has_packs(p) ? kPack : 1;
  walk.lanes = channels_last ? lanes_for(channels, walk.width) : 1;
  walk.lane_tiles = ceil_div(channels / walk.width, walk.lanes.value);
  walk.result_channels = channels;
  walk.group_results = channels / p.groups;
  walk.group_sources = static_cast<int>(source.size[1] / p.groups);
  plan.places = result.size[0] * walk.first_count.value * walk.counts[0].value * walk.counts[1].value *
                walk.counts[2].value;
  if (plan.places * walk.lanes.value * walk.lane_tiles.value > INT32_MAX) return {};
  if (p.pass == ConvPass::kGradWeight) divide_gradient(plan, multiprocessors);

  const Shape shape = kShapes[walk.shape];
  const auto taps = [](const Axis& axis) { return ceil_div(axis.taps, std::abs(axis.tap_step)); };
  const int64_t steps =
      int64_t{taps(walk.axes[0])} * taps(walk.axes[1]) * ceil_div(taps(walk.axes[2]), shape.taps);
  plan.instructions = static_cast<double>(plan.places) * (steps + constants().depthwise_start) *
                      (constants().depthwise_load * shape.loads() + kRun * shape.taps);
  return plan;
}

}  // namespace

std::vector<Plan> plans(const ConvParams& params, int multiprocessors) {
  std::vector<Plan> all;
  for (int run = 0; run < 3; ++run) {
    if (const auto plan = plan_along(params, run, multiprocessors)) all.push_back(*plan);
  }
  std::stable_sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.instructions < b.instructions; });
  while (!all.empty() && all.back().instructions > 2 * all.front().instructions) all.pop_back();
  return all;
}

}  // namespace depthwise

Fit fit_depthwise(const ConvParams& p, int multiprocessors) {
  using namespace depthwise;
  if (p.dtype == DType::kF64) return {"it is in float64"};
  if (p.w.size[0] / p.groups * p.w.size[1] > (p.groups > 1 ? 16 : 2)) return {"its groups are too wide"};
  if (count_of(p.w) > kMaxWorkspace / int64_t{sizeof(float)}) return {"its weight is too large"};
  for (int d = 0; d < 3; ++d) {
    if (std::max({p.stride[d], p.dilation[d]}) > 1024 ||
        std::max({p.x.size[d + 2] + p.padding[d], p.y.size[d + 2] * p.stride[d],
                  p.w.size[d + 2] * p.dilation[d]}) > kMaxIndex)
      return {"an extent is over 2^30"};
    if (p.pass == ConvPass::kGradInput && p.stride[d] > 1 && p.dilation[d] > 1)
      return {"it is an input gradient with both a stride and a dilation"};
  }
  const auto all = plans(p, multiprocessors);
  if (all.empty()) return {"it has more than 2^34 results"};
  const Plan& plan = all[p.rank % all.size()];
  return {nullptr, round_up(std::max<int64_t>(plan.parts, 1) * plan.weights * int64_t{sizeof(float)}, 256),
          static_cast<int>(all.size())};
}

}  // namespace repro
