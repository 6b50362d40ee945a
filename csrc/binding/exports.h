// How a binding file adds functions to the Python module: const Exports name([](py::module_& m) { ... });
// All binding files are compiled together, so even their private names must differ.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>  // lets those functions take tensors

namespace repro::binding {

struct Exports {
  explicit Exports(void (*define)(py::module_&));
};

}  // namespace repro::binding
