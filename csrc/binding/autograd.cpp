// The autograd node of our functions. Both of its passes are Python functions, which are replayed in C++ from
// their third call on, so that a small layer takes no more of the host's time than torch's own.
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "binding/exports.h"
#include "binding/repeated.h"

namespace repro::binding {
namespace {

using torch::autograd::variable_list;

struct Passes {
  Passes(py::object forward, py::object backward, size_t saved)
      : forward(std::move(forward)), backward(std::move(backward)), saved(saved) {}

  // `forward` takes the inputs. Of its results only the first has a gradient. `backward` takes that gradient,
  // the first `saved` inputs, the other results, and for each input whether it needs a gradient.
  Repeated forward, backward;
  const size_t saved;
};

variable_list as_variables(const torch::jit::Stack& stack) {
  return c10::fmap(stack, [](const c10::IValue& each) { return each.toTensor(); });
}

// torch::autograd::Function would do, but takes several microseconds more in each pass.
struct ReproBackward : torch::autograd::Node {
  std::shared_ptr<Passes> passes;
  std::vector<torch::autograd::SavedVariable> saved;

  std::string name() const override { return "ReproBackward"; }

  variable_list apply(variable_list&& grads) override {
    torch::jit::Stack stack;
    if (grads[0].defined()) {
      stack.reserve(16);
      stack.emplace_back(std::move(grads[0]));
      std::unique_lock lock(mutex_);
      for (const auto& each : saved) stack.emplace_back(each.unpack());
      lock.unlock();
      for (size_t i = 0; i < num_outputs(); ++i) stack.emplace_back(task_should_compute_output(i));
      passes->backward.call(&stack);
    }
    variable_list results = as_variables(stack);
    results.resize(num_outputs());
    return results;
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& each : saved) each.reset_data();
  }
};

// A newer torch holds its nodes by intrusive pointers.
template <class Node>
auto new_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>();
  } else {
    return std::shared_ptr<Node>(new Node, [](Node* node) { deleteNode(node); });
  }
}

// Replaces the last `count` tensors on the stack by the results.
void run_and_record(const std::shared_ptr<Passes>& passes, size_t count, torch::jit::Stack* stack) {
  torch::jit::Stack values = torch::jit::pop(*stack, count);
  const variable_list inputs = as_variables(values);
  const auto node = new_node<ReproBackward>();
  node->passes = passes;
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  {
    const at::NoGradGuard no_grad;
    const at::AutoDispatchBelowADInplaceOrView below;  // the results must not count as views
    passes->forward.call(&values);
  }
  torch::autograd::set_history(values[0].toTensor(), node);
  for (size_t i = 0; i < passes->saved; ++i) node->saved.emplace_back(inputs[i], false);
  for (size_t i = 1; i < values.size(); ++i) node->saved.emplace_back(values[i].toTensor(), false);
  std::move(values.begin(), values.end(), std::back_inserter(*stack));
}

const Exports autograd_exports([](py::module_& m) {
  m.def(
      "with_gradients",
      [](py::object forward, py::object backward, size_t saved, const variable_list& inputs) {
        const auto passes = std::make_shared<Passes>(std::move(forward), std::move(backward), saved);
        const py::gil_scoped_release no_gil;
        torch::jit::Stack stack(inputs.begin(), inputs.end());
        Replay::as_one_step(&stack, std::bind(run_and_record, passes, inputs.size(), std::placeholders::_1));
        return as_variables(stack);
      },
      "Runs `forward` on the inputs, and has autograd call `backward`. See `Passes`.");
});

}  // namespace
}  // namespace repro::binding
