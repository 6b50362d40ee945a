// Repeats a call without Python, which would take longer than the launch of its kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <vector>

namespace repro::binding {

// The operators that a function called for one call: a few allocations and views, and a kernel.
// Each tensor has a slot. The call's own tensors come first, and then the results of each step.
class Replay {
 public:
  using Boxed = std::function<void(torch::jit::Stack*)>;  // replaces its arguments by its results

  // Runs `function`, which must launch its kernels through the dispatcher, and returns its results.
  // Gives null if another call of the same kind might need other steps.
  static std::unique_ptr<Replay> record(at::ArrayRef<c10::IValue> arguments,
                                        c10::function_ref<at::ArrayRef<c10::IValue>()> function);

  // Runs what is no operator. A recording keeps it whole, and does not look inside.
  // The stack holds only its arguments now, but may hold more below them in a replay.
  static void as_one_step(torch::jit::Stack* stack, const Boxed& function);

  // Replaces the arguments on the stack by the results. With no gradient to record, it skips autograd's
  // kernels.
  void run(torch::jit::Stack* stack, bool needs_grad) const;

 private:
  friend class Recorder;
  using Slots = c10::SmallVector<at::Tensor, 16>;

  // Values whose tensors are left out, and for each of those its position and its slot.
  struct Values {
    std::vector<c10::IValue> constants;
    std::vector<std::pair<size_t, size_t>> tensors;

    void push(const Slots& slots, torch::jit::Stack* stack) const;
  };

  struct Step {
    Boxed run;
    Values arguments;
    c10::DispatchKeySet excluded;  // the keys that the function had turned off for it
    bool aliases;                  // it makes a view or works in place, which autograd must know even so
  };

  size_t argument_count_ = 0;
  std::vector<Step> steps_;
  Values results_;
};

}  // namespace repro::binding
