// A Python function of ours whose calls are replayed in C++, once their kind has been met.
// repro/runtime/replays.py says which functions may be used so.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <mutex>
#include <unordered_map>

#include "binding/kinds.h"
#include "binding/replay.h"

namespace repro::binding {

class Repeated {
 public:
  explicit Repeated(py::object function) : function_(function.release()) {}
  ~Repeated();  // on any thread

  // For a call from Python, with the GIL held. The function gives one tensor.
  PyObject* call(PyObject* args, PyObject* kwargs);

  // For one from C++, with tensors and flags. The function gives a tensor, or a sequence of tensors and
  // Nones.
  void call(torch::jit::Stack* stack);

 private:
  struct Known {
    Kind::Words words;
    uint64_t calls = 0;
    std::shared_ptr<const Replay> replay;
  };
  struct Found {
    std::shared_ptr<const Replay> replay;
    bool records = false;
  };

  Found find(const Kind& kind);
  py::object record(const Kind& kind, at::ArrayRef<c10::IValue> values, py::handle args, py::handle kwargs);

  const py::handle function_;
  std::mutex mutex_;
  uint64_t epoch_ = 0;
  std::unordered_map<uint64_t, Known> known_;  // by the hash of the kind
};

}  // namespace repro::binding
