// torch.ops.repro_native.softmax_step: checks a call against softmax/softmax.h and runs it.
#include "binding/dense.h"
#include "softmax/softmax.h"

namespace repro::binding {
namespace {

using at::Tensor;

void* checked(const Tensor& tensor, const char* name, at::IntArrayRef shape, at::ScalarType dtype,
              const Tensor& scores) {
  TORCH_CHECK_VALUE(tensor.sizes() == shape && tensor.scalar_type() == dtype &&
                        tensor.device() == scores.device() && (shape.back() == 1 || tensor.stride(-1) == 1),
                    name, " is ", tensor.toString(), tensor.sizes(), " with strides ", tensor.strides(),
                    "; expected dense rows of ", dtype, shape, " on ", scores.device());
  return address_of(tensor);
}

bool has_aligned_rows(const Tensor& tensor) {
  return tensor.stride(0) % 8 == 0 && reinterpret_cast<uintptr_t>(address_of(tensor)) % 16 == 0;
}

// Only the first `columns` of scores and weights count, and mask has just those.
void softmax_step(const Tensor& scores, int64_t columns, const std::optional<Tensor>& mask,
                  const Tensor& weights, const Tensor& peaks, const Tensor& totals, const Tensor& sums) {
  TORCH_CHECK_VALUE(scores.dim() == 2 && sums.dim() == 2 && sums.is_contiguous(),
                    "scores and sums must be contiguous matrices");
  const int64_t rows = scores.size(0), pitch = scores.size(1);
  TORCH_CHECK_VALUE(columns >= 1 && columns <= std::min<int64_t>(pitch, kMaxSoftmaxColumns), "columns is ",
                    columns, "; expected 1 to ", std::min<int64_t>(pitch, kMaxSoftmaxColumns));
  materialize(weights, peaks, totals, sums);
  const at::ScalarType half = weights.scalar_type() == at::kHalf ? at::kHalf : at::kBFloat16;
  const auto floats = [&](const Tensor& tensor, const char* name, at::IntArrayRef shape) {
    return static_cast<float*>(checked(tensor, name, shape, at::kFloat, scores));
  };
  const SoftmaxParams p{dtype_of(weights, "softmax"),
                        rows,
                        static_cast<int>(columns),
                        pitch,
                        mask ? mask->stride(0) : 0,
                        sums.size(1),
                        floats(scores, "scores", {rows, pitch}),
                        mask ? checked(*mask, "mask", {rows, columns}, half, scores) : nullptr,
                        checked(weights, "weights", {rows, pitch}, half, scores),
                        floats(peaks, "peaks", {rows}),
                        floats(totals, "totals", {rows}),
                        floats(sums, "sums", {rows, sums.size(1)})};
  TORCH_CHECK_VALUE(pitch % 8 == 0 && scores.is_contiguous() && weights.is_contiguous(),
                    "scores and weights must be contiguous, with a multiple of 8 columns");
  TORCH_CHECK_VALUE(
      has_aligned_rows(scores) && has_aligned_rows(weights) && (!mask || has_aligned_rows(*mask)),
      "the rows of scores, weights and mask must be aligned to 16 bytes");
  with_grid(scores, 0, [&](const auto& grid) { run_softmax(p, grid); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(repro_native, m) {
  define(m,
         "softmax_step(Tensor scores, int columns, Tensor? mask, Tensor(a!) weights, Tensor(b!) peaks, "
         "Tensor(c!) totals, Tensor(d!) sums) -> ()",
         TORCH_FN(softmax_step));
}

}  // namespace repro::binding
