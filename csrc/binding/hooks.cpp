// The guard's hook in torch's dispatcher, just above the CPU and CUDA kernels. The first call of each kind
// goes to Python (repro/intercept/hooks.py), which may send later ones straight to torch or to a shortcut.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/ops/_convolution_ops.h>
#include <ATen/ops/cudnn_convolution_ops.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/library.h>
#include <torch/version.h>

#include <map>
#include <shared_mutex>
#include <unordered_map>

#include "binding/exports.h"
#include "binding/ops.h"
#include "binding/recorded.h"

namespace repro::binding {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using torch::jit::Stack;

constexpr DispatchKeySet kBelowHooks(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
constexpr size_t kMaxKinds = 1 << 15;
constexpr int64_t kAlignment = 16;

// A Python function that runs one kind of call. Any thread may drop the last reference.
using Shortcut = std::shared_ptr<py::object>;

Shortcut shortcut_to(py::object function) {
  return {new py::object(std::move(function)), [](py::object* kept) {
            const py::gil_scoped_acquire gil;
            delete kept;
          }};
}

// What to do with the later calls of one kind.
struct Settled {
  Shortcut shortcut;     // a null one goes straight to torch
  bool covers_backward;  // their autograd nodes stay guarded after the guard is removed
};

// What Python wants to see. It is replaced as a whole, so an answer for old watchers never outlives them.
struct Interest {
  py::handle on_call, on_large, cover;
  bool watched = false;     // a guard or an audit is on
  bool every_kind = false;  // also of the operators that are not in the table
  // The span from which a tensor is large: by default, and for each override by its address.
  int64_t limit = 0;
  std::map<intptr_t, int64_t> limits;
  // The autograd nodes that removed guards still cover: a thread, and a range of its sequence numbers.
  std::vector<std::array<uint64_t, 3>> spans;

  std::shared_mutex mutex;
  std::unordered_map<std::string, Settled> settled;  // by kind of call

  // A digest of the spans that hold the node which this thread is running, or 0 if none does.
  uint64_t spans_of_current_node() const {
    const auto node = spans.empty() ? nullptr : torch::autograd::get_current_node();
    uint64_t digest = 0;
    for (size_t i = 0; node && i < spans.size(); ++i) {
      const auto [thread, start, stop] = spans[i];
      if (thread == node->thread_id() && start <= node->sequence_nr() && node->sequence_nr() < stop)
        digest = digest * 1000003 + i + 1;
    }
    return digest;
  }

  // The address of this thread's override (repro/runtime/settings.py), or 0, and the limit under it.
  std::pair<intptr_t, int64_t> override_here() const {
    using Objects = at::impl::ThreadLocalPythonObjects;
    static const std::string key = "repro.override";
    if (limits.empty() || !Objects::contains(key)) return {0, limit};
    const auto& object = Objects::get(key);
    const auto found = limits.find(reinterpret_cast<intptr_t>(object->ptr(&object->pyinterpreter())));
    if (found == limits.end()) return {0, limit};
    return *found;
  }
};

// Keeps a shortcut's own calls from the hooks, autocast and __torch_function__, however the shortcut ends.
class Unseen {
 public:
  Unseen() { Functions::set_disabled_state(at::impl::ALL_DISABLED); }
  ~Unseen() { Functions::set_disabled_state(before_); }

 private:
  using Functions = at::impl::PythonTorchFunctionTLS;
  const at::impl::TorchFunctionDisabledState before_ = Functions::get_disabled_state();
  const at::AutoGradMode grad_mode_{at::GradMode::is_enabled()};
  const c10::impl::ExcludeDispatchKeyGuard bypass_{c10::autocast_dispatch_keyset.add(kBypass)};
};

auto& interest = *new std::shared_ptr<Interest>(new Interest);  // never destroyed: threads outlive exit()

int64_t float32_settings() {
  const at::Context& context = at::globalContext();
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 8
  return 8 * context.allowTF32CuDNN() + context.allowTF32CuBLAS();
#elif TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 9
  return 8 * (context.float32Precision("cuda", "conv") == "tf32") +
         (context.float32Precision("cuda", "matmul") == "tf32");
#else
  return 8 * static_cast<int>(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV)) +
         static_cast<int>(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL));
#endif
}

// The bytes that tell one kind of call from another.
class Kind {
 public:
  explicit Kind(bool exact_scalars) : exact_scalars_(exact_scalars) {}

