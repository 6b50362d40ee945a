// torch.ops.repro_native.conv: checks a call against conv/params.h and runs it.
#include "binding/dense.h"
#include "binding/exports.h"
#include "conv/depthwise/depthwise.h"
#include "conv/general.h"
#include "conv/halo/emulate.h"
#include "conv/halo/survey.h"
#include "conv/product.h"
#include "conv/stem/stem.h"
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

void launch(ConvParams params, const Tensor& x, Limits limits, int64_t choice) {
  Launch launch(x, limits);
  const ConvPlan plan = plan_conv(params, launch.device(), choice);
  params.rank = plan.rank;
  plan.kernel->launch(params, launch.device(), launch.workspace(plan.workspace), launch.stream());
}

// One call, for questions about it. Tensors that are not on a GPU get the plans for an H100.
struct Planner {
  Tensor x, w, y, bias;
  ConvParams params;
  Device device;

  Planner(Tensor x, Tensor w, Tensor y, const std::optional<Tensor>& any_bias, int64_t pass,
          const Ints& stride, const Ints& padding, const Ints& dilation, int64_t groups, bool tf32,
          int64_t tier, int64_t shared_bytes)
      : x(x),
        w(w),
        y(y),
        bias(contiguous(any_bias)),
        params(describe(x, w, y, bias, pass, stride, padding, dilation, groups, tf32)),
        device(x.is_cuda() ? Launch(x, {tier, shared_bytes}).device() : model_device({tier, shared_bytes})) {}

  void prepare_emulation() {
    TORCH_CHECK_VALUE(x.is_cpu(), "x is on ", x.device(), "; the emulation runs on the CPU only");
    TORCH_CHECK_VALUE(x.numel() && w.numel() && y.numel(), "the emulation takes no empty tensor");
    materialize(written(x, w, y, static_cast<int64_t>(params.pass)));
    params.x = view_of(x), params.w = view_of(w), params.y = view_of(y);
    if (bias.defined()) params.bias = address_of(bias);
  }

  template <class Run>
  bool run_on_cpu_grid(const Fit& fit, int64_t rank, const Run& run) {
    if (fit.refusal) return false;
    params.rank = narrow(rank, "choice");
    with_grid(x, 0, [&](const auto& grid) {
      if constexpr (std::is_same_v<decltype(grid), const CpuGrid&>) run(grid);
    });
    return true;
  }

  bool emulate_stem(int64_t rank) {
    prepare_emulation();
    return run_on_cpu_grid(fit_stem(params, device), rank,
                           [&](const CpuGrid& grid) { run_stem(params, device, grid); });
  }

  bool emulate(int64_t choice) {
    prepare_emulation();
    if (device.tier == Tier::kGeneral) {
      return run_on_cpu_grid(fit_depthwise(params, device.multiprocessors), choice,
                             [&](const CpuGrid& grid) { run_depthwise(params, grid); });
    }
    if (const auto product = choice == 0 ? as_product(params) : std::nullopt) return gemm_cpu(*product), true;
    return halo::emulate(params, device, choice);
  }
};

void conv_forward_int32(const Tensor& x, const Tensor& w, const Tensor& y, const Ints& stride,
                        const Ints& padding, const Ints& dilation, int64_t groups) {
  TORCH_CHECK_VALUE(x.is_cpu(), "x is on ", x.device(), "; the 32-bit model runs on the CPU only");
  materialize(y);
  const ConvParams params = describe(x, w, y, Tensor(), 0, stride, padding, dilation, groups, false);
  check_writable(x, w, y, 0);
  conv_cpu_with_int32_offsets(params);
}

const Exports conv_exports([](py::module_& m) {
  py::class_<Planner>(m, "ConvPlanner", "Takes the arguments of `conv`, but for `choice`.")
      .def(py::init<Tensor, Tensor, Tensor, const std::optional<Tensor>&, int64_t, const Ints&, const Ints&,
                    const Ints&, int64_t, bool, int64_t, int64_t>())
      .def(
          "plan",
          [](const Planner& p, int64_t choice) {
            const ConvPlan plan = plan_conv(p.params, p.device, choice);
            return std::tuple(plan.name, plan.workspace, plan.refusal);
          },
          "The CUDA kernel of a choice, its workspace in bytes, and why that is no tuned kernel, or None.")
      .def(
          "choices",
          [](const Planner& p, int plans) { return conv_choices(p.params, p.device, std::max(plans, 1)); },
          "Those of the tuned kernels, with up to so many plans for each.")
      .def(
          "tiling",
          [](Planner p, int64_t choice) {
            p.params.rank = plan_conv(p.params, p.device, choice).rank;
            return halo::name_of_plan(p.params, p.device);
          },
          "The name of a tensor-core kernel's choice.")
      .def(
          "estimates",
          [](const Planner& p, const std::vector<std::string>& tilings,
             const std::vector<std::vector<double>>& coefficients) {
            return halo::estimates(p.params, p.device, tilings, coefficients);
          },
          "The cycles of those tilings, for each list of coefficients.")
      .def("emulate", &Planner::emulate,
           "Follows a GPU's kernel on CPU tensors, thread by thread; false if none takes the call. Tier 0 "
           "has the depthwise kernel. The argument picks among all tilings, and 0 is the planned one.")
      .def("emulate_stem", &Planner::emulate_stem,
           "The same for the stem kernel, and the plan of this rank.");
  m.def("conv_forward_int32", &conv_forward_int32, py::call_guard<py::gil_scoped_release>(),
        "A model of a faulty library: the CPU kernel, with its byte offsets into x kept in 32 bits.");
});

}  // namespace

// Writes y, x or w of y = conv(x, w), for `pass` 0, 1 or 2. See Limits, and plan_conv() for `choice`.
void conv(const Tensor& x, const Tensor& w, const Tensor& y, const std::optional<Tensor>& any_bias,
          int64_t pass, IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, int64_t groups,
          bool tf32, int64_t tier, int64_t shared_bytes, int64_t choice) {
  materialize(written(x, w, y, pass));
  const Tensor bias = contiguous(any_bias);
  const ConvParams params = describe(x, w, y, bias, pass, stride, padding, dilation, groups, tf32);
  if (written(x, w, y, pass).numel() == 0) return;
  check_writable(x, w, y, pass);
  x.is_cpu() ? conv_cpu(params) : launch(params, x, {tier, shared_bytes}, choice);
}

TORCH_LIBRARY_FRAGMENT(repro_native, m) {
  define(
      m,
      "conv(Tensor(a!) x, Tensor(b!) w, Tensor(c!) y, Tensor? bias, int which, int[] stride, int[] padding, "
      "int[] dilation, int groups, bool tf32, int tier, int shared_bytes=0, int choice=0) -> ()",
      TORCH_FN(conv));
}

}  // namespace repro::binding
