// torch.ops.repro_native.gemm: checks a call against gemm/params.h and runs it.
#include <ATen/MemoryOverlap.h>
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

auto plan_for(const Tensor& a, const Tensor& b, const Bias& bias, const Tensor& out, bool tf32,
              int64_t tier) {
  const GemmPlan plan = plan_gemm(describe(a, b, bias, out, tf32),
                                  a.is_cuda() ? Launch(a, {tier}).device() : model_device({tier}));
  return std::tuple(plan.name, plan.workspace, plan.refusal);
}

void emulate_gemm(const Tensor& a, const Tensor& b, const Bias& bias, const Tensor& out, bool tf32,
                  int64_t tier, int64_t extent, int64_t packed_bytes) {
  TORCH_CHECK_VALUE(out.is_cpu(), "out is on ", out.device(), "; the emulation runs on the CPU only");
  TORCH_CHECK_VALUE(extent > 0 && extent % 256 == 0, "extent is ", extent,
                    "; expected a positive multiple of 256");
  materialize(out);
  run_on_cpu(choose_strategy(describe(a, b, bias, out, tf32), model_device({tier}), {extent, packed_bytes}));
}

const Exports gemm_exports([](py::module_& m) {
  m.def("gemm_plan", &plan_for,
        "For the arguments of `gemm`: the CUDA kernel that would run, its workspace in bytes, and why that "
        "is no tensor-core kernel, or None. Tensors that are not on a GPU get the plan for an H100.");
  m.def("emulate_gemm", &emulate_gemm,
        "Follows an H100's slabs, repacking and schedule on CPU tensors. After the arguments of `gemm` come "
        "the limits of a slab: its longest extent, and its repacked bytes.");
});

}  // namespace

// Writes out = a @ b + bias.
void gemm(const Tensor& a, const Tensor& b, const Bias& bias, const Tensor& out, bool tf32, int64_t tier) {
  materialize(out);
  const GemmParams params = describe(a, b, bias, out, tf32);
  if (out.numel() == 0) return;
  at::assert_no_internal_overlap(out);
  at::assert_no_overlap(out, a);
  at::assert_no_overlap(out, b);
  if (params.bias.data) at::assert_no_overlap(out, *bias);
  if (out.is_cpu()) return gemm_cpu(params);
  [[maybe_unused]] Launch launch(out, {tier});
#ifdef REPRO_CUDA
  const GemmStrategy strategy = choose_strategy(params, launch.device());
  launch_gemm(strategy, launch.device(), launch.workspace(strategy.workspace()), launch.stream());
#endif
}

TORCH_LIBRARY_FRAGMENT(repro_native, m) {
  m.def("gemm(Tensor a, Tensor b, Tensor? bias, Tensor(a!) out, bool tf32, int tier) -> ()");
  m.impl("gemm", torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(gemm)));
  m.impl("gemm", torch::dispatch(c10::DispatchKey::CUDA, TORCH_FN(gemm)));
}

}  // namespace repro::binding
