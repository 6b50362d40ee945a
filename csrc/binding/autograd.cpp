// The autograd node of our functions. Both of its passes are Python functions, which are replayed in C++ from
// their third call on, so that a small layer takes no more of the host's time than torch's own.
#include <torch/csrc/autograd/custom_function.h>

#include "binding/exports.h"
#include "binding/repeated.h"

namespace repro::binding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Passes : torch::CustomClassHolder {
  Passes(py::object forward, py::object backward, size_t saved)
      : forward(std::move(forward)), backward(std::move(backward)), saved(saved) {}

  // `forward` takes the inputs. Of its results only the first has a gradient. `backward` takes that gradient,
  // the first `saved` inputs, the other results, and for each input whether it needs a gradient.
  Repeated forward, backward;
  const size_t saved;
};

variable_list as_variables(torch::jit::Stack stack) {
  return c10::fmap(stack, [](const c10::IValue& each) { return each.toTensor(); });
}

struct ReproFunction : torch::autograd::Function<ReproFunction> {
  static variable_list forward(AutogradContext* ctx, at::TensorList inputs,
                               c10::intrusive_ptr<Passes> passes) {
    torch::jit::Stack stack(inputs.begin(), inputs.end());
    {
      const at::AutoDispatchBelowADInplaceOrView
          below;  // or a result that is a view could not be changed in place
      passes->forward.call(&stack);
    }
    const variable_list results = as_variables(std::move(stack)), others(results.begin() + 1, results.end());
    variable_list saved = inputs.slice(0, passes->saved).vec();
    saved.insert(saved.end(), others.begin(), others.end());
    ctx->save_for_backward(std::move(saved));
    ctx->mark_non_differentiable(others);
    ctx->set_materialize_grads(false);
    ctx->saved_data["passes"] = c10::IValue::make_capsule(std::move(passes));
    ctx->saved_data["inputs"] = static_cast<int64_t>(inputs.size());
    return results;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const int64_t inputs = ctx->saved_data["inputs"].toInt();
    torch::jit::Stack stack;
    if (grads[0].defined()) {
      stack.emplace_back(grads[0]);
      for (at::Tensor& x : ctx->get_saved_variables()) stack.emplace_back(std::move(x));
      for (int64_t i = 0; i < inputs; ++i) stack.emplace_back(ctx->needs_input_grad(i));
      static_cast<Passes&>(*ctx->saved_data["passes"].toCapsule()).backward.call(&stack);
    }
    variable_list results = as_variables(std::move(stack));
    results.resize(inputs + 1);
    return results;
  }
};

const Exports autograd_exports([](py::module_& m) {
  m.def(
      "with_gradients",
      [](py::object forward, py::object backward, size_t saved, const variable_list& inputs) {
        const auto passes = c10::make_intrusive<Passes>(std::move(forward), std::move(backward), saved);
        const py::gil_scoped_release no_gil;
        torch::jit::Stack stack(inputs.begin(), inputs.end());
        Replay::as_one_step(&stack, [passes, count = inputs.size()](torch::jit::Stack* stack) {
          const variable_list given = as_variables(torch::jit::pop(*stack, count));
          const variable_list results = ReproFunction::apply(at::TensorList(given), passes);
          stack->insert(stack->end(), results.begin(), results.end());
        });
        return as_variables(std::move(stack));
      },
      "Runs `forward` on the inputs, and has autograd call `backward`. See `Passes`.");
});

}  // namespace
}  // namespace repro::binding
