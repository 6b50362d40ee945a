#include "conv/product.h"

#include <algorithm>
#include <vector>

#include "gemm/plan.h"

namespace repro {
namespace {

// Dimensions of two tensors that are walked as one, in the same order.
struct Merged {
  int64_t size, stride[2];
};

std::optional<Merged> merge(const View& a, const View& b, std::vector<int> dims) {
  std::sort(dims.begin(), dims.end(), [&](int i, int j) { return a.stride[i] < a.stride[j]; });
  Merged all{1, {1, 1}};
  for (const int d : dims) {
    if (a.size[d] == 1) continue;
    if (all.size == 1) all = {1, {a.stride[d], b.stride[d]}};
    if (a.stride[d] != all.size * all.stride[0] || b.stride[d] != all.size * all.stride[1]) return {};
    all.size *= a.size[d];
  }
  return all;
}

// y (rows x filters) = x (rows x terms) * w (terms x filters), for each of a batch.
GemmParams arrange(const ConvParams& c, int64_t batch, int64_t rows, int64_t terms, const Matrix& x,
                   const Matrix& w, const Matrix& y) {
  const int64_t filters = c.w.size[0];
  const Matrix bias{const_cast<void*>(c.bias), 0, 0, 1};
  switch (c.pass) {
    case ConvPass::kForward:
      return {c.dtype, c.tf32, batch, rows, filters, terms, x, w, bias, y};
    case ConvPass::kGradInput:
      return {c.dtype, c.tf32, batch, rows, terms, filters, y, transposed(w), bias, x};
    default:
      return {c.dtype, c.tf32, batch, terms, filters, rows, transposed(x), y, {}, w, true};
  }
}

}  // namespace

std::optional<GemmParams> as_product(const ConvParams& c) {
  const View &x = c.x, &w = c.w, &y = c.y;
  bool pointwise = c.groups == 1, whole = pointwise && !(c.bias && c.pass == ConvPass::kGradInput);
  for (int d = 2; d < 5; ++d) {
    const bool unpadded = c.padding[d - 2] == 0;
    pointwise &=
        unpadded && w.size[d] == 1 && x.size[d] == y.size[d] && (c.stride[d - 2] == 1 || x.size[d] == 1);
    whole &=
        unpadded && y.size[d] == 1 && x.size[d] == w.size[d] && (c.dilation[d - 2] == 1 || w.size[d] == 1);
  }
  if (const auto terms = whole ? merge(x, w, {1, 2, 3, 4}) : std::nullopt) {
    return arrange(c, 1, x.size[0], terms->size, {x.data, 0, x.stride[0], terms->stride[0]},
                   {w.data, 0, terms->stride[1], w.stride[0]}, {y.data, 0, y.stride[0], y.stride[1]});
  }
  if (!pointwise) return {};
  auto rows = merge(x, y, {0, 2, 3, 4});
  const int64_t batch = rows ? 1 : x.size[0];
  if (!rows && !(rows = merge(x, y, {2, 3, 4}))) return {};
  return arrange(c, batch, rows->size, x.size[1], {x.data, x.stride[0], rows->stride[0], x.stride[1]},
                 {w.data, 0, w.stride[1], w.stride[0]}, {y.data, y.stride[0], rows->stride[1], y.stride[1]});
}

#ifdef REPRO_CUDA
const ConvKernel kConvProduct{
    "product", Tier::kSm80,
    [](const ConvParams& params, const Device& device) -> Fit {
      const auto product = as_product(params);
      if (!product) return {"it is not a plain matrix product"};
      const bool narrow = std::min(params.w.size[0], params.w.size[1]) < 64 && params.y.size[4] >= 16;
      if (narrow) return {"most of a GEMM's tile would be empty"};
      const GemmPlan plan = plan_gemm(*product, device);
      if (plan.refusal) return {"no tensor-core GEMM takes it"};
      return {nullptr, plan.workspace};
    },
    [](const ConvParams& params, const Device& device, void* workspace, Stream stream) {
      launch_gemm(*as_product(params), device, workspace, stream);
    }};
#endif

}  // namespace repro
