// How a binding file adds functions to the Python module: const Exports exports([](py::module_& m) { ... });
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>  // lets those functions take tensors

namespace repro::binding {

struct Exports {
  explicit Exports(void (*define)(py::module_&));
};

// Defines OP_kernel and OP_refusal, which take the arguments of the op. Tensors that are not on a GPU get the
// plan for an H100.
template <class Plan, class... Args>
void define_plan_queries(py::module_& m, const std::string& op, Plan (*plan_for)(Args...)) {
  m.def((op + "_kernel").c_str(),
        [=](Args... args) {
          const Plan plan = plan_for(args...);
          return std::pair(plan.name, plan.workspace);
        },
        "The CUDA kernel that would run, and its workspace in bytes.");
  m.def((op + "_refusal").c_str(), [=](Args... args) { return plan_for(args...).refusal; },
        "Why that is no tensor-core kernel, or None if it is one.");
}

}  // namespace repro::binding
