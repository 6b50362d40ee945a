#include "conv/halo/lowering.h"

#include "conv/correlation.h"

namespace repro::halo {
namespace {

// An input gradient meets its taps backwards, so those are turned round.
Taps taps_along(const Correlation& c, int d) {
  const Axis &positions = c.result.axis, &terms = c.weight.axis;
  Taps taps{terms.size[d + 1], positions.origin[d], positions.step[d], terms.step[d], 0, terms.stride[d + 1]};
  if (taps.tap_step < 0) {
    taps.origin += taps.reach();
    taps.weight_offset = (taps.count - 1) * taps.weight_stride;
    taps.tap_step = -taps.tap_step;
    taps.weight_stride = -taps.weight_stride;
  }
  return taps;
}

}  // namespace

std::vector<Lowered> lower(const ConvParams& params) {
  const bool forward = params.pass == ConvPass::kForward;
  const View& written = forward ? params.y : params.x;
  const int fused = !forward && params.stride[2] == 2 && written.size[4] >= 2 ? 2 : 1;
  const auto distance = [&](const void* from, const void* to) {
    return (static_cast<const char*>(to) - static_cast<const char*>(from)) / size_of(params.dtype);
  };
  std::vector<Lowered> all;
  for (int64_t index = 0; index < correlation_count(params); index += fused) {
    const Correlation c = correlation(params, index);
    Lowered l{forward ? params.x : params.y,
              written,
              distance(written.data, c.result.data),
              params.groups,
              c.weight.group_stride,
              c.weight.channel_stride,
              c.weight.axis.stride[0],
              format_of(params),
              params.bias != nullptr,
              taps_along(c, 0),
              taps_along(c, 1),
              {}};
    l.result.data = c.result.data;
    for (int d = 1; d < (fused == 2 ? 3 : 4); ++d) {
      l.result.size[d + 1] = c.result.axis.size[d];
      l.result.stride[d + 1] = c.result.axis.stride[d];
    }
    for (int phase = 0; phase < fused; ++phase) {
      const Correlation part = correlation(params, index + phase);
      l.columns.push_back(taps_along(part, 2));
      l.columns.back().weight_offset += distance(params.w.data, part.weight.data);
    }
    // Rows that no tap meets need not be staged.
    if (l.rows.count == 1 && l.rows.origin == 0) {
      l.source.size[3] = ceil_div(l.source.size[3], l.rows.step);
      l.source.stride[3] *= l.rows.step;
      l.rows.step = 1;
    }
    all.push_back(l);
  }
  return all;
}

}  // namespace repro::halo
