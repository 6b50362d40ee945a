// torch.ops.repro_native.cast and .arithmetic: checks a call against elementwise/elementwise.h and runs it.
// Inputs broadcast to the shape of out, and may be out itself. An input whose innermost axis is not out's is
// first transposed into a temporary.
#include "binding/dense.h"
#include "elementwise/elementwise.h"

namespace repro::binding {
namespace {

using at::Tensor;

// An input's stride along axis d of out.
int64_t stride_along(const Tensor& input, const Tensor& out, int64_t d) {
  d -= out.dim() - input.dim();
  return d < 0 || input.size(d) == 1 ? 0 : input.stride(d);
}

void check_input(const Tensor& input, const char* name, const Tensor& out) {
  dtype_of(input, "arithmetic"), dtype_of(out, "arithmetic");
  TORCH_CHECK(input.device() == out.device(), name, " is on ", input.device(), ", but out is on ",
              out.device());
  const at::IntArrayRef from = input.sizes(), to = out.sizes();
  const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || size == 1; };
  TORCH_CHECK_VALUE(from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(), fits),
                    name, " has shape ", input.sizes(), ", which does not broadcast to ", out.sizes());
  check_apart(out, input, true);
}

// Reading across rows would use a few bytes of each cache line. That is harmless while the input fits the
// cache.
Tensor along_rows(const Tensor& input, const Tensor& out) {
  if (input.numel() < 1 << 18 || input.sizes() != out.sizes() || !input.is_non_overlapping_and_dense())
    return input;
  const Layout layout(out);
  const int64_t inner =
      *std::find_if(layout.order().begin(), layout.order().end(), [&](int64_t d) { return out.size(d) > 1; });
  return input.stride(inner) > 1 ? layout.input(input) : input;
}

void run(Arithmetic arithmetic, const Tensor& first, const Tensor& second, double alpha, const Tensor& out) {
  if (out.numel() == 0) return;
  const Tensor a = along_rows(first, out), b = arithmetic == Arithmetic::kCast ? a : along_rows(second, out);
  ElementwiseParams p{arithmetic,
                      alpha,
                      {address_of(out), address_of(a), address_of(b)},
                      {dtype_of(out, "arithmetic"), dtype_of(a, "arithmetic"), dtype_of(b, "arithmetic")}};
  p.axes.reserve(out.dim());
  for (int64_t d = 0; d < out.dim(); ++d)
    p.axes.push_back({out.size(d), {out.stride(d), stride_along(a, out, d), stride_along(b, out, d)}});
  with_grid(out, 0, [&](const auto& grid) { run_elementwise(std::move(p), grid); });
}

// out.copy_(source), between any float dtypes. Within one dtype, it is the native `copy`.
void cast(const Tensor& source, const Tensor& out) {
  check_input(source, "source", out);
  materialize(out);
  if (source.scalar_type() != out.scalar_type()) return run(Arithmetic::kCast, source, source, 1, out);
  copy_strided(source.sizes() == out.sizes() ? source : source.expand(out.sizes()), out);
}

// out = a + alpha * b, a - alpha * b, a * b or a / b, for "add", "sub", "mul" or "div". As in torch's CUDA
// kernels, the inputs are cast to torch.result_type(a, b), and the result is rounded to that before it is
// cast to out.
void arithmetic(std::string_view name, const Tensor& a, const Tensor& b, const Tensor& out, double alpha) {
  constexpr Arithmetic kOperations[] = {Arithmetic::kAdd, Arithmetic::kAdd, Arithmetic::kMultiply,
                                        Arithmetic::kDivide};
  const Arithmetic operation = kOperations[named<int>("op", name, {"add", "sub", "mul", "div"})];
  TORCH_CHECK_VALUE(alpha == 1 || operation == Arithmetic::kAdd, "alpha is ", alpha, ", but '", name,
                    "' takes none");
  check_input(a, "a", out);
  check_input(b, "b", out);
  materialize(out);
  // A tensor with no axes gives way to one that has some.
  const at::ScalarType common = !a.dim() == !b.dim() ? c10::promoteTypes(a.scalar_type(), b.scalar_type())
                                                     : (a.dim() ? a : b).scalar_type();
  const auto as_common = [&](const Tensor& tensor, bool copies) {
    const Tensor result = tensor.new_empty(tensor.sizes(), common);
    if (copies) cast(tensor, result);
    return result;
  };
  const auto holds = [](at::ScalarType wide, at::ScalarType narrow) {
    return c10::promoteTypes(wide, narrow) == wide;
  };
  const bool direct = holds(common, out.scalar_type());
  const Tensor result = direct ? out : as_common(out, false);
  run(operation, holds(common, a.scalar_type()) ? a : as_common(a, true),
      holds(common, b.scalar_type()) ? b : as_common(b, true), name == "sub" ? -alpha : alpha, result);
  if (!direct) cast(result, out);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(repro_native, m) {
  define(m, "cast(Tensor source, Tensor(a!) out) -> ()", TORCH_FN(cast));
  define(m, "arithmetic(str op, Tensor a, Tensor b, Tensor(a!) out, float alpha=1.0) -> ()",
         TORCH_FN(arithmetic));
}

}  // namespace repro::binding
