#include "binding/fusion/calls.h"

#include <torch/csrc/jit/python/pybind_utils.h>

#include <unordered_map>
#include <unordered_set>

#include "binding/exports.h"
#include "binding/fusion/driver.h"
#include "binding/fusion/recipe.h"
#include "binding/launch.h"
#include "binding/ops.h"
#include "binding/python.h"

namespace repro::binding::fusion {
namespace {

using c10::IValue;
using torch::jit::Stack;

constexpr size_t kMaxRecipes = 1 << 14;

struct Known {
  Kind::Words words;
  std::shared_ptr<const Recipe> recipe;  // null if the kind runs at once
};

auto& with_recipes = *new std::unordered_set<c10::OperatorHandle>;
auto& recipes = *new std::unordered_map<uint64_t, Known>;  // by the hash of the kind
thread_local bool is_paused = false;
std::atomic<bool> is_stopped = false;

// Whether its memory is all there is to it: it has no pending negation, no names and no subclass's dispatch.
bool is_ordinary(const at::Tensor& x) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kSpecial({Key::Negative, Key::Conjugate, Key::ZeroTensor, Key::Python});
  return is_dense(x) && !x.key_set().has_any(kSpecial) && !x.is_quantized() && !has_names(x);
}

// Null if it is not deferred. A tensor that another stream has made is revealed.
std::shared_ptr<Buffer> usable_buffer_of(const at::Tensor& x) {
  const auto buffer = buffer_of(x);
  if (!buffer || (is_ordinary(x) && buffer->value()->stream == stream_on(x.device()))) return buffer;
  buffer->reveal(true, "a call on another stream");
  return buffer_of(x);
}

// Makes the arguments on the stack fit for any kernel, and runs it. torch's own operators keep no address,
// so what they only read is lent to them, and stays deferred.
void run_at_once(const c10::FunctionSchema& schema, Stack* stack, c10::function_ref<void()> at_once) {
  const std::string& name = schema.name();
  const bool is_torchs = name.rfind("aten::", 0) == 0;
  IValue* arguments = stack->data() + stack->size() - schema.arguments().size();
  c10::SmallVector<std::pair<std::shared_ptr<Buffer>, c10::Storage>, 4> lent;
  {
    const Lock lock;
    for (const bool lends :
         {false, true}) {  // a tensor that is read may share memory with one that is written
      for (size_t i = 0; i < schema.arguments().size(); ++i) {
        if (lends != (is_torchs && !schema.arguments()[i].alias_info())) continue;
        arguments[i] = with_tensors(arguments[i], [&](const at::Tensor& x) {
          const auto buffer = x.defined() ? usable_buffer_of(x) : nullptr;
          if (!buffer) return x;
          // A collective orders itself after all that its stream has so far.
          if (!lends)
            return buffer->reveal(!is_torchs && name.find("c10d") > name.find("::"), name), buffer_of(x), x;
          compute(buffer->value(), Order::kTorch, name);
          return plain_tensor(lent.emplace_back(buffer, buffer->value()->storage).second, Geometry::of(x),
                              &x);
        });
      }
    }
    release_memory(name);
  }
  const Inside inside;
  at_once();
  for (const auto& [buffer, storage] :
       lent) {  // a few operators return a view, and their schemas do not say so
    const auto is_view = [&storage = storage](const at::Tensor& x) {
      return x.unsafeGetTensorImpl()->unsafe_storage().is_alias_of(storage);
    };
    if (!any_tensor(torch::jit::last(*stack, schema.returns().size()), is_view)) continue;
    const Lock lock;
    buffer->reveal(true, name);
  }
}

// Turns the large new results on the stack into deferred tensors, so that the calls after it can wait.
void adopt_results(const c10::FunctionSchema& schema, Stack* stack, const Settings& settings,
                   c10::Stream stream) {
  IValue* results = stack->data() + stack->size() - schema.returns().size();
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    if (schema.returns()[i].alias_info() || !results[i].isTensor()) continue;
    const at::Tensor x = results[i].toTensor();
    if (!is_ordinary(x) || may_be_deferred(x) || x.device() != stream.device() || x.requires_grad()) continue;
    const bool is_float = x.scalar_type() == at::kFloat || c10::isReducedFloatingType(x.scalar_type());
    if (!is_float || static_cast<int64_t>(x.nbytes()) < settings.least_bytes || x.numel() >= settings.limit ||
        !x.is_non_overlapping_and_dense() || x.nbytes() != x.storage().nbytes() ||
        x.storage().use_count() > 1)
      continue;
    const Lock lock;
    results[i] = deferred_tensor(Buffer::make(adopt(x, x.strides(), stream)), Geometry::of(x));
  }
}

