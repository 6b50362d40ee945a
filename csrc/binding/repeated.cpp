#include "binding/repeated.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "binding/exports.h"
#include "binding/fusion/tensor.h"

namespace repro::binding {
namespace {

constexpr size_t kMaxRepeatedKinds = 4096;  // of one function

// It changes whenever a function may answer a kind of call otherwise. It is odd while nothing is replayed.
std::atomic<uint64_t> replays_epoch = 1;
py::handle run_once;  // `_run_once` of replays.py

// The kind of a call of a function: its arguments, and all of the thread's state that steers it.
class FunctionCall {
 public:
  Kind kind{0, true};
  bool is_plain;  // nothing traces, wraps or overrides it
  bool needs_grad = false, may_be_deferred = false;

  FunctionCall() {
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    is_plain = replays_epoch.load(std::memory_order_acquire) % 2 == 0 &&
               (keys.included_ - c10::default_included_set).empty() &&
               !at::impl::torch_function_mode_enabled();
    kind.push(keys.included_.raw_repr()), kind.push(keys.excluded_.raw_repr());
    if (keys.excluded_.isSupersetOf(c10::autocast_dispatch_keyset)) return;
    for (const at::DeviceType device : {at::kCPU, at::kCUDA})
      kind.push(static_cast<int64_t>(at::autocast::get_autocast_dtype(device)));
  }

  void add(const at::Tensor& x) {
    is_plain = is_plain && is_dense(x) && (x.is_cuda() || x.is_cpu()) && !at::isTensorSubclassLike(x) &&
               !has_names(x) && !x._fw_grad(0).defined();
    if (!is_plain) return;
    kind.push(x.key_set().raw_repr());
    kind.add(x);
    needs_grad |= x.requires_grad() && at::GradMode::is_enabled();
    may_be_deferred |= fusion::may_be_deferred(x);
  }

  // Its tensors are added to `tensors`. No list that holds one is plain.
  void add(PyObject* value, torch::jit::Stack* tensors) {
    kind.push(reinterpret_cast<intptr_t>(Py_TYPE(value)));
    if (tensors && THPVariable_CheckExact(value)) {
      add(THPVariable_Unpack(value));
      tensors->emplace_back(THPVariable_Unpack(value));
    } else if (PyLong_CheckExact(value) || PyBool_Check(value)) {
      int overflows;
      kind.push(PyLong_AsLongLongAndOverflow(value, &overflows));
      is_plain &= !overflows;
    } else if (PyFloat_CheckExact(value)) {
      kind.push(c10::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value)));
    } else if (PyUnicode_CheckExact(value)) {
      kind.push(PyObject_Hash(value));
    } else if ((PyTuple_Check(value) || PyList_CheckExact(value)) && tensors) {
      kind.push(PySequence_Fast_GET_SIZE(value));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i)
        add(PySequence_Fast_GET_ITEM(value, i), nullptr);
    } else {
      is_plain &= value == Py_None;
    }
  }
};

torch::jit::Stack tensors_in(py::handle result) {
  if (THPVariable_Check(result.ptr())) return {THPVariable_Unpack(result.ptr())};
  torch::jit::Stack tensors;
  for (const py::handle item : result)
    tensors.emplace_back(item.is_none() ? at::Tensor() : item.cast<at::Tensor>());
  return tensors;
}

// pybind11's own dispatch would add a few percent to a small call.
PyObject* call_repeated(PyObject* self, PyObject* const* both, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_Check(both[0]) && PyDict_Check(both[1]),
                   "expected a tuple of arguments and a dict of keywords");
  return static_cast<Repeated*>(PyCapsule_GetPointer(self, nullptr))->call(both[0], both[1]);
  END_HANDLE_TH_ERRORS
}

