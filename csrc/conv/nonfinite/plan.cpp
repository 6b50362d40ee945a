#include "conv/nonfinite/terms.h"

namespace repro::nonfinite {

bool meets_padding(const ConvParams& params) {
  for (int d = 0; d < 3; ++d) {
    const int64_t x = params.x.size[d + 2], y = params.y.size[d + 2], stride = params.stride[d],
                  padding = params.padding[d], reach = (params.w.size[d + 2] - 1) * params.dilation[d];
    if (params.pass == ConvPass::kGradInput ? padding - reach <= -stride || x - 1 + padding >= y * stride
                                            : padding > 0 || (y - 1) * stride + reach >= x)
      return true;
  }
  return false;
}

Product product_of(const ConvParams& params, bool partner_is_x, int64_t blocks) {
  const Correlation c = partner_is_x ? correlation(params, 0) : all_phases(params);
  const bool of_weight = params.pass == ConvPass::kGradWeight;
  Product p{of_weight ? c.weight : c.result, of_weight ? c.result : c.weight, c.source};
  Axis &rows = p.sums.axis, &steps = p.factors.axis;
  p.row_stride = std::exchange(rows.source_stride[0], 1);
  p.step_stride = std::exchange(steps.source_stride[0], 1);
  for (int d = 0; d < 3; ++d) {
    p.strides[d] = rows.source_stride[d + 1];
    rows.source_stride[d + 1] = steps.source_stride[d + 1] = 0;
    if (!partner_is_x) p.divisors[d] = Divisor(params.stride[d]);
    p.partner.extent[d] *= p.divisors[d].value;
    const int64_t first = steps.origin[d], last = first + (steps.size[d + 1] - 1) * steps.step[d];
    p.least[d] = lesser(first, last), p.most[d] = greater(first, last);
  }
  p.groups = c.groups, p.channels = c.channels;
  p.row_tiles = ceil_div(rows.count(), kLines);
  p.channel_tiles = ceil_div(c.channels, kChannels);
  const int64_t wanted = of_weight ? ceil_div(4 * blocks, p.groups * p.row_tiles * p.channel_tiles) : 1;
  p.split_steps = round_up(ceil_div(steps.count(), wanted), kLines);
  p.splits = ceil_div(steps.count(), p.split_steps);
  return p;
}

}  // namespace repro::nonfinite
