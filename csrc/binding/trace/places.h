// Remembers what `Places` in repro/trace/places.py has answered, so that most calls need no Python.
#pragma once

#include <c10/util/hash.h>
#include <pybind11/pybind11.h>

#include <unordered_map>

namespace repro::binding::trace {

// Calls a method in Python, through a function that Dynamo leaves alone. `start_tap` sets that.
inline pybind11::handle call_uncompiled;

template <class... Args>
pybind11::object ask(const pybind11::handle& object, const char* method, Args&&... args) {
  return call_uncompiled(object.attr(method), std::forward<Args>(args)...);
}

struct Place {
  int64_t number = -1, step = 0;  // Python knows a place by its number
  bool is_forward = false, is_backward = false, is_update = false;
};

// It is used with the GIL held.
class Places {
 public:
  explicit Places(pybind11::object places) : python_(std::move(places)) {}

  const Place& of_this_call();

 private:
  // The innermost module on Python's stack, and where the innermost function that is the user's has got to.
  struct Spot {
    pybind11::object module;
    PyCodeObject* code = nullptr;
    int instruction = 0;
  };
  using Key = std::tuple<PyObject*, PyCodeObject*, int>;
  struct Known {
    int64_t number;
    pybind11::weakref module;
  };
  struct Code {
    pybind11::object code;  // so that no other gets its address
    bool is_module_call, is_users, is_special;
  };

  std::optional<Spot> spot_on_stack();
  const Code& learn(PyCodeObject* code);
  bool ask_python();

  const pybind11::object python_;
  std::unordered_map<Key, Known, c10::hash<Key>> known_;
  std::unordered_map<PyCodeObject*, Code> codes_;
  std::vector<std::pair<uint64_t, int64_t>> nodes_;   // the autograd nodes, with places, that Python lacks
  std::tuple<const void*, uint64_t, int> last_node_;  // with its number and its backward pass
  Place last_;
};

}  // namespace repro::binding::trace
