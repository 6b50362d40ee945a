// The usual native convolution and matmul with their gradients, with no trip through Python in either pass.
// A backward pass that is itself recorded or traced goes through torch.ops.repro, which is differentiable.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include "binding/exports.h"
#include "binding/ops.h"
#include "binding/replay.h"

namespace repro::binding {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Bias = std::optional<Tensor>;
using Ints = std::vector<int64_t>;

bool needs_grad(const Tensor& a, const Tensor& b, const Bias& bias) {
  return at::GradMode::is_enabled() &&
         (a.requires_grad() || b.requires_grad() || (bias && bias->requires_grad()));
}

bool is_plain(const Tensor& grad) { return !at::GradMode::is_enabled() && !at::isTensorSubclassLike(grad); }

// The kernels read memory as it is, so lazy signs and zeros are made real.
Tensor stored(const Tensor& x) { return x.is_neg() || x._is_zerotensor() ? x.clone() : x; }

Bias stored(const Bias& x) { return x ? Bias(stored(*x)) : x; }

Tensor call_op(const char* name, torch::jit::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(&stack);
  return stack.back().toTensor();
}

// A replay sees only what goes through the dispatcher.
template <class... Args>
void launch_conv(const Args&... args) {
  if (!Replay::is_recording()) return conv(args...);
  torch::jit::Stack stack{args...};
  c10::Dispatcher::singleton().findSchemaOrThrow("repro_native::conv", "").callBoxed(&stack);
}

Tensor bias_gradient(const Tensor& grad) {
  Ints others{0, 2, 3, 4};
  others.resize(grad.dim() - 1);
  return grad.sum(others, false, grad.scalar_type());
}

constexpr int64_t kByTorch = -2;  // as a choice

// All about a convolution but its tensors, which Python has checked.
struct Convolution {
  Ints stride, padding, dilation;
  bool transposed;
  Ints output_padding;
  int64_t groups;
  Ints shape;  // of the output
  bool channels_last, tf32;
  int64_t tier, shared_bytes;
  Ints choices;    // for the output, and the gradients of the input and the weight
  bool automatic;  // whether "auto" made them, for a dense gradient

  at::MemoryFormat format() const {
    const auto last = stride.size() == 2 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
    return channels_last ? last : at::MemoryFormat::Contiguous;
  }

  // `pass` is 0 for the output, 1 for the input's gradient and 2 for the weight's. `other` is the bias, or
  // the gradient of the output.
  Tensor compute(int64_t pass, const Tensor& input, const Tensor& weight, const Bias& other) const {
    if (choices[pass] == kByTorch) {
      const c10::impl::ExcludeDispatchKeyGuard bypass(c10::autocast_dispatch_keyset.add(kBypass));
      if (pass == 0)
        return at::convolution(input, weight, other, stride, padding, dilation, transposed, output_padding,
                               groups);
      const auto both =
          at::convolution_backward(*other, input, weight, {}, stride, padding, dilation, transposed,
                                   output_padding, groups, {pass == 1, pass == 2, false});
      return pass == 1 ? std::get<0>(both) : std::get<1>(both);
    }
    const Tensor result = at::empty(pass == 0 ? at::IntArrayRef(shape) : (pass == 1 ? input : weight).sizes(),
                                    input.options(), format());
    const Tensor x = pass == 1 ? result : stored(input), y = pass == 0 ? result : stored(*other);
    launch_conv(transposed ? y : x, pass == 2 ? result : stored(weight), transposed ? x : y,
                pass == 0 ? stored(other) : Bias(), transposed && pass < 2 ? 1 - pass : pass, stride, padding,
                dilation, groups, tf32, tier, shared_bytes, choices[pass]);
    return result;
  }

  // As aten::convolution_backward gives them, with no autograd.
  std::tuple<Tensor, Tensor, Tensor> gradients(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                               std::array<bool, 3> wanted) const {
    return {wanted[0] ? compute(1, input, weight, grad) : Tensor(),
            wanted[1] ? compute(2, input, weight, grad) : Tensor(),
            wanted[2] ? bias_gradient(grad) : Tensor()};
  }

