// Repeats a shortcut without Python, which would take longer than the launch of its kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

namespace repro::binding {

// The operators that a function called for one call: a few allocations and views, and a kernel.
// Each tensor has a slot. The call's own tensors come first, and then the results of each step.
class Replay {
 public:
  // Runs `function`, which must launch its kernels through the dispatcher and leave its results in `results`.
  // Gives null if another call of the same kind might need other steps.
  static std::unique_ptr<Replay> record(at::ArrayRef<c10::IValue> arguments,
                                        c10::function_ref<void()> function, const torch::jit::Stack& results,
                                        size_t result_count);

  static bool is_recording();

  // Replaces the arguments on the stack by the results.
  void run(torch::jit::Stack* stack) const;

 private:
  friend class Recorder;
  using Slots = c10::SmallVector<at::Tensor, 16>;

  // Values whose tensors are left out, and for each of those its position and its slot.
  struct Values {
    std::vector<c10::IValue> constants;
    std::vector<std::pair<size_t, size_t>> tensors;

    void push(const Slots& slots, torch::jit::Stack* stack) const;
  };

  size_t argument_count_ = 0;
  std::vector<std::pair<c10::OperatorHandle, Values>> steps_;
  Values results_;
};

}  // namespace repro::binding
