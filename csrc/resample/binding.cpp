// Padding, interpolation and their gradients in torch.ops.repro_native: checks a call against pad/pad.h or
// resample/resample.h and runs it. The result's layout decides: an input in another one costs a copy.
#include "binding/dense.h"
#include "common/element.h"
#include "pad/pad.h"
#include "resample/resample.h"

namespace repro::binding {
namespace {

using at::IntArrayRef;
using at::Tensor;

// Runs `maps` on the last axes. Any axes before them are planes, but for innermost channels.
void resample(const Tensor& source, const Tensor& out, at::ArrayRef<AxisMap> maps, int64_t multiprocessors) {
  ResampleParams p{dtype_of(source, "interpolation")};
  materialize(out);
  if (source.numel() == 0 || out.numel() == 0) return void(out.zero_());
  const int64_t leading = out.dim() - maps.size();
  const bool channels_last = leading >= 2 && Layout::is_channels_last(out);
  p.channels = channels_last ? out.size(1) : 1;
  p.planes = c10::multiply_integers(out.sizes().slice(0, leading)) / p.channels;
  AxisMap* const slots[] = {&p.depth, &p.height, &p.width};
  for (size_t d = 0; d < maps.size(); ++d) *slots[3 - maps.size() + d] = maps[d];
  const Layout layout(out.dim(), channels_last);
  const Tensor dense = layout.input(source);
  p.src = address_of(dense);
  layout.output(out, [&](void* address) {
    p.dst = address;
    with_grid(out, multiprocessors, [&](const auto& grid) { run_resample(p, grid); });
  });
}

// The padding before an axis. As in torch, the first pair is for the last axis.
int64_t before(IntArrayRef pads, int64_t rank, int64_t d, int side = 0) {
  const size_t at = 2 * (rank - 1 - d) + side;
  return at < pads.size() ? pads[at] : 0;
}

PadMode check_padding(const Tensor& x, const Tensor& padded, IntArrayRef pads, std::string_view name) {
  const auto mode = named<PadMode>("mode", name, {"constant", "replicate", "reflect"});
  const int64_t rank = x.dim(), count = pads.size() / 2,
                most = mode == PadMode::kConstant ? rank : std::min<int64_t>(rank, 3);
  TORCH_CHECK_VALUE(pads.size() % 2 == 0 && count <= most, "pad is ", pads, "; expected at most ", most,
                    " pairs");
  c10::DimVector shape(x.sizes());
  for (int64_t d = rank - count; d < rank; ++d) {
    const int64_t left = before(pads, rank, d), right = before(pads, rank, d, 1);
    TORCH_CHECK_VALUE(std::min(left, right) > -(int64_t{1} << 60) && std::max(left, right) < int64_t{1} << 60,
                      "pad is ", pads, ", which is too large");
    TORCH_CHECK_VALUE(mode != PadMode::kReflect || std::max(left, right) < x.size(d), "pad is ", pads,
                      ", but a reflection must be shorter than its axis, and the input has shape ",
                      x.sizes());
    TORCH_CHECK_VALUE(mode == PadMode::kConstant || x.size(d) > 0, "the input has shape ", x.sizes(),
                      ", so nothing to ", name);
    shape[d] += left + right;
  }
  TORCH_CHECK_VALUE(padded.sizes() == IntArrayRef(shape), "the padded tensor has shape ", padded.sizes(),
                    "; expected ", IntArrayRef(shape));
  return mode;
}

// `sign` is -1 to undo the padding.
void copy_padded(const Tensor& source, const Tensor& out, IntArrayRef pads, int sign, PadMode mode,
                 double value) {
  PadParams p{nullptr, nullptr, static_cast<int>(out.element_size()), mode};
  dispatch(dtype_of(source, "padding"), [&](auto zero) {
    zero = round_to<decltype(zero)>(value);
    memcpy(&p.fill, &zero, sizeof(zero));
  });
  if (out.numel() == 0) return;
  materialize(out);
  const Layout layout(out);
  const auto inner = std::find_if(layout.order().begin(), layout.order().end(),
                                  [&](int64_t d) { return source.size(d) > 1; });
  const bool transposes =
      inner != layout.order().end() && source.stride(*inner) > 1 && source.is_non_overlapping_and_dense();
  const Tensor input = transposes ? layout.input(source) : source;
  p.src = address_of(input);
  p.axes.reserve(out.dim());
  for (const int64_t d : layout.order())
    p.axes.push_back({input.size(d), out.size(d), sign * before(pads, out.dim(), d), input.stride(d)});
  layout.output(out, [&](void* address) {
    p.dst = address;
    with_grid(out, 0, [&](const auto& grid) { run_pad(p, grid); });
  });
}

// As torch.nn.functional.pad, with mode "constant" on any number of axes, or "replicate" or "reflect" on up
// to 3.
void pad(const Tensor& x, IntArrayRef pads, std::string_view mode, double value, const Tensor& out) {
  check_alike(out, "out", x, "x");
  check_apart(out, x);
  copy_padded(x, out, pads, 1, check_padding(x, out, pads, mode), value);
}

// The gradient of `pad`, given the forward call's pad and mode.
void pad_backward(const Tensor& grad, IntArrayRef pads, std::string_view name, const Tensor& grad_x) {
  check_alike(grad_x, "grad_x", grad, "grad");
  check_apart(grad_x, grad);
  const PadMode mode = check_padding(grad_x, grad, pads, name);
  if (mode == PadMode::kConstant) return copy_padded(grad, grad_x, pads, -1, mode, 0);
  c10::SmallVector<AxisMap, 3> maps;
  for (int64_t d = grad.dim() - pads.size() / 2; d < grad.dim(); ++d) {
    maps.push_back(AxisMap::padding(mode == PadMode::kReflect ? AxisMode::kReflect : AxisMode::kReplicate,
                                    grad_x.size(d), grad.size(d), before(pads, grad.dim(), d)));
  }
  resample(grad, grad_x, maps, 0);
}

// Resizes [batch, channels, ...] in 1 to 3 axes to the size of `out`; backward, `source` is the gradient of
// the resized tensor. The mode is "nearest", "nearest-exact" or "linear". `scales` is empty, or has the
// forward call's scale factor for each axis, where 0 takes it from the sizes. An axis that keeps its size is
// copied. Linear positions are float64. Nearest ones are torch's float32 on axes of up to 2^22, and exact on
// longer ones.
template <bool kBackward>
void interpolate(const Tensor& source, std::string_view name, bool align_corners, at::ArrayRef<double> scales,
                 const Tensor& out, int64_t multiprocessors) {
  const auto mode = named<AxisMode>("mode", name, {"nearest", "nearest-exact", "linear"});
  check_alike(out, "the result", source, "the source");
  check_apart(out, source);
  TORCH_CHECK_VALUE(source.dim() >= 3 && source.dim() <= 5 && out.dim() == source.dim() &&
                        out.sizes().slice(0, 2) == source.sizes().slice(0, 2) &&
                        c10::multiply_integers(source.sizes().slice(2)) &&
                        c10::multiply_integers(out.sizes().slice(2)),
                    "cannot resize shape ", source.sizes(), " to ", out.sizes(),
                    "; expected the same batch and channels, and 1 to 3 more axes that are not empty");
  TORCH_CHECK_VALUE(!align_corners || mode == AxisMode::kLinear, "align_corners needs mode 'linear'");
  TORCH_CHECK_VALUE(scales.empty() || static_cast<int64_t>(scales.size()) == source.dim() - 2, "scales is ",
                    scales, "; expected none or ", source.dim() - 2);
  const Tensor &small = kBackward ? out : source, &resized = kBackward ? source : out;
  c10::SmallVector<AxisMap, 3> maps;
  for (int64_t d = 2; d < source.dim(); ++d) {
    const double scale = scales.empty() ? 0 : scales[d - 2];
    TORCH_CHECK_VALUE(scale <= 0 || (scale > 0x1p-40 && scale < 0x1p40), "scales is ", scales,
                      "; expected factors between 2^-40 and 2^40");
    maps.push_back(
        AxisMap::interpolation(mode, kBackward, small.size(d), resized.size(d), scale, align_corners));
  }
  resample(source, out, maps, multiprocessors);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(repro_native, m) {
  define(m, "pad(Tensor x, int[] pad, str mode, float value, Tensor(a!) out) -> ()", TORCH_FN(pad));
  define(m, "pad_backward(Tensor grad, int[] pad, str mode, Tensor(a!) grad_x) -> ()",
         TORCH_FN(pad_backward));
  define(m,
         "interpolate(Tensor x, str mode, bool align_corners, float[] scales, Tensor(a!) out, int "
         "multiprocessors=0) -> ()",
         TORCH_FN(interpolate<false>));
  define(m,
         "interpolate_backward(Tensor grad, str mode, bool align_corners, float[] scales, Tensor(a!) grad_x, "
         "int multiprocessors=0) -> ()",
         TORCH_FN(interpolate<true>));
}

}  // namespace repro::binding
