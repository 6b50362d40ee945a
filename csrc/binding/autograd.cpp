// The usual native convolution and matmul with their gradients, with no trip through Python in either pass.
// A backward pass that is itself recorded or traced goes through torch.ops.repro, which is differentiable.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include "binding/exports.h"
#include "binding/ops.h"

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

// All about a convolution but its tensors, which Python has checked.
struct Convolution {
  Ints stride, padding, dilation;
  bool transposed;
  Ints output_padding;
  int64_t groups;
  Ints shape;  // of the output
  bool channels_last, tf32;
  int64_t tier;

  Tensor empty(const Tensor& like, at::IntArrayRef sizes) const {
    const auto last = sizes.size() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
    return at::empty(sizes, like.options(), channels_last ? last : at::MemoryFormat::Contiguous);
  }

  // `pass` is 0 to write the output, 1 the input and 2 the weight.
  void write(int64_t pass, const Tensor& input, const Tensor& weight, const Tensor& output,
             const Bias& bias) const {
    conv(transposed ? output : input, weight, transposed ? input : output, bias,
         transposed && pass < 2 ? 1 - pass : pass, stride, padding, dilation, groups, tf32, tier);
  }

  Tensor forward(const Tensor& input, const Tensor& weight, const Bias& bias) const {
    const Tensor output = empty(input, shape);
    write(0, stored(input), stored(weight), output, stored(bias));
    return output;
  }

  Tensor gradient(int64_t pass, const Tensor& grad, const Tensor& input, const Tensor& weight) const {
    if (!is_plain(grad)) {
      return call_op(pass == 1 ? "repro::convolution_grad_input" : "repro::convolution_grad_weight",
                     {grad, input, weight, stride, padding, dilation, transposed, output_padding, groups,
                      false, "native"});
    }
    const Tensor result = empty(input, (pass == 1 ? input : weight).sizes());
    write(pass, pass == 1 ? result : stored(input), pass == 2 ? result : stored(weight), stored(grad), {});
    return result;
  }
};

struct NativeConvolution : torch::autograd::Function<NativeConvolution> {
  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& weight, const Bias& bias,
                        const Convolution* c) {
    ctx->save_for_backward({input, weight});
    ctx->saved_data["lists"] = std::vector<Ints>{c->stride, c->padding, c->dilation, c->output_padding};
    ctx->saved_data["rest"] =
        Ints{c->transposed, c->groups, c->channels_last, c->tf32, c->tier, bias.has_value()};
    return c->forward(input, weight, bias);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto lists = ctx->saved_data["lists"].to<std::vector<Ints>>();
    const Ints rest = ctx->saved_data["rest"].toIntVector();
    const Convolution c{lists[0], lists[1], lists[2],     rest[0] != 0, lists[3],
                        rest[1],  {},       rest[2] != 0, rest[3] != 0, rest[4]};
    const variable_list saved = ctx->get_saved_variables();
    variable_list results(4);
    for (const int i : {0, 1}) {
      if (ctx->needs_input_grad(i)) results[i] = c.gradient(i + 1, grads[0], saved[0], saved[1]);
    }
    if (rest[5] && ctx->needs_input_grad(2)) {
      Ints others{0, 2, 3, 4};
      others.resize(grads[0].dim() - 1);
      results[2] = grads[0].sum(others, false, grads[0].scalar_type());
    }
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

const Exports exports([](py::module_& m) {
  py::class_<Convolution>(m, "Convolution",
                          "One kind of native convolution, ready to be called with its tensors.")
      .def(py::init<Ints, Ints, Ints, bool, Ints, int64_t, Ints, bool, bool, int64_t>())
      .def(
          "run",
          [](const Convolution& c, const Tensor& input, const Tensor& weight, const Bias& bias) {
            return needs_grad(input, weight, bias) ? NativeConvolution::apply(input, weight, bias, &c)
                                                   : c.forward(input, weight, bias);
          },
          py::call_guard<py::gil_scoped_release>());
  m.def("simple_product", &simple_product, py::call_guard<py::gil_scoped_release>(),
        "`a @ b + bias` for one matrix b. None for any other call, valid or not.");
});

}  // namespace
}  // namespace repro::binding
