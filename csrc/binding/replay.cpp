#include "binding/replay.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include "binding/kinds.h"

namespace repro::binding {
namespace {

constexpr size_t kMaxSteps = 16;  // a replay frees no temporary before it ends

template <class Slots>
void add_slots(at::ArrayRef<c10::IValue> values, Slots& slots) {
  any_tensor(values, [&](const at::Tensor& x) { return slots.push_back(x), false; });
}

}  // namespace

// Watches this thread's operators as the profiler does, and keeps the outermost ones.
class Recorder {
 public:
  static inline thread_local Recorder* active = nullptr;

  std::unique_ptr<Replay> replay = std::make_unique<Replay>();  // null once it has given up

  explicit Recorder(at::ArrayRef<c10::IValue> arguments) {
    replay->argument_count_ = arguments.size();
    add_slots(arguments, slots_);
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      if (slot_of(slots_[slot]) != slot) give_up();  // a later call may have two tensors in these places
    }
  }

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
    const auto name = call.operator_name();
    if (name && active && active->depth_++ == 0 && active->replay) {
      const auto values = active->without_tensors(call.inputs());
      if (active->replay)
        active->replay->steps_.emplace_back(*c10::Dispatcher::singleton().findSchema(*name), values);
    }
    return nullptr;
  }

  static void on_end(const at::RecordFunction& call, at::ObserverContext*) {
    if (!call.operator_name() || !active || --active->depth_ > 0 || !active->replay) return;
    // Through a result that is no tensor, values could steer the function.
    const auto holds_tensors = [](const c10::IValue& x) { return x.isTensor() || x.isTensorList(); };
    const auto& results = call.outputs();
    if (active->replay->steps_.size() > kMaxSteps ||
        !std::all_of(results.begin(), results.end(), holds_tensors))
      return active->give_up();
    add_slots(results, active->slots_);
  }

  void finish(at::ArrayRef<c10::IValue> results) {
    if (!replay || replay->steps_.empty()) return give_up();
    const auto values = without_tensors(results);
    if (replay) replay->results_ = values;
  }

 private:
  void give_up() {
    replay = nullptr;
    slots_.clear();
  }

  // torch's factory functions return a shallow copy of a tensor that we hold too.
  size_t slot_of(const at::Tensor& x) const {
    const auto is_same = [&](const at::Tensor& y) { return x.is_same(y); };
    const auto is_copy = [&](const at::Tensor& y) {
      return x.is_alias_of(y) && x.dtype() == y.dtype() && x.storage_offset() == y.storage_offset() &&
             x.sizes() == y.sizes() && x.strides() == y.strides();
    };
    const auto same = std::find_if(slots_.begin(), slots_.end(), is_same);
    return (same != slots_.end() ? same : std::find_if(slots_.begin(), slots_.end(), is_copy)) -
           slots_.begin();
  }

  // Gives up on a tensor that has no slot, and on a list of tensors.
  Replay::Values without_tensors(at::ArrayRef<c10::IValue> values) {
    Replay::Values found;
    for (const c10::IValue& value : values) {
      const bool has_tensor = any_tensor(value, [](const at::Tensor&) { return true; });
      if (has_tensor && (!value.isTensor() || slot_of(value.toTensor()) == slots_.size())) give_up();
      if (has_tensor && replay) found.tensors.emplace_back(found.constants.size(), slot_of(value.toTensor()));
      found.constants.push_back(has_tensor ? c10::IValue() : value);
    }
    return found;
  }

  Replay::Slots slots_;
  int depth_ = 0;
};

bool Replay::is_recording() { return Recorder::active != nullptr; }

std::unique_ptr<Replay> Replay::record(at::ArrayRef<c10::IValue> arguments,
                                       c10::function_ref<void()> function, const torch::jit::Stack& results,
                                       size_t result_count) {
  Recorder recorder(arguments);
  const at::CallbackHandle callback =
      at::addThreadLocalCallback(at::RecordFunctionCallback(&Recorder::on_start, &Recorder::on_end)
                                     .needsInputs(true)
                                     .needsOutputs(true));
  Recorder* const outer = std::exchange(Recorder::active, &recorder);
  const auto stop = c10::make_scope_exit([&] {
    Recorder::active = outer;
    at::removeCallback(callback);
  });
  function();
  recorder.finish(torch::jit::last(results, result_count));
  return std::move(recorder.replay);
}

void Replay::Values::push(const Slots& slots, torch::jit::Stack* stack) const {
  const size_t first = stack->size();
  stack->insert(stack->end(), constants.begin(), constants.end());
  for (const auto& [position, slot] : tensors) (*stack)[first + position] = slots[slot];
}

void Replay::run(torch::jit::Stack* stack) const {
  Slots slots;
  add_slots(torch::jit::last(*stack, argument_count_), slots);
  torch::jit::drop(*stack, argument_count_);
  torch::jit::Stack own;
  for (const auto& [op, arguments] : steps_) {
    own.clear();
    arguments.push(slots, &own);
    op.callBoxed(&own);
    add_slots(own, slots);
  }
  results_.push(slots, stack);
}

}  // namespace repro::binding