// The arguments, with a description in place of each tensor.
py::object described(const IValue& value, const c10::Argument& argument, const Operands& operands,
                     int64_t& slot) {
  if (value.isTensorList()) {
    py::list items;
    for (const IValue& item : value.toListRef()) items.append(described(item, argument, operands, slot));
    return items;
  }
  if (!value.isTensor()) return to_python(value, argument);
  const at::Tensor& x = value.toTensor();
  if (!x.defined()) return py::none();
  const Operand& operand = operands[slot];
  return python().describe(slot++, x.sizes().vec(), x.strides().vec(), x.scalar_type(), operand.is_number(),
                           at::IntArrayRef(operand.pattern()).vec());
}

std::shared_ptr<const Recipe> recipe_for(const c10::OperatorHandle& op, at::ArrayRef<IValue> arguments,
                                         const Operands& operands, c10::Device device,
                                         const Settings& settings) {
  Kind kind(0, true);
  kind.add_value(static_cast<int64_t>(std::hash<c10::OperatorHandle>()(op)), false);
  kind.add(at::IntArrayRef{settings.least_bytes, settings.limit});
  for (const IValue& each : arguments) {
    kind.add_value(each.isDevice() ? IValue(each.toDevice().str()) : each, true);
    kind.add_value(each.isInt() + 2 * each.isBool() + 4 * each.isDouble(), false);
  }
  for (const Operand& each : operands) kind.add(at::IntArrayRef(each.pattern()));
  const auto found = recipes.find(kind.hash());
  if (found != recipes.end() && found->second.words == kind.words()) return found->second.recipe;

  const Inside inside;
  const Unseen unseen;
  const py::gil_scoped_acquire gil;
  py::list values;
  int64_t slot = 0;
  for (size_t i = 0; i < arguments.size(); ++i)
    values.append(described(arguments[i], op.schema().arguments()[i], operands, slot));
  const py::object answer = python().recipe(c10::toString(op.operator_name()), values, device);
  if (recipes.size() >= kMaxRecipes) recipes.clear();
  Known known{kind.words(), answer.is_none() ? nullptr : std::make_shared<Recipe>(answer)};
  return recipes.insert_or_assign(kind.hash(), std::move(known)).first->second.recipe;
}

// Empty unless a recipe could take them, and one of them is pending, or deferred and large.
Operands operands_of(at::ArrayRef<IValue> arguments, c10::Device device, const Settings& settings) {
  Operands operands;
  bool gains = false;
  for (const IValue& argument : arguments) {
    if (argument.isComplexDouble()) return {};
    for (const IValue& each : argument.isList() ? argument.toListRef() : at::ArrayRef<IValue>(argument)) {
      if (!each.isTensor() || !each.toTensor().defined()) continue;
      const at::Tensor& x = each.toTensor();
      if (!is_ordinary(x) || x.is_complex() || extent(x) >= settings.limit) return {};
      const Operand& operand = operands.emplace_back(Operand{x, usable_buffer_of(x)});
      if (!operand.is_number() && x.device() != device) return {};
      gains |= operand.buffer &&
               (operand.buffer->value()->node || static_cast<int64_t>(x.nbytes()) >= settings.least_bytes);
    }
  }
  return gains ? operands : Operands();
}

bool defer(const c10::OperatorHandle& op, Stack* stack, const Settings& settings, c10::Stream stream,
           c10::function_ref<void()> at_once, c10::function_ref<void()> cover) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t count = schema.arguments().size();
  std::optional<Lock> lock(std::in_place);
  release_gradients();
  if (!with_recipes.count(op)) return false;
  const auto arguments = torch::jit::last(*stack, count);
  const Operands operands = operands_of(arguments, stream.device(), settings);
  const auto recipe =
      operands.empty() ? nullptr : recipe_for(op, arguments, operands, stream.device(), settings);
  const auto is_revealed = [](const Operand& each) { return each.buffer && !each.buffer->value(); };
  if (!recipe || std::any_of(operands.begin(), operands.end(), is_revealed) ||
      !recipe->takes(operands, settings.least_bytes))
    return false;
  if (recipe->covers_backward && cover) cover();
  const size_t below = stack->size() - count;
  const Stack given = arguments.vec();
  const auto changed = [&](const Recipe::Changes& changes) {
    stack->resize(below);
    stack->insert(stack->end(), given.begin(), given.end());
    for (const auto& [position, value] : changes) {
      IValue& argument = (*stack)[below + position];
      if (value.isTensor() && argument.isTensor() && argument.toTensor().requires_grad())
        value.toTensor().unsafeGetTensorImpl()->set_requires_grad(!value.toTensor().is_inference());
      argument = value;
    }
    run_at_once(schema, stack, at_once);
    return torch::jit::pop(*stack, schema.returns().size());
  };
  const Stack results = recipe->run(operands, stream, settings.least_bytes, schema.name(), changed, lock);
  stack->resize(below);
  stack->insert(stack->end(), results.begin(), results.end());
  return true;
}

