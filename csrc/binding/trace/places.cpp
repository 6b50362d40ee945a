#include "binding/trace/places.h"

#include <ATen/SequenceNumber.h>
#include <frameobject.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "binding/python.h"

namespace repro::binding::trace {
namespace {

constexpr size_t kMaxKnown = 1 << 16, kMaxNodes = 1 << 12;

py::object owned(void* object) { return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object)); }

int instruction_of(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti;
#endif
}

py::object self_of(const py::object& frame) {
  static const py::handle name = PyUnicode_InternFromString("self");
#if PY_VERSION_HEX >= 0x030C0000
  const py::object self = owned(PyFrame_GetVar(reinterpret_cast<PyFrameObject*>(frame.ptr()), name.ptr()));
  if (!self) throw py::error_already_set();
  return self;
#else
  static const py::handle variables = PyUnicode_InternFromString("f_locals");
  return frame.attr(variables)[name];
#endif
}

}  // namespace

const Places::Code& Places::learn(PyCodeObject* code) {
  if (const auto found = codes_.find(code); found != codes_.end()) return found->second;
  const auto object = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(code));
  const auto [is_module_call, is_users, is_special] =
      ask(python_, "kind_of_code", object).cast<std::tuple<bool, bool, bool>>();
  return codes_.emplace(code, Code{object, is_module_call, is_users, is_special}).first->second;
}

// Null in an optimizer or a gradient scaler.
std::optional<Places::Spot> Places::spot_on_stack() {
  Spot spot;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* own = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const py::object object = owned(PyFrame_GetCode(own));
    auto* code = reinterpret_cast<PyCodeObject*>(object.ptr());
    const Code& kind = learn(code);
    if (!spot.module && kind.is_special) return std::nullopt;
    if (!spot.module && kind.is_module_call) spot.module = self_of(frame);
    if (!spot.code && kind.is_users) spot.code = code, spot.instruction = instruction_of(own);
    if (spot.module && spot.code) break;
    frame = owned(PyFrame_GetBack(own));
  }
  return spot;
}

// Returns whether the answer holds for all later forward calls from this spot.
bool Places::ask_python() {
  const py::tuple answer = ask(python_, "answer", std::exchange(nodes_, {}), last_.number);
  const auto [number, step, phase, lasts] = answer.cast<std::tuple<int64_t, int64_t, std::string, bool>>();
  last_ = {number, step, phase == "forward", phase == "backward", phase == "update"};
  return lasts;
}

const Place& Places::of_this_call() {
  if (const auto node = torch::autograd::get_current_node()) {
    const decltype(last_node_) now{node.get(), node->sequence_nr(),
                                   torch::autograd::get_current_graph_task_id()};
    if (std::exchange(last_node_, now) != now || !last_.is_backward || at::GradMode::is_enabled())
      ask_python();
    return last_;
  }
  if (codes_.size() >= kMaxKnown || known_.size() >= kMaxKnown) codes_.clear(), known_.clear();
  const std::optional<Spot> spot = spot_on_stack();
  const Key key = spot ? Key{spot->module.ptr(), spot->code, spot->instruction} : Key();
  const auto found = spot && last_.is_forward && nodes_.size() < kMaxNodes ? known_.find(key) : known_.end();
  if (found != known_.end() && (!spot->module || found->second.module().is(spot->module))) {
    last_.number = found->second.number;
    const uint64_t node = at::sequence_number::peek() - 1;
    if (may_be_recorded() && node != UINT64_MAX && (nodes_.empty() || nodes_.back().first != node))
      nodes_.emplace_back(node, last_.number);
  } else if (ask_python() && spot) {
    known_.insert_or_assign(key,
                            Known{last_.number, spot->module ? py::weakref(spot->module) : py::weakref()});
  }
  return last_;
}

}  // namespace repro::binding::trace
