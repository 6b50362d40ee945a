// torch.ops.repro_native.lines: checks a call against lines/lines.h and runs it.
#include "binding/dense.h"
#include "lines/lines.h"

namespace repro::binding {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

void* checked(const Optional& tensor, const char* name, int64_t count, at::ScalarType dtype,
              const Tensor& x) {
  if (!tensor || !tensor->defined()) return nullptr;
  TORCH_CHECK_VALUE(tensor->numel() == count && tensor->is_contiguous() && tensor->scalar_type() == dtype &&
                        tensor->device() == x.device(),
                    name, " is ", tensor->toString(), tensor->sizes(), " with strides ", tensor->strides(),
                    "; expected ", count, " contiguous values in ", dtype, " on ", x.device());
  return address_of(*tensor);
}

// x is a contiguous [outer, length, inner]. With `grad` it writes the gradient of the input to `out`.
void lines(std::string_view kind, const Tensor& x, const Optional& grad, const Optional& weight,
           const Optional& bias, const Optional& mean, const Optional& scale, double eps, const Tensor& out) {
  TORCH_CHECK_VALUE(
      x.dim() == 3 && x.size(1) <= kMaxLineLength && x.element_size() <= 4, "x is ", x.toString(), x.sizes(),
      "; expected [outer, length, inner] in 16 or 32 bits, with a length of at most ", kMaxLineLength);
  materialize(out);
  if (!grad || !grad->defined()) materialize(mean, scale);  // which a gradient only reads
  const auto like_x = [&](const Optional& tensor, const char* name, int64_t count) {
    return checked(tensor, name, count, x.scalar_type(), x);
  };
  const auto per_line = [&](const Optional& tensor, const char* name) {
    return static_cast<float*>(checked(tensor, name, x.size(0) * x.size(2), at::kFloat, x));
  };
  const LineParams p{
      named<LineKind>("kind", kind, {"softmax", "log_softmax", "layer_norm", "rms_norm"}),  // in its order
      dtype_of(x, "norm or softmax"),
      x.size(0),
      x.size(1),
      x.size(2),
      like_x(x, "x", x.numel()),
      like_x(grad, "grad", x.numel()),
      like_x(out, "out", x.numel()),
      like_x(weight, "weight", x.size(1)),
      like_x(bias, "bias", x.size(1)),
      per_line(mean, "mean"),
      per_line(scale, "scale"),
      static_cast<float>(eps)};
  if (x.numel() == 0) return;
  TORCH_CHECK_VALUE(p.inner == 1 || !(p.weight || p.bias), "a weight or a bias needs contiguous lines");
  TORCH_CHECK_VALUE(!p.grad || p.scale || p.kind <= LineKind::kLogSoftmax, "the gradient of ", kind,
                    " needs the scale");
  check_apart(out, x);
  if (p.grad) check_apart(out, *grad);
  with_grid(x, 0, [&](const auto& grid) { run_lines(p, grid); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(repro_native, m) {
  define(m,
         "lines(str kind, Tensor x, Tensor? grad, Tensor? weight, Tensor? bias, Tensor(a!)? mean, "
         "Tensor(b!)? scale, "
         "float eps, Tensor(c!) out) -> ()",
         TORCH_FN(lines));
}

}  // namespace repro::binding