  void add(int64_t number) { words_.push_back(number); }

  void add_argument(const IValue& value, bool is_scalar) {
    if (value.isTensor()) return add_tensor(value.toTensor());
    if (value.isList()) {
      add(value.toListRef().size());
      for (const IValue& item : value.toListRef()) add_argument(item, is_scalar);
    } else if (value.isDouble() || (is_scalar && value.isInt())) {
      // A learning rate changes with every step, and is no new kind of call.
      const double number = value.toScalar().toDouble();
      add(exact_scalars_ ? std::hash<double>()(number) : (number == 0) + 2 * (number == 1));
    } else if (value.isInt() || value.isBool()) {
      add(value.toScalar().toLong());
    } else {
      add(value.isString() ? std::hash<std::string>()(value.toStringRef()) : INT64_MIN + value.isNone());
    }
  }

  // Ends the kind with the global settings that steer torch's choice of kernel.
  const std::string& finish() {
    const at::Context& context = at::globalContext();
    add(context.userEnabledCuDNN() | context.benchmarkCuDNN() << 1 | context.deterministicCuDNN() << 2 |
        context.deterministicAlgorithms() << 3 | context.allowFP16AccumulationCuBLAS() << 4 |
        at::GradMode::is_enabled() << 5);
    if (has_float32_) add(float32_settings());
    thread_local std::string bytes;
    return bytes.assign(reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t));
  }

 private:
  void add_tensor(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested()) return add(INT64_MIN);
    has_float32_ |= tensor.scalar_type() == at::kFloat;
    add(tensor.dim() | static_cast<int64_t>(tensor.scalar_type()) << 16 | (tensor.get_device() + 1) << 24 |
        tensor.storage_offset() % kAlignment << 40 | int64_t{tensor.requires_grad()} << 48 |
        int64_t{tensor.unsafeGetTensorImpl()->is_wrapped_number()} << 49);
    words_.append(tensor.sizes().begin(), tensor.sizes().end());
    words_.append(tensor.strides().begin(), tensor.strides().end());
  }

  c10::SmallVector<int64_t, 96> words_;
  const bool exact_scalars_;
  bool has_float32_ = false;
};

bool is_large(const IValue& value, int64_t limit) {
  if (value.isList()) {
    const auto items = value.toListRef();
    return std::any_of(items.begin(), items.end(), [&](const IValue& item) { return is_large(item, limit); });
  }
  if (!value.isTensor()) return false;
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested()) return false;
  int64_t span = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) span += (tensor.sizes()[d] - 1) * tensor.strides()[d];
  return tensor.numel() > 0 && std::max(span, tensor.numel()) >= limit;
}

py::object to_python(const IValue& value, const c10::Argument& argument) {
  c10::TypePtr type = argument.real_type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  if (value.isInt() && type->kind() == c10::ScalarTypeType::Kind) return py::cast(value.toScalarType());
  return torch::jit::toPyObject(value);
}

py::tuple to_python(at::ArrayRef<IValue> arguments, const c10::FunctionSchema& schema) {
  py::tuple values(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) values[i] = to_python(arguments[i], schema.arguments()[i]);
  return values;
}

void push_results(const py::object& result, const c10::FunctionSchema& schema, Stack* stack) {
  const auto& returns = schema.returns();
  for (size_t i = 0; i < returns.size(); ++i)
    stack->push_back(
        torch::jit::toIValue(returns.size() == 1 ? result : result[py::int_(i)], returns[i].type()));
}

class Hook {
 public:
  Hook(std::string name, bool in_table) : name_(std::move(name)), in_table_(in_table) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    keys = keys & kBelowHooks;
    const DispatchKey backend = keys.highestPriorityTypeId();
    if ((backend != DispatchKey::CPU && backend != DispatchKey::CUDA) ||
        c10::impl::tls_is_dispatch_key_excluded(kBypass) || at::in_parallel_region()) {
      return op.redispatchBoxed(keys, stack);
    }
    const std::shared_ptr<Interest> wanted = std::atomic_load(&interest);
    const uint64_t spans = wanted->spans_of_current_node();
    if (!wanted->watched && !spans) return op.redispatchBoxed(keys, stack);

