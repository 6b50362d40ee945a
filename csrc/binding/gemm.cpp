// torch.ops.repro_native.gemm: checks a call against gemm/params.h and runs it.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "binding/exports.h"
#include "binding/launch.h"
#include "gemm/strategy.h"

namespace repro::binding {
namespace {

using at::Tensor;
using Bias = std::optional<Tensor>;

Matrix matrix_of(const Tensor& x) {
  return {address_of(x), x.dim() == 3 ? x.stride(0) : 0, x.stride(-2), x.stride(-1)};
}

// `a` and `b` are batches, or both one matrix. `out` is a batch too, or one matrix, which gets the sum over
// the batch. The bias is anything that broadcasts to `out`.
GemmParams describe(const Tensor& a, const Tensor& b, const Bias& bias, const Tensor& out, bool tf32) {
  const bool batched = a.dim() == 3 && b.dim() == 3 && a.size(0) == b.size(0);
  TORCH_CHECK_VALUE((batched || (a.dim() == 2 && b.dim() == 2)) && a.size(-1) == b.size(-2),
                    "a and b have shapes ", a.sizes(), " and ", b.sizes(),
                    "; expected [batch, m, k] and [batch, k, n], or both without a batch");
  const int64_t shape[] = {batched ? a.size(0) : 1, a.size(-2), b.size(-1)};
  const bool sum_batch = out.dim() == 2;
  TORCH_CHECK_VALUE(out.sizes() == at::IntArrayRef(shape).slice(sum_batch), "out has shape ", out.sizes(),
                    "; expected ", at::IntArrayRef(shape), ", or its last two for the sum over the batch");
  check_alike(b, "b", a, "a");
  check_alike(out, "out", a, "a");
  GemmParams params{dtype_of(a, "matmul"), tf32,         shape[0], shape[1],       shape[2], a.size(-1),
                    matrix_of(a),          matrix_of(b), {},       matrix_of(out), sum_batch};
  if (bias && bias->defined()) {
    check_alike(*bias, "bias", a, "a");
    params.bias = matrix_of(bias->expand(out.sizes()));
  }
  return params;
}

void gemm(const Tensor& a, const Tensor& b, const Bias& bias, const Tensor& out, bool tf32, int64_t tier) {
  const GemmParams params = describe(a, b, bias, out, tf32);
  if (out.numel() == 0) return;
  at::assert_no_internal_overlap(out);
  at::assert_no_overlap(out, a);
  at::assert_no_overlap(out, b);
  if (params.bias.data) at::assert_no_overlap(out, *bias);
  if (out.is_cpu()) return gemm_cpu(params);
  [[maybe_unused]] Launch launch(out, tier);
#ifdef REPRO_CUDA
  const GemmStrategy strategy = choose_strategy(params, launch.device());
  launch_gemm(strategy, launch.device(), launch.workspace(strategy.workspace()), launch.stream());
#endif
}

bool is_ordinary(const Tensor& x, const Tensor& like) {
  return x.scalar_type() == like.scalar_type() && x.device() == like.device() && x.numel() > 0 &&
         !x.is_neg() && !x._is_zerotensor();
}

std::optional<Tensor> simple_product(const Tensor& a, const Tensor& b, const Bias& bias, bool tf32,
                                     int64_t tier) {
  const bool rows_merge = a.dim() == 2 || (a.dim() > 2 && a.is_contiguous());
  if (!rows_merge || b.dim() != 2 || a.size(-1) != b.size(0) || !is_ordinary(a, a) || !is_ordinary(b, a))
    return {};
  if (bias && (bias->sizes() != b.sizes().slice(1) || !is_ordinary(*bias, a))) return {};
  at::DimVector shape(a.sizes());
  shape.back() = b.size(1);
  const Tensor out = at::empty(shape, a.options());
  const auto matrix = [](const Tensor& x) { return x.dim() == 2 ? x : x.flatten(0, -2); };
  gemm(matrix(a), b, bias, matrix(out), tf32, tier);
  return out;
}

std::pair<std::string, int64_t> gemm_kernel(const Tensor& a, const Tensor& b, const Bias& bias,
                                            const Tensor& out, bool tf32, int64_t tier) {
  const GemmPlan plan =
      plan_gemm(describe(a, b, bias, out, tf32), a.is_cuda() ? Launch(a, tier).device() : model_device(tier));
  return {plan.kernel, plan.workspace};
}

void emulate_gemm(const Tensor& a, const Tensor& b, const Bias& bias, const Tensor& out, bool tf32,
                  int64_t tier, int64_t extent, int64_t packed_bytes) {
  TORCH_CHECK_VALUE(out.is_cpu(), "out is on ", out.device(), "; the emulation runs on the CPU only");
  TORCH_CHECK_VALUE(extent > 0 && extent % 256 == 0, "extent is ", extent,
                    "; expected a positive multiple of 256");
  run_on_cpu(choose_strategy(describe(a, b, bias, out, tf32), model_device(tier), {extent, packed_bytes}));
}

const Exports exports([](py::module_& m) {
  m.def("simple_product", &simple_product, py::call_guard<py::gil_scoped_release>(),
        "`a @ b + bias` for one matrix b, with no trip through Python or the dispatcher, which take longer "
        "than a product of 2048 cubed does. None for any other call, valid or not.");
  m.def("gemm_kernel", &gemm_kernel,
        "The CUDA kernel that `gemm` would run with these arguments, and its workspace in bytes. "
        "For tensors that are not on a GPU, it is the one for an H100.");
  m.def("emulate_gemm", &emulate_gemm,
        "Follows an H100's slabs, repacking and schedule on CPU tensors. After the arguments of `gemm` come "
        "the limits of a slab: its longest extent, and its repacked bytes.");
});

}  // namespace

TORCH_LIBRARY_FRAGMENT(repro_native, m) {
  m.def("gemm(Tensor a, Tensor b, Tensor? bias, Tensor(a!) out, bool tf32, int tier) -> ()");
  m.impl("gemm", torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(gemm)));
  m.impl("gemm", torch::dispatch(c10::DispatchKey::CUDA, TORCH_FN(gemm)));
}

}  // namespace repro::binding
