// The norm ops of torch.ops.repro_native: checks a call against norm/norm.h and runs it.
//
// x is [batch, channels, ...]. With groups > 0, each sample has that many statistics: group norm, and
// instance norm if groups == channels. With groups == 0, each channel has one: batch norm. mean and rstd hold
// one element for each statistic, and all other vectors one for each channel. They are contiguous, of any
// shape, in x's dtype or, beside a 16-bit x, in float32.
//
// Contiguous and channels-last tensors are used in place; others, or a grad or an out in another layout than
// x, cost a copy. out may be x, or backward the grad.
#include "binding/dense.h"
#include "norm/norm.h"

namespace repro::binding {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

bool given(const Optional& tensor) { return tensor && tensor->defined(); }

DType vector_dtype(const Tensor& tensor, const char* name, const Tensor& x) {
  TORCH_CHECK(tensor.device() == x.device(), name, " is on ", tensor.device(), ", but x is on ", x.device());
  TORCH_CHECK_TYPE(tensor.scalar_type() == x.scalar_type() ||
                       (x.element_size() == 2 && tensor.scalar_type() == at::kFloat),
                   name, " has dtype ", tensor.scalar_type(), ", but x has ", x.scalar_type());
  return dtype_of(tensor, "norm");
}

NormVector vector_of(const Optional& tensor, const char* name, int64_t size, const Tensor& x) {
  if (!given(tensor)) return {};
  TORCH_CHECK_VALUE(tensor->numel() == size && tensor->is_contiguous(), name, " has shape ", tensor->sizes(),
                    " and strides ", tensor->strides(), "; expected ", size, " contiguous elements");
  return {address_of(*tensor), vector_dtype(*tensor, name, x)};
}

NormParams describe(NormTask task, const Tensor& x, int64_t groups, const Tensor& mean, const Tensor& rstd) {
  TORCH_CHECK_VALUE(x.dim() >= 2, "x has shape ", x.sizes(), "; expected [batch, channels, ...]");
  TORCH_CHECK_VALUE(groups >= 0 && (groups == 0 || x.size(1) % groups == 0), "groups is ", groups,
                    ", which does not divide ", x.size(1), " channels");
  NormParams p{task,
               dtype_of(x, "norm"),
               x.size(0),
               x.size(1),
               c10::multiply_integers(x.sizes().slice(2)),
               Layout::is_channels_last(x),
               groups};
  p.mean = vector_of(mean, "mean", groups ? p.batch * groups : p.channels, x);
  p.rstd = vector_of(rstd, "rstd", groups ? p.batch * groups : p.channels, x);
  return p;
}

void add_running(NormParams& p, const Tensor& x, const Optional& mean, const Optional& variance,
                 bool training, double momentum, double eps) {
  TORCH_CHECK_VALUE(p.groups == 0 || !(given(mean) || given(variance)), "running statistics need groups=0");
  TORCH_CHECK_VALUE(training || (given(mean) && given(variance)),
                    "training=False needs running_mean and running_var");
  p.running_mean = vector_of(mean, "running_mean", p.channels, x);
  p.running_var = vector_of(variance, "running_var", p.channels, x);
  p.training = training, p.momentum = momentum, p.eps = eps;
}

void check_like_x(const Tensor& tensor, const char* name, const Tensor& x) {
  check_alike(tensor, name, x, "x");
  TORCH_CHECK_VALUE(tensor.sizes() == x.sizes(), name, " has shape ", tensor.sizes(), ", but x has ",
                    x.sizes());
}

void run(NormParams& p, const Tensor& x, const Optional& grad, const Optional& out, int64_t multiprocessors) {
  if (grad) check_like_x(*grad, "grad", x);
  if (given(out)) {
    check_like_x(*out, "out", x);
    check_apart(*out, x, true);
    if (grad) check_apart(*out, *grad, true);
  }
  if (x.numel() == 0) return;
  const Layout layout(x.dim(), p.channels_last);
  const Tensor dense = layout.input(x), dense_grad = grad ? layout.input(*grad) : dense;
  p.x = address_of(dense), p.grad = address_of(dense_grad);
  const auto write = [&](void* address) {
    p.out = address;
    with_grid(x, multiprocessors, [&](const auto& grid) { run_norm(p, grid); });
  };
  given(out) ? layout.output(*out, write) : write(nullptr);
}

// Writes mean and rstd = 1 / sqrt(variance + eps), and with `out` the normalized x too. In training it moves
// the running statistics by `momentum`; else it takes mean and rstd from them. An empty x changes no running
// statistic, and gives zeros.
void norm(const Tensor& x, int64_t groups, const Optional& weight, const Optional& bias,
          const Optional& running_mean, const Optional& running_var, bool training, double momentum,
          double eps, const Optional& out, const Tensor& mean, const Tensor& rstd, int64_t multiprocessors) {
  materialize(out, mean, rstd);
  if (training) materialize(running_mean, running_var);
  NormParams p = describe(given(out) ? NormTask::kForward : NormTask::kStatistics, x, groups, mean, rstd);
  add_running(p, x, running_mean, running_var, training, momentum, eps);
  p.weight = vector_of(weight, "weight", p.channels, x), p.bias = vector_of(bias, "bias", p.channels, x);
  run(p, x, {}, out, multiprocessors);
  if (x.numel() == 0) mean.zero_(), rstd.zero_();
}

// Writes those gradients that are given. With training=False, mean and rstd count as constants.
void norm_backward(const Tensor& grad, const Tensor& x, int64_t groups, const Optional& weight,
                   const Tensor& mean, const Tensor& rstd, bool training, const Optional& grad_x,
                   const Optional& grad_weight, const Optional& grad_bias, int64_t multiprocessors) {
  materialize(grad_x, grad_weight, grad_bias);
  NormParams p = describe(NormTask::kBackward, x, groups, mean, rstd);
  p.weight = vector_of(weight, "weight", p.channels, x);
  p.training = training;
  p.grad_weight = vector_of(grad_weight, "grad_weight", p.channels, x);
  p.grad_bias = vector_of(grad_bias, "grad_bias", p.channels, x);
  run(p, x, grad, grad_x, multiprocessors);
  for (const Optional* sum : {&grad_weight, &grad_bias}) {
    if (x.numel() == 0 && given(*sum)) (*sum)->zero_();
  }
}

// The L2 norm of x along `dim`, or the mean of its squares. out has x's shape with 1 at `dim`, and x's dtype
// or, beside a 16-bit x, float32. An x that is dense in any order of its axes is read in place.
void vector_norm(const Tensor& x, int64_t dim, bool mean_square, const Tensor& out, int64_t multiprocessors) {
  TORCH_CHECK_INDEX(dim >= -x.dim() && dim < x.dim(), "dim is ", dim, ", but x has shape ", x.sizes());
  if (dim < 0) dim += x.dim();
  c10::DimVector shape(x.sizes());
  shape[dim] = 1;
  TORCH_CHECK_VALUE(out.sizes() == at::IntArrayRef(shape), "out has shape ", out.sizes(), "; expected ",
                    at::IntArrayRef(shape));
  NormParams p{mean_square ? NormTask::kMeanSquare : NormTask::kVectorNorm, dtype_of(x, "vector norm"), 1, 1,
               x.size(dim)};
  p.mean.dtype = vector_dtype(out, "out", x);
  check_apart(out, x);
  materialize(out);
  if (x.numel() == 0) return void(out.fill_(mean_square ? NAN : 0.f));
  const Layout layout(x);
  int64_t* side = &p.channels;
  for (const int64_t d : layout.order()) d == dim ? void(side = &p.batch) : void(*side *= x.size(d));
  p.channels_last = p.channels > 1;
  const Tensor dense = layout.input(x);
  p.x = address_of(dense);
  layout.output(out, [&](void* address) {
    p.mean.data = address;
    with_grid(x, multiprocessors, [&](const auto& grid) { run_norm(p, grid); });
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(repro_native, m) {
  define(m,
         "norm(Tensor x, int groups, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, Tensor(b!)? "
         "running_var, "
         "bool training, float momentum, float eps, Tensor(c!)? out, Tensor(d!) mean, Tensor(e!) rstd, int "
         "multiprocessors=0) -> ()",
         TORCH_FN(norm));
  define(m,
         "norm_backward(Tensor grad, Tensor x, int groups, Tensor? weight, Tensor mean, Tensor "
         "rstd, "
         "bool training, Tensor(a!)? grad_x, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias, int "
         "multiprocessors=0) -> ()",
         TORCH_FN(norm_backward));
  define(m, "vector_norm(Tensor x, int dim, bool mean_square, Tensor(a!) out, int multiprocessors=0) -> ()",
         TORCH_FN(vector_norm));
}

}  // namespace repro::binding