const Exports fusion_exports([](py::module_& m) {
  m.def(
      "start_fusion",
      [](const std::vector<std::pair<std::string, std::string>>& operators, py::handle describe,
         py::handle recipe, py::handle plan, py::handle judge) {
        const Lock lock;
        for (const auto& [name, overload] : operators)
          with_recipes.insert(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()));
        python() = {plan.inc_ref(), describe.inc_ref(), recipe.inc_ref(), judge.inc_ref()};
        add_own_hooks();
      },
      "Names the operators that have recipes, and gives fusion the Python functions that it calls.");
  m.def(
      "wake_fusion",
      [](int64_t least_bytes, uint64_t checks) {
        least_bytes_anywhere = least_bytes, python().checks = checks;
      },
      "See `least_bytes_anywhere` and `Python::checks`.");
  m.def(
      "pause_fusion", [](bool paused) { return std::exchange(is_paused, paused); },
      "Sets whether this thread's calls run at once, and returns whether they did.");
  m.def("stop_fusion", [] { is_stopped = true; }, "From now on, every call runs at once.");
  m.def(
      "compute_pending",
      [](const std::string& reason, bool reveals, bool waits) {
        if (Inside::flag()) return;
        const Lock lock;
        release_gradients();
        reveals ? reveal_all(waits, reason) : compute_all(reason);
      },
      "Launches all pending work. With `reveals`, every deferred tensor also gets its storage.");
  m.def("take_fused", &take_counts, "See `take_counts`.");
  m.def(
      "is_pending",
      [](const at::Tensor& x) {
        const Lock lock;
        const auto buffer = buffer_of(x);
        return buffer && buffer->value()->node;
      },
      "Whether the tensor's kernel is still to be launched.");
  m.def(
      "run_recipe",
      [](const py::handle& recipe, const std::vector<at::Tensor>& tensors) {
        Operands operands;
        for (const at::Tensor& x : tensors) operands.push_back({x, nullptr});
        std::optional<Lock> lock(std::in_place);
        const auto no_operator = [](const Recipe::Changes&) { return Stack(); };
        return Recipe(recipe)
            .run(operands, stream_on(tensors[0].device()), INT64_MAX, "", no_operator, lock)[0]
            .toTensor();
      },
      "For the self-test: the result of a recipe that computes it, on plain tensors.");
});

}  // namespace

void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack,
          c10::function_ref<void()> at_once, c10::function_ref<void()> cover) {
  const c10::FunctionSchema& schema = op.schema();
  const auto settings = is_paused || is_stopped ? std::nullopt : settings_for(keys);
  std::optional<c10::Stream> stream;
  bool has_deferred = false;
  any_tensor(torch::jit::last(*stack, schema.arguments().size()), [&](const at::Tensor& x) {
    if (settings && !stream && (x.is_cuda() || (settings->on_cpu && x.is_cpu())))
      stream = stream_on(x.device());
    return has_deferred |= may_be_deferred(x), false;
  });
  if (stream && stream->device().is_cuda() && is_capturing(current_stream(stream->device_index())))
    stream.reset();
  if (!stream && !has_deferred) return at_once();
  if (stream && defer(op, stack, *settings, *stream, at_once, cover)) return;
  // The arguments stay alive, so that a result which shares memory with one is not taken for new.
  const Stack arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
  run_at_once(schema, stack, at_once);
  const auto is_an_argument = [&](const at::Tensor& y) {
    return any_tensor(at::ArrayRef<IValue>(arguments), [&](const at::Tensor& x) { return x.is_same(y); });
  };
  if (stream && schema.name().rfind("aten::", 0) == 0 &&
      !any_tensor(torch::jit::last(*stack, schema.returns().size()), is_an_argument))
    adopt_results(schema, stack, *settings, *stream);
}

}  // namespace repro::binding::fusion
