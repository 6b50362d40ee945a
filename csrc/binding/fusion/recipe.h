// How the calls of one kind are deferred. `Recipe` in repro/fusion/recipes.py describes the fields.
#pragma once

#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

#include "binding/fusion/tensor.h"

namespace repro::binding::fusion {

// One tensor of a call: a deferred one, a plain one, or a Python number in the place of one.
struct Operand {
  at::Tensor tensor;
  std::shared_ptr<Buffer> buffer;

  Pattern pattern() const {
    return buffer && buffer->value() && !tensor.storage_offset() ? buffer->value()->pattern : Pattern();
  }
  bool is_number() const { return tensor.unsafeGetTensorImpl()->is_wrapped_number() && tensor.is_cpu(); }
};
using Operands = c10::SmallVector<Operand, 6>;

class Recipe {
 public:
  explicit Recipe(const pybind11::handle& recipe);

  const bool covers_backward;

  // Whether it can take this call of its kind, and gains by that.
  bool takes(const Operands& operands, int64_t least_bytes) const;

  // Runs the operator with these arguments changed, and returns its results. It is called with no Lock.
  using Changes = std::vector<std::pair<size_t, c10::IValue>>;
  using Operator = c10::function_ref<torch::jit::Stack(const Changes&)>;

  // Gives up the lock while `op` runs.
  torch::jit::Stack run(const Operands& operands, c10::Stream stream, int64_t least_bytes,
                        std::string_view name, Operator op, std::optional<Lock>& lock) const;

 private:
  struct View {
    int64_t slot;  // -1 for no tensor
    Geometry geometry;
  };

  // The fields that its kind in Python lacks are empty.
  struct Step {
    std::shared_ptr<const Node> node;
    std::vector<int64_t> slots, destinations;
    std::vector<std::pair<int64_t, double>> numbers;
    std::vector<std::pair<size_t, View>> tensors;  // these two are its changes
    Changes constants;
    std::vector<std::vector<int64_t>> strides;
  };

  static View view_from(const pybind11::handle& view);

  std::vector<Step> steps_;
  std::vector<View> results_;
  bool in_place_, needs_pending_;
  double largest_number_;
};

// A result of torch's kernel, which nobody else has seen. `strides` are those that users are to see.
ValuePtr adopt(const at::Tensor& result, at::IntArrayRef strides, c10::Stream stream);

}  // namespace repro::binding::fusion