const Exports repeated_exports([](py::module_& m) {
  m.def(
      "repeated",
      [](py::object function) {
        static PyMethodDef method{"repeated", reinterpret_cast<PyCFunction>(&call_repeated), METH_FASTCALL};
        const py::capsule self(new Repeated(std::move(function)));  // never destroyed
        return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
      },
      "The function, which then takes its arguments as a tuple and a dict.");
  m.def(
      "renew_replays",
      [](py::handle run, py::handle overrides) {
        if (!run_once) run_once = run.inc_ref();
        replays_epoch = (replays_epoch | 1) + 1 + (py::len(overrides) > 0);
      },
      "Forgets the replays of all functions. There are no new ones if any override is open.");
});

}  // namespace

Repeated::~Repeated() {
  if (!Py_IsInitialized()) return;
  const py::gil_scoped_acquire gil;
  function_.dec_ref();
}

// A kind is recorded at its second call. Where that fails, as before it is tuned, it is tried ever more
// rarely.
Repeated::Found Repeated::find(const Kind& kind) {
  std::optional<decltype(known_)> forgotten;  // freed after the mutex, since that may need the GIL
  const std::lock_guard lock(mutex_);
  const uint64_t epoch = replays_epoch;
  if (std::exchange(epoch_, epoch) != epoch || known_.size() > kMaxRepeatedKinds)
    forgotten.emplace().swap(known_);
  Known& known = known_[kind.hash()];
  if (known.calls++ == 0) known.words = kind.words();
  if (known.words != kind.words()) return {};
  return {known.replay, known.calls > 1 && (known.calls & (known.calls - 1)) == 0};
}

py::object Repeated::record(const Kind& kind, at::ArrayRef<c10::IValue> values, py::handle args,
                            py::handle kwargs) {
  const uint64_t epoch = replays_epoch;
  py::tuple answer;
  torch::jit::Stack results;
  std::shared_ptr<const Replay> replay = Replay::record(values, [&] {
    answer = run_once(function_, args, kwargs);
    return at::ArrayRef<c10::IValue>(results = tensors_in(answer[0]));
  });
  if (answer[1].cast<bool>()) {
    const std::lock_guard lock(mutex_);
    const auto found = known_.find(kind.hash());
    if (epoch == epoch_ && found != known_.end() && found->second.words == kind.words())
      found->second.replay.swap(replay);
  }
  return answer[0];
}

PyObject* Repeated::call(PyObject* args, PyObject* kwargs) {
  FunctionCall call;
  torch::jit::Stack stack;
  stack.reserve(16);
  call.kind.push(PyTuple_GET_SIZE(args));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); ++i) call.add(PyTuple_GET_ITEM(args, i), &stack);
  PyObject *name, *value;
  for (Py_ssize_t at = 0; PyDict_Next(kwargs, &at, &name, &value);)
    call.add(name, nullptr), call.add(value, &stack);
  const Found found = call.is_plain ? find(call.kind) : Found();
  if (!found.replay) {
    if (found.records && !call.may_be_deferred) return record(call.kind, stack, args, kwargs).release().ptr();
    return PyObject_Call(function_.ptr(), args, kwargs);
  }
  {
    const py::gil_scoped_release no_gil;
    found.replay->run(&stack, call.needs_grad);
  }
  return THPVariable_Wrap(std::move(stack.back()).toTensor());
}

void Repeated::call(torch::jit::Stack* stack) {
  FunctionCall call;
  for (const c10::IValue& each : *stack)
    each.isTensor() ? call.add(each.toTensor()) : call.kind.add_value(each, false);
  const Found found = call.is_plain ? find(call.kind) : Found();
  if (found.replay) return found.replay->run(stack, call.needs_grad);
  const py::gil_scoped_acquire gil;
  py::tuple args(stack->size());
  for (size_t i = 0; i < stack->size(); ++i) args[i] = torch::jit::toPyObject((*stack)[i]);
  const bool records = found.records && !call.may_be_deferred;
  *stack = tensors_in(records ? record(call.kind, *stack, args, py::dict()) : function_(*args));
}

}  // namespace repro::binding
