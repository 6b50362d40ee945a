#include "conv/correlation.h"

#include <algorithm>
#include <numeric>

#include "common/index.h"

namespace repro {
namespace {

int64_t phases_along(const ConvParams& params, int d) {
  return std::min(params.stride[d], params.x.size[d + 2]);
}

// `source` correlated with w into `result`, with the spatial steps still to be filled in. The weight's
// dimension `summed` runs along the source's channels, and its other one along the result's.
Correlation between(const ConvParams& params, const View& source, const View& result, int summed) {
  const View& w = params.w;
  const int64_t source_channels = source.size[1] / params.groups;
  Correlation c{};
  c.bias = params.bias;
  c.groups = params.groups;
  c.channels = result.size[1] / params.groups;
  c.source = {
      source.data, source_channels * source.stride[1], {source.size[2], source.size[3], source.size[4]}};
  c.result = {result.data, c.channels * result.stride[1], result.stride[1], {}};
  c.weight = {w.data, w.size[0] / params.groups * w.stride[0], w.stride[1 - summed], {}};

  Axis& positions = c.result.axis;
  Axis& terms = c.weight.axis;
  positions.size[0] = result.size[0];
  positions.stride[0] = result.stride[0];
  positions.source_stride[0] = source.stride[0];
  terms.size[0] = source_channels;
  terms.stride[0] = w.stride[summed];
  terms.source_stride[0] = source.stride[1];
  terms.outer_is_fastest =
      source.stride[1] < source.stride[4];  // neighbouring terms are neighbours in memory
  for (int d = 1; d < 4; ++d) {
    positions.size[d] = result.size[d + 1];
    positions.stride[d] = result.stride[d + 1];
    terms.size[d] = w.size[d + 1];
    terms.stride[d] = w.stride[d + 1];
    positions.source_stride[d] = terms.source_stride[d] = source.stride[d + 1];
  }
  return c;
}

void* advance(void* data, int64_t elements, DType dtype) {
  return static_cast<char*>(data) + elements * size_of(dtype);
}

// The positions of x with one remainder modulo the stride all meet the same taps, and consecutive elements of
// y.
Correlation input_gradient_phase(const ConvParams& params, int64_t index) {
  Correlation c = between(params, params.y, params.x, 0);
  Axis& positions = c.result.axis;
  Axis& terms = c.weight.axis;
  for (int d = 2; d >= 0; --d) {
    const int64_t phase = index % phases_along(params, d);
    index /= phases_along(params, d);
    const int64_t stride = params.stride[d], dilation = params.dilation[d], taps = terms.size[d + 1];
    const auto reach = [&](int64_t tap) { return phase + params.padding[d] - tap * dilation; };
    int64_t first_tap = 0;
    while (first_tap < taps && reach(first_tap) % stride != 0) ++first_tap;
    const int64_t common = std::gcd(stride, dilation);

    c.result.data = advance(c.result.data, phase * positions.stride[d + 1], params.dtype);
    positions.size[d + 1] = ceil_div(positions.size[d + 1] - phase, stride);
    positions.stride[d + 1] *= stride;
    positions.origin[d] = reach(first_tap) / stride;
    positions.step[d] = 1;

    c.weight.data = advance(c.weight.data, first_tap * terms.stride[d + 1], params.dtype);
    terms.size[d + 1] = ceil_div(taps - first_tap, stride / common);
    terms.stride[d + 1] *= stride / common;
    terms.step[d] = -dilation / common;
  }
  return c;
}

}  // namespace

int64_t correlation_count(const ConvParams& params) {
  if (params.pass != ConvPass::kGradInput) return 1;
  return phases_along(params, 0) * phases_along(params, 1) * phases_along(params, 2);
}

Correlation correlation(const ConvParams& params, int64_t index) {
  if (params.pass == ConvPass::kGradInput) return input_gradient_phase(params, index);
  Correlation c = between(params, params.x, params.y, 1);
  for (int d = 0; d < 3; ++d) {
    c.result.axis.origin[d] = -params.padding[d];
    c.result.axis.step[d] = params.stride[d];
    c.weight.axis.step[d] = params.dilation[d];
  }
  return c;
}

Correlation all_phases(const ConvParams& params) {
  Correlation c = between(params, params.y, params.x, 0);
  for (int d = 0; d < 3; ++d) {
    c.result.axis.origin[d] = params.padding[d];
    c.result.axis.step[d] = 1;
    c.weight.axis.step[d] = -params.dilation[d];
  }
  return c;
}

}  // namespace repro