  Tensor gradient(int64_t pass, const Tensor& grad, const Tensor& input, const Tensor& weight) const {
    if (is_plain(grad) && (!automatic || grad.is_contiguous(format())))
      return compute(pass, input, weight, grad);
    return call_op(pass == 1 ? "repro::convolution_grad_input" : "repro::convolution_grad_weight",
                   {grad, input, weight, stride, padding, dilation, transposed, output_padding, groups, false,
                    automatic ? "auto" : "native"});
  }
};

struct NativeConvolution : torch::autograd::Function<NativeConvolution> {
  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& weight, const Bias& bias,
                        const Convolution* c) {
    ctx->save_for_backward({input, weight});
    const Ints rest{c->transposed, c->groups,       c->channels_last, c->tf32,
                    c->tier,       c->shared_bytes, c->automatic,     bias.has_value()};
    ctx->saved_data["lists"] =
        std::vector<Ints>{c->stride, c->padding, c->dilation, c->output_padding, c->choices, rest};
    return c->compute(0, input, weight, bias);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto lists = ctx->saved_data["lists"].to<std::vector<Ints>>();
    const Ints& rest = lists[5];
    const Convolution c{lists[0],     lists[1],     lists[2], rest[0] != 0, lists[3], rest[1],     {},
                        rest[2] != 0, rest[3] != 0, rest[4],  rest[5],      lists[4], rest[6] != 0};
    const variable_list saved = ctx->get_saved_variables();
    variable_list results(4);
    for (const int i : {0, 1}) {
      if (ctx->needs_input_grad(i)) results[i] = c.gradient(i + 1, grads[0], saved[0], saved[1]);
    }
    if (rest[7] && ctx->needs_input_grad(2)) results[2] = bias_gradient(grads[0]);
    return results;
  }
};

Tensor as_matrix(const Tensor& x) { return x.dim() == 2 ? x : x.flatten(0, -2); }

// `a @ b + bias` for one matrix b.
Tensor multiply(const Tensor& a, const Tensor& b, const Bias& bias, bool tf32, int64_t tier) {
  at::DimVector shape(a.sizes());
  shape.back() = b.size(1);
  const Tensor out = at::empty(shape, a.options());
  gemm(as_matrix(stored(a)), stored(b), stored(bias), as_matrix(out), tf32, tier);
  return out;
}

struct NativeMatmul : torch::autograd::Function<NativeMatmul> {
  static Tensor forward(AutogradContext* ctx, const Tensor& a, const Tensor& b, const Bias& bias, bool tf32,
                        int64_t tier) {
    ctx->save_for_backward({a, b});
    ctx->saved_data["rest"] = Ints{tf32, tier, bias.has_value()};
    return multiply(a, b, bias, tf32, tier);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Ints rest = ctx->saved_data["rest"].toIntVector();
    const variable_list saved = ctx->get_saved_variables();
    const Tensor& grad = grads[0];
    const auto product = [&](const Tensor& a, const Tensor& b) {
      return is_plain(grad) ? multiply(a, b, {}, rest[0], rest[1])
                            : call_op("repro::matmul", {a, b, {}, "native"});
    };
    const auto rows = [](const Tensor& x) { return x.dim() == 2 ? x : x.reshape({-1, x.size(-1)}); };
    variable_list results(5);
    if (ctx->needs_input_grad(0)) results[0] = product(grad, saved[1].t());
    if (ctx->needs_input_grad(1)) results[1] = product(rows(saved[0]).t(), rows(grad));
    if (rest[2] && ctx->needs_input_grad(2))
      results[2] = rows(grad).sum(at::IntArrayRef{0}, false, grad.scalar_type());
    return results;
  }
};

bool is_like(const Tensor& x, const Tensor& like) {
  return x.scalar_type() == like.scalar_type() && x.device() == like.device() && x.layout() == at::kStrided &&
         !x.is_nested() && x.numel() > 0;
}

std::optional<Tensor> simple_product(const Tensor& a, const Tensor& b, const Bias& bias, bool tf32,
                                     int64_t tier) {
  if (!is_like(a, a) || !is_like(b, a)) return {};
  const bool rows_merge = a.dim() == 2 || (a.dim() > 2 && a.is_contiguous());
  if (!rows_merge || b.dim() != 2 || a.size(-1) != b.size(0)) return {};
  if (bias && (!is_like(*bias, a) || bias->sizes() != b.sizes().slice(1))) return {};
  return needs_grad(a, b, bias) ? NativeMatmul::apply(a, b, bias, tf32, tier)
                                : multiply(a, b, bias, tf32, tier);
}

const Exports autograd_exports([](py::module_& m) {
  py::class_<Convolution>(m, "Convolution",
                          "One kind of native convolution, ready to be called with its tensors.")
      .def(py::init<Ints, Ints, Ints, bool, Ints, int64_t, Ints, bool, bool, int64_t, int64_t, Ints, bool>())
      .def("compute", &Convolution::compute, py::call_guard<py::gil_scoped_release>(),
           "One pass, with no autograd.")
      .def("gradients", &Convolution::gradients, py::call_guard<py::gil_scoped_release>())
      .def(
          "run",
          [](const Convolution& c, const Tensor& input, const Tensor& weight, const Bias& bias) {
            return needs_grad(input, weight, bias) ? NativeConvolution::apply(input, weight, bias, &c)
                                                   : c.compute(0, input, weight, bias);
          },
          py::call_guard<py::gil_scoped_release>());
  m.def("simple_product", &simple_product, py::call_guard<py::gil_scoped_release>(),
        "`a @ b + bias` for one matrix b. None for any other call, valid or not.");
});

}  // namespace
}  // namespace repro::binding