    const auto& schema = op.schema();
    const std::pair<intptr_t, int64_t> override = wanted->override_here();
    if (!in_table_ && !wanted->every_kind && !spans) {
      const auto report_if_large = [&](size_t count) {
        for (const IValue& value : torch::jit::last(*stack, count)) {
          if (!is_large(value, override.second)) continue;
          const py::gil_scoped_acquire gil;
          return void(wanted->on_large(name_, backend == DispatchKey::CUDA));
        }
      };
      report_if_large(schema.arguments().size());
      op.redispatchBoxed(keys, stack);
      return report_if_large(schema.returns().size());
    }

    Kind kind(in_table_);
    kind.add(reinterpret_cast<intptr_t>(this));
    kind.add(spans);
    kind.add(override.first);
    const auto arguments = torch::jit::last(*stack, schema.arguments().size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      // A Python number in the place of a tensor arrives wrapped, and its value is not in the kind either.
      kind.add_argument(arguments[i], !in_table_ && takes_scalars(schema.arguments()[i]));
    }
    const std::string& bytes = kind.finish();
    std::shared_lock reading(wanted->mutex);
    if (const auto found = wanted->settled.find(bytes); found != wanted->settled.end()) {
      const auto [shortcut, covers_backward] = found->second;
      reading.unlock();
      if (covers_backward) cover(*wanted, arguments, schema, spans != 0);
      return shortcut ? take(*shortcut, schema, stack) : run(op, keys, stack);
    }
    reading.unlock();
    std::string kept = bytes;  // the calls that Python makes reuse that buffer
    const std::optional<Settled> later = ask_python(*wanted, op, keys, stack);
    if (!later) return;
    decltype(wanted->settled) forgotten;  // freed after the lock, since that takes the GIL
    const std::unique_lock writing(wanted->mutex);
    if (wanted->settled.size() >= kMaxKinds) forgotten.swap(wanted->settled);
    wanted->settled.try_emplace(std::move(kept), *later);
  }

 private:
  static bool takes_scalars(const c10::Argument& argument) {
    const auto inner = argument.type()->containedTypes();  // of an optional or a list
    return (inner.empty() ? argument.type() : inner[0])->kind() == c10::NumberType::Kind;
  }

  // Sees to it that the call's backward pass stays guarded. The usual call needs no Python for that.
  static void cover(const Interest& wanted, at::ArrayRef<IValue> arguments, const c10::FunctionSchema& schema,
                    bool guard_is_removed) {
    thread_local uint64_t covered_function = UINT64_MAX;  // as the sequence number stood
    if (at::GradMode::is_enabled()) {
      if (!guard_is_removed) return recorded().add(arguments);
    } else if (!is_in_function_forward() || covered_function == at::sequence_number::peek()) {
      return;
    }
    const py::gil_scoped_acquire gil;
    wanted.cover(to_python(arguments, schema));
    if (!at::GradMode::is_enabled()) covered_function = at::sequence_number::peek();
  }

  // The calls that torch's kernel makes on behalf of an operation of the table are not the model's.
  void run(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) const {
    const c10::impl::ExcludeDispatchKeyGuard bypass(in_table_ ? DispatchKeySet(kBypass) : DispatchKeySet());
    op.redispatchBoxed(keys, stack);
  }

  static void take(const py::object& shortcut, const c10::FunctionSchema& schema, Stack* stack) {
    const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
    const Unseen unseen;
    const py::gil_scoped_acquire gil;
    push_results(shortcut(to_python(arguments, schema)), schema, stack);
  }

  // Leaves the results on the stack. Returns what to do with later calls of this kind, if that is settled.
  std::optional<Settled> ask_python(const Interest& wanted, const c10::OperatorHandle& op,
                                    DispatchKeySet keys, Stack* stack) {
    const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    Stack results;
    std::exception_ptr failure;  // of torch's kernel, to be raised again as it was

    const py::gil_scoped_acquire gil;
    py::object from_torch;
    const py::cpp_function original([&] {
      try {
        const py::gil_scoped_release no_gil;
        results = arguments;
        run(op, keys, &results);
      } catch (...) {
        failure = std::current_exception();
        throw std::runtime_error("torch's kernel failed");
      }
      return from_torch = torch::jit::createPyObjectForStack(Stack(results));
    });
    py::tuple answer;
    try {
      answer = wanted.on_call(name_, to_python(arguments, op.schema()), original);
    } catch (const py::error_already_set& error) {
      if (failure && error.matches(PyExc_RuntimeError)) std::rethrow_exception(failure);
      throw;
    }
    const py::object result = answer[0];
    if (from_torch && result.is(from_torch)) {
      std::move(results.begin(), results.end(), std::back_inserter(*stack));
    } else {
      push_results(result, op.schema(), stack);
    }
    if (answer[1].is_none()) return std::nullopt;
    const py::object shortcut = answer[1].attr("shortcut");
    return Settled{shortcut.is_none() ? Shortcut() : shortcut_to(shortcut),
                   answer[1].attr("covers_backward").cast<bool>()};
  }

  const std::string name_;
  const bool in_table_;
};

