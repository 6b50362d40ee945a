// torch.ops.repro_native.conv: checks a call against conv/params.h and runs it.
#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include "binding/exports.h"
#include "binding/launch.h"
#include "binding/ops.h"
#include "conv/general.h"
#include "conv/halo/emulate.h"
#include "conv/product.h"
#include "gemm/plan.h"

namespace repro::binding {
namespace {

using at::IntArrayRef;
using at::Tensor;
using Ints = std::vector<int64_t>;

View view_of(const Tensor& tensor) {
  View view{address_of(tensor), {tensor.size(0), tensor.size(1)}, {tensor.stride(0), tensor.stride(1)}};
  const int64_t missing = 5 - tensor.dim();
  for (int64_t d = 2; d < 5; ++d) {
    const bool added = d < 2 + missing;
    view.size[d] = added ? 1 : tensor.size(d - missing);
    view.stride[d] = added ? tensor.size(2) * tensor.stride(2) : tensor.stride(d - missing);
  }
  return view;
}

// One value for each of `rank` spatial dimensions, none below `least`, which the added dimensions get.
void fill_spatial(int64_t (&to)[3], IntArrayRef values, const char* name, size_t rank, int64_t least) {
  TORCH_CHECK_VALUE(values.size() == rank, name, " is ", values, "; expected ", rank, " values");
  for (const int64_t value : values) {
    TORCH_CHECK_VALUE(value >= least, name, " is ", values, "; expected values of ", least, " or more");
  }
  std::fill_n(to, 3 - rank, least);
  std::copy(values.begin(), values.end(), to + 3 - rank);
}

const Tensor& written(const Tensor& x, const Tensor& w, const Tensor& y, int64_t pass) {
  TORCH_CHECK_VALUE(pass >= 0 && pass <= 2, "pass is ", pass,
                    "; expected 0 (forward), 1 (input gradient) or 2 (weight gradient)");
  return pass == 0 ? y : pass == 1 ? x : w;
}

// `bias` is contiguous, or undefined.
ConvParams describe(const Tensor& x, const Tensor& w, const Tensor& y, const Tensor& bias, int64_t pass,
                    IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, int64_t groups,
                    bool tf32) {
  const Tensor& out = written(x, w, y, pass);
  TORCH_CHECK_VALUE(x.dim() >= 3 && x.dim() <= 5 && w.dim() == x.dim() && y.dim() == x.dim(),
                    "x, w and y must all have 3, 4 or 5 dimensions, but their shapes are ", x.sizes(), ", ",
                    w.sizes(), " and ", y.sizes());
  check_alike(w, "w", x, "x");
  check_alike(y, "y", x, "x");
  TORCH_CHECK_VALUE(groups >= 1 && w.size(0) % groups == 0, "groups is ", groups,
                    "; expected a positive divisor of the ", w.size(0), " filters");
  TORCH_CHECK_VALUE(x.size(1) == w.size(1) * groups, "x has ", x.size(1), " channels; expected ",
                    w.size(1) * groups, " for a weight of shape ", w.sizes(), " in ", groups, " groups");
  TORCH_CHECK_VALUE(y.size(0) == x.size(0) && y.size(1) == w.size(0), "y has shape ", y.sizes(),
                    "; expected ", x.size(0), " samples and ", w.size(0), " channels");

  ConvParams params{
      static_cast<ConvPass>(pass), dtype_of(x, "convolution"), tf32, view_of(x), view_of(w), view_of(y)};
  params.groups = groups;
  fill_spatial(params.stride, stride, "stride", x.dim() - 2, 1);
  fill_spatial(params.padding, padding, "padding", x.dim() - 2, 0);
  fill_spatial(params.dilation, dilation, "dilation", x.dim() - 2, 1);
  if (bias.defined()) {
    TORCH_CHECK_VALUE(params.pass != ConvPass::kGradWeight, "a weight gradient takes no bias");
    TORCH_CHECK_VALUE(bias.dim() == 1 && bias.size(0) == out.size(1), "bias has shape ", bias.sizes(),
                      "; expected [", out.size(1), "]");
    check_alike(bias, "bias", x, "x");
    params.bias = address_of(bias);
  }
  return params;
}

Tensor contiguous(const std::optional<Tensor>& bias) {
  return bias && bias->defined() ? bias->contiguous() : Tensor();
}

void check_writable(const Tensor& x, const Tensor& w, const Tensor& y, int64_t pass) {
  const Tensor& out = written(x, w, y, pass);
  at::assert_no_internal_overlap(out);
  for (int64_t other = 1; other < 3; ++other)
    at::assert_no_overlap(out, written(x, w, y, (pass + other) % 3));
}

ConvPlan plan_for(const Tensor& x, const Tensor& w, const Tensor& y, const std::optional<Tensor>& bias,
                  int64_t pass, const Ints& stride, const Ints& padding, const Ints& dilation, int64_t groups,
                  bool tf32, int64_t tier) {
  const ConvParams params =
      describe(x, w, y, contiguous(bias), pass, stride, padding, dilation, groups, tf32);
  return plan_conv(params, x.is_cuda() ? Launch(x, tier).device() : model_device(tier));
}

void conv_forward_int32(const Tensor& x, const Tensor& w, const Tensor& y, const Ints& stride,
                        const Ints& padding, const Ints& dilation, int64_t groups) {
  TORCH_CHECK_VALUE(x.is_cpu(), "x is on ", x.device(), "; the 32-bit model runs on the CPU only");
  const ConvParams params = describe(x, w, y, Tensor(), 0, stride, padding, dilation, groups, false);
  check_writable(x, w, y, 0);
  conv_cpu_with_int32_offsets(params);
}

bool emulate_conv(const Tensor& x, const Tensor& w, const Tensor& y, const std::optional<Tensor>& any_bias,
                  int64_t pass, const Ints& stride, const Ints& padding, const Ints& dilation, int64_t groups,
                  int64_t tier, int64_t choice) {
  TORCH_CHECK_VALUE(x.is_cpu(), "x is on ", x.device(), "; the emulation runs on the CPU only");
  TORCH_CHECK_VALUE(x.numel() && w.numel() && y.numel(), "the emulation takes no empty tensor");
  const Tensor bias = contiguous(any_bias);
  const ConvParams params = describe(x, w, y, bias, pass, stride, padding, dilation, groups, false);
  if (const auto product = choice == 0 ? as_product(params) : std::nullopt) return gemm_cpu(*product), true;
  return halo::emulate(params, model_device(tier), choice);
}

const Exports exports([](py::module_& m) {
  m.def(
      "emulate_conv", &emulate_conv,
      "Follows an H100's tensor-core kernel on CPU tensors, thread by thread; false if none takes the call. "
      "The last argument picks among the tilings, and 0 is the planned one.");
  define_plan_queries(m, "conv", &plan_for);
  m.def("conv_forward_int32", &conv_forward_int32, py::call_guard<py::gil_scoped_release>(),
        "A model of a faulty library: the CPU kernel, with its byte offsets into x kept in 32 bits.");
});

}  // namespace

void conv(const Tensor& x, const Tensor& w, const Tensor& y, const std::optional<Tensor>& any_bias,
          int64_t pass, IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, int64_t groups,
          bool tf32, int64_t tier) {
  const Tensor bias = contiguous(any_bias);
  const ConvParams params = describe(x, w, y, bias, pass, stride, padding, dilation, groups, tf32);
  if (written(x, w, y, pass).numel() == 0) return;
  check_writable(x, w, y, pass);
  if (x.is_cpu()) return conv_cpu(params);
  Launch launch(x, tier);
  const ConvPlan plan = plan_conv(params, launch.device());
  plan.kernel->launch(params, launch.device(), launch.workspace(plan.workspace), launch.stream());
}

TORCH_LIBRARY_FRAGMENT(repro_native, m) {
  m.def(
      "conv(Tensor(a!) x, Tensor(b!) w, Tensor(c!) y, Tensor? bias, int which, int[] stride, int[] padding, "
      "int[] dilation, int groups, bool tf32, int tier) -> ()");
  m.impl("conv", torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(conv)));
  m.impl("conv", torch::dispatch(c10::DispatchKey::CUDA, TORCH_FN(conv)));
}

}  // namespace repro::binding
