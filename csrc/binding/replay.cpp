#include "binding/replay.h"

#include <ATen/ops/convolution.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include "binding/kinds.h"

namespace repro::binding {
namespace {

constexpr size_t kMaxSteps = 24;  // a replay frees no temporary before it ends

c10::DispatchKeySet excluded_keys() { return c10::impl::tls_local_dispatch_key_set().excluded_; }

template <class Slots>
void add_slots(at::ArrayRef<c10::IValue> values, Slots& slots) {
  any_tensor(values, [&](const at::Tensor& x) { return slots.push_back(x), false; });
}

// A step that takes only the three tensors. Unboxing four lists each time would add 5% to a small call.
Replay::Boxed convolution_like(at::ArrayRef<c10::IValue> given) {
  return [stride = given[3].toIntVector(), padding = given[4].toIntVector(),
          dilation = given[5].toIntVector(), transposed = given[6].toBool(), extra = given[7].toIntVector(),
          groups = given[8].toInt()](torch::jit::Stack* stack) {
    const c10::IValue* x = &*(stack->end() - 3);
    at::Tensor y = at::convolution(x[0].toTensor(), x[1].toTensor(), x[2].toOptional<at::Tensor>(), stride,
                                   padding, dilation, transposed, extra, groups);
    torch::jit::drop(*stack, 3);
    stack->emplace_back(std::move(y));
  };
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
    if (const auto name = call.operator_name(); name && active && active->enter()) {
      // An offset into a storage holds only for this call's tensor.
      if (name->name == "aten::as_strided" && !call.inputs().back().isNone())
        return active->give_up(), nullptr;
      if (*name == c10::OperatorName{"aten::convolution", ""})
        return active->add_step(convolution_like(call.inputs()), call.inputs().slice(0, 3)), nullptr;
      const c10::OperatorHandle op = *c10::Dispatcher::singleton().findSchema(*name);
      active->add_step([op](torch::jit::Stack* stack) { op.callBoxed(stack); }, call.inputs(),
                       op.schema().hasAnyAliasInfo());
    }
    return nullptr;
  }

  static void on_end(const at::RecordFunction& call, at::ObserverContext*) {
    if (call.operator_name() && active) active->leave(call.outputs());
  }

  // Whether the step that begins is to be kept.
  bool enter() { return depth_++ == 0 && replay; }

  void add_step(Replay::Boxed run, at::ArrayRef<c10::IValue> arguments, bool aliases = false) {
    if (at::GradMode::is_enabled() != grad_mode_) return give_up();  // it is inside an autograd.Function
    const auto values = without_tensors(arguments);
    if (replay) replay->steps_.push_back({std::move(run), values, excluded_keys() - excluded_, aliases});
  }

  void leave(at::ArrayRef<c10::IValue> results) {
    if (--depth_ > 0 || !replay) return;
    // Through a result that is no tensor, values could steer the function.
    const auto holds_tensors = [](const c10::IValue& x) { return x.isTensor() || x.isTensorList(); };
    if (replay->steps_.size() > kMaxSteps || !std::all_of(results.begin(), results.end(), holds_tensors))
      return give_up();
    add_slots(results, slots_);
  }

  void finish(at::ArrayRef<c10::IValue> results) {
    if (!replay || replay->steps_.empty() || depth_ > 0) return give_up();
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
  const bool grad_mode_ = at::GradMode::is_enabled();
  const c10::DispatchKeySet excluded_ = excluded_keys();
};

void Replay::as_one_step(torch::jit::Stack* stack, const Boxed& function) {
  Recorder* const recorder = Recorder::active;
  if (recorder && recorder->enter()) recorder->add_step(function, *stack);
  function(stack);  // if it throws, a recording never finishes
  if (recorder) recorder->leave(*stack);
}

std::unique_ptr<Replay> Replay::record(at::ArrayRef<c10::IValue> arguments,
                                       c10::function_ref<at::ArrayRef<c10::IValue>()> function) {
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
  recorder.finish(function());
  return std::move(recorder.replay);
}

void Replay::Values::push(const Slots& slots, torch::jit::Stack* stack) const {
  const size_t first = stack->size();
  stack->insert(stack->end(), constants.begin(), constants.end());
  for (const auto& [position, slot] : tensors) (*stack)[first + position] = slots[slot];
}

void Replay::run(torch::jit::Stack* stack, bool needs_grad) const {
  Slots slots;
  add_slots(torch::jit::last(*stack, argument_count_), slots);
  torch::jit::drop(*stack, argument_count_);
  const size_t below = stack->size();
  for (const Step& step : steps_) {
    step.arguments.push(slots, stack);
    const c10::impl::ExcludeDispatchKeyGuard as_recorded(
        needs_grad ? step.excluded
                   : step.excluded | (step.aliases ? c10::autograd_dispatch_keyset
                                                   : c10::autograd_dispatch_keyset_with_ADInplaceOrView));
    step.run(stack);
    add_slots(torch::jit::last(*stack, stack->size() - below), slots);
    stack->resize(below);
  }
  results_.push(slots, stack);
}

}  // namespace repro::binding