// What the dispatcher owns. The hook itself is never freed, since a call may be inside it when it is removed.
class HookKernel final : public c10::OperatorKernel {
 public:
  HookKernel(const std::string& name, bool in_table) {
    static auto& all = *new std::map<std::pair<std::string, bool>, Hook>;
    hook_ = &all.try_emplace({name, in_table}, name, in_table).first->second;
  }

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    (*hook_)(op, keys, stack);
  }

 private:
  Hook* hook_;
};

// For an operator that is mostly called by another, whose hook has seen the call. It then passes without
// boxing its lists of integers, which costs microseconds.
template <class Op, class Result, class... Args>
torch::CppFunction inner_hook(std::unique_ptr<HookKernel> hook, Result (*)(Args...)) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
  const auto boxed = c10::BoxedKernel::makeFromFunctor(std::move(hook));
  return torch::CppFunction([=](DispatchKeySet keys, Args... args) -> Result {
    if (c10::impl::tls_is_dispatch_key_excluded(kBypass)) return Op::redispatch(keys & kBelowHooks, args...);
    return c10::impl::BoxedKernelWrapper<Result(Args...)>::call(boxed, op, keys, args...);
  });
}

torch::CppFunction hook_for(const std::string& name, bool in_table) {
  auto hook = std::make_unique<HookKernel>(name, in_table);
  using Any = at::_ops::_convolution;
  using Cudnn = at::_ops::cudnn_convolution;
  if (name == "aten::_convolution") return inner_hook<Any>(std::move(hook), &Any::call);
  if (name == "aten::cudnn_convolution") return inner_hook<Cudnn>(std::move(hook), &Cudnn::call);
  return torch::CppFunction::makeFromBoxedFunctor(std::move(hook));
}

// Hooks stay in the dispatcher for as long as Python holds this.
class Hooks {
 public:
  void add(const std::string& name, bool in_table) {
    const auto [entry, _] = libraries_.try_emplace(name.substr(0, name.find("::")), nullptr);
    if (!entry->second) {
      entry->second = std::make_unique<torch::Library>(torch::Library::IMPL, entry->first,
                                                       DispatchKey::BackendSelect, __FILE__, __LINE__);
    }
    entry->second->impl(name.c_str(), hook_for(name, in_table));
  }

  // `frames` is from sys._current_frames(). No Python code runs here, so no thread moves on after the test.
  bool remove_unless_moved(const py::dict& frames) {
    if (!frames.equal(py::module_::import("sys").attr("_current_frames")())) return false;
    libraries_.clear();
    return true;
  }

 private:
  std::unordered_map<std::string, std::unique_ptr<torch::Library>> libraries_;
};

const Exports hooks_exports([](py::module_& m) {
  py::class_<Hooks, std::shared_ptr<Hooks>>(m, "Hooks")
      .def(py::init())
      .def("add", &Hooks::add)
      .def("remove_unless_moved", &Hooks::remove_unless_moved);
  m.def(
      "watch",
      [](py::handle on_call, py::handle on_large, py::handle cover, bool watched, bool every_kind,
         int64_t limit, std::map<intptr_t, int64_t> limits, std::vector<std::array<uint64_t, 3>> spans) {
        std::shared_ptr<Interest> next(new Interest{on_call, on_large, cover, watched, every_kind, limit,
                                                    std::move(limits), std::move(spans)});
        std::atomic_store(&interest, std::move(next));
      },
      "Says what the hooks hand to Python from now on, and forgets the settled kinds. The three functions "
      "must live as long as the process.");
  m.def(
      "take_recorded", [](py::list into) { recorded().move_to(into); },
      "Appends (thread, first, last, anchor) for the calls that were to be covered, and forgets them.");
  m.def("this_thread", &at::RecordFunction::currentThreadId, "As autograd numbers the threads.");
  m.def(
      "thread_of_current_node", [] { return torch::autograd::get_current_node()->thread_id(); },
      "The thread that made the autograd node which this one is running.");
});

}  // namespace
}  // namespace repro::binding
