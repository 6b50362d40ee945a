#include "binding/fusion/recipe.h"

#include <ATen/ops/_local_scalar_dense_native.h>

#include <unordered_map>

#include "binding/exports.h"
#include "binding/kinds.h"

namespace repro::binding::fusion {
namespace {

constexpr size_t kMaxNodes = 1 << 16;
constexpr int64_t kAlwaysCopied = 1 << 16;  // in bytes

std::shared_ptr<const Node> node_from(const py::handle& step) {
  static auto& ids = *new std::unordered_map<std::string, int64_t>;
  static int64_t last_id = 0;
  if (ids.size() >= kMaxNodes) ids.clear();
  const auto pickled = step.attr("pickled").cast<std::string>();
  const py::object node = step.attr("node");
  const auto pattern = node.attr("pattern").cast<std::vector<int64_t>>();
  const int64_t id = ids.try_emplace(pickled, ++last_id).first->second;
  return std::make_shared<Node>(Node{id, pickled, node.attr("bytes").cast<int64_t>(),
                                     node.attr("itemsize").cast<int64_t>(), node.attr("reduces").cast<bool>(),
                                     Pattern(pattern.begin(), pattern.end())});
}

// None, a bool, or a list of bools or of integers.
c10::IValue constant_from(const py::handle& given) {
  if (given.is_none()) return {};
  if (py::isinstance<py::bool_>(given)) return given.cast<bool>();
  if (py::isinstance<py::bool_>(given[py::int_(0)])) return given.cast<std::vector<bool>>();
  return given.cast<std::vector<int64_t>>();
}

ValuePtr new_value(c10::Stream stream, int64_t bytes, int64_t itemsize) {
  return ValuePtr(new Value{stream, bytes, itemsize});
}

// Memory that others can write to. No pending value may still read it when the call returns.
ValuePtr borrow(const at::Tensor& x, c10::Stream stream) {
  int64_t span = x.numel() > 0;
  for (int64_t d = 0; span && d < x.dim(); ++d) span += (x.size(d) - 1) * x.stride(d);
  const ValuePtr value = new_value(stream, span * x.element_size(), x.element_size());
  value->storage = x.storage(), value->start = x.storage_offset() * x.element_size();
  return value;
}

double number_in(const at::Tensor& wrapped) {
  return at::native::_local_scalar_dense_cpu(wrapped).toDouble();
}

at::Tensor tensor_over(const Value& value, Geometry geometry) {
  geometry.offset += value.start / value.itemsize;
  return plain_tensor(value.storage, geometry);
}

}  // namespace

ValuePtr adopt(const at::Tensor& result, at::IntArrayRef strides, c10::Stream stream) {
  const bool is_whole = result.is_non_overlapping_and_dense() && result.nbytes() == result.storage().nbytes();
  const at::Tensor dense = is_whole ? result : result.clone();
  const ValuePtr value = new_value(stream, dense.nbytes(), dense.element_size());
  value->storage = dense.storage();
  bool differs = false;
  for (int64_t d = 0; d < dense.dim(); ++d) {
    if (dense.size(d) == 1) continue;
    value->layout.append({dense.size(d), strides[d], dense.stride(d)});
    differs |= strides[d] != dense.stride(d);
  }
  if (!differs) value->layout.clear();
  return value;
}

Recipe::View Recipe::view_from(const py::handle& view) {
  if (view.is_none()) return {-1, {}};
  const auto numbers = [&](const char* name) {
    const auto list = view.attr(name).cast<std::vector<int64_t>>();
    return c10::DimVector(list.begin(), list.end());
  };
  const auto dtype = py::module_::import("torch").attr(view.attr("dtype")).cast<at::ScalarType>();
  return {view.attr("slot").cast<int64_t>(), {numbers("shape"), numbers("strides"), 0, dtype}};
}

Recipe::Recipe(const py::handle& recipe)
    : covers_backward(recipe.attr("covers_backward").cast<bool>()),
      in_place_(recipe.attr("in_place").cast<bool>()),
      needs_pending_(recipe.attr("needs_pending").cast<bool>()),
      largest_number_(recipe.attr("largest_number").cast<double>()) {
  for (const py::handle each : recipe.attr("steps")) {
    const auto read = [&](const char* name, auto& into) {
      if (py::hasattr(each, name)) into = each.attr(name).cast<std::decay_t<decltype(into)>>();
    };
    Step& step = steps_.emplace_back();
    if (py::hasattr(each, "node")) step.node = node_from(each);
    read("slots", step.slots), read("destinations", step.destinations);
    read("numbers", step.numbers), read("strides", step.strides);
    std::vector<std::pair<size_t, py::object>> changes;
    read("changes", changes);
    for (const auto& [position, given] : changes) {
      if (py::hasattr(given, "slot")) {
        step.tensors.emplace_back(position, view_from(given));
      } else {
        step.constants.emplace_back(position, constant_from(given));
      }
    }
  }
  for (const py::handle each : recipe.attr("results")) results_.push_back(view_from(each));
}

bool Recipe::takes(const Operands& operands, int64_t least_bytes) const {
  bool has_pending = false, has_large_plain = false;
  for (const Operand& each : operands) {
    if (each.is_number()) {
      if (!(std::abs(number_in(each.tensor)) <= largest_number_)) return false;  // torch may refuse it
    } else if (each.buffer) {
      has_pending |= !each.buffer->value()->is_as_torch_has_it();
    } else {
      has_large_plain |= extent(each.tensor) * each.tensor.element_size() >= least_bytes &&
                         static_cast<int64_t>(each.tensor.storage().nbytes()) >= least_bytes;
    }
  }
  if (!has_pending && (needs_pending_ || has_large_plain)) return false;
  for (const Step& step : steps_) {
    for (const int64_t slot : step.destinations) {
      if (slot >= 0 && operands[slot].buffer) return false;
    }
  }
  if (!in_place_) return true;
  // It must replace a whole buffer, which it reads only at the places that it writes.
  const auto& [target, buffer] = operands[0];
  const auto overlaps = [&target = target, &buffer = buffer](const Operand& each) {
    return each.buffer == buffer &&
           !(each.tensor.sizes() == target.sizes() && each.tensor.strides() == target.strides());
  };
  return buffer && target.is_non_overlapping_and_dense() &&
         static_cast<int64_t>(target.nbytes()) == buffer->value()->bytes &&
         std::none_of(operands.begin(), operands.end(), overlaps);
}

torch::jit::Stack Recipe::run(const Operands& operands, c10::Stream stream, int64_t least_bytes,
                              std::string_view name, Operator op, std::optional<Lock>& lock) const {
  c10::SmallVector<Read, 24> slots;
  c10::SmallVector<ValuePtr, 6> borrowed;
  for (const Operand& each : operands) {
    if (each.buffer) {
      slots.push_back({each.buffer->value(), each.tensor.storage_offset()});
    } else {
      slots.push_back({each.is_number() ? nullptr : borrowed.emplace_back(borrow(each.tensor, stream))});
    }
  }

  c10::SmallVector<size_t, 24>
      deferred;  // slots that no step reads once the operator has run for the last time
  for (const Step& step : steps_) {
    if (step.node) {
      const ValuePtr value = new_value(stream, step.node->bytes, step.node->itemsize);
      value->node = step.node;
      for (const int64_t slot : step.slots) value->operands.push_back(slots[slot]);
      for (const auto& [slot, constant] : step.numbers)
        value->numbers.push_back(slot < 0 ? constant : number_in(operands[slot].tensor));
      value->pattern = step.node->pattern;
      deferred.push_back(slots.size());
      slots.push_back({value});
    } else if (step.strides.empty()) {
      c10::SmallVector<ValuePtr, 8> values;
      c10::SmallVector<at::Tensor, 8> destinations;
      for (const int64_t slot : step.slots) values.push_back(slots[slot].value);
      for (const int64_t slot : step.destinations)
        destinations.push_back(slot < 0 ? at::Tensor() : operands[slot].tensor);
      compute(values, Order::kTorch, name, destinations);
    } else {
      Changes changes = step.constants;
      for (const auto& [position, view] : step.tensors) {
        compute(slots[view.slot].value, Order::kTorch, name);
        changes.emplace_back(position, tensor_over(*slots[view.slot].value, view.geometry));
      }
      const auto runs = [](const Step& each) { return !each.strides.empty(); };
      if (std::none_of(&step + 1, steps_.data() + steps_.size(), runs)) {
        for (const size_t slot : deferred) slots[slot].value = nullptr;
      }
      lock.reset();
      const torch::jit::Stack results = op(changes);
      changes.clear();
      for (size_t i = 0; i < results.size(); ++i) {
        const Inside inside;
        const bool exists =
            results[i].isTensor() && results[i].toTensor().defined() && !step.strides[i].empty();
        slots.push_back({exists ? adopt(results[i].toTensor(), step.strides[i], stream) : nullptr});
      }
      lock.emplace();
    }
  }

  c10::SmallVector<ValuePtr, 4> values;
  int64_t largest = 0;
  for (const View& view : results_) {
    values.push_back(view.slot < 0 ? nullptr : slots[view.slot].value);
    if (values.back()) largest = std::max(largest, values.back()->bytes);
  }
  slots.clear();
  const auto is_large = [&](const ValuePtr& each) {
    return each.use_count() > 1 && each->bytes > std::max(largest / 8, kAlwaysCopied);
  };
  const bool reads_large = std::any_of(borrowed.begin(), borrowed.end(), is_large);
  for (const ValuePtr& value : values) {
    if (value && reads_large) compute(value, Order::kAny, "an operand that others may write to");
    if (value && value->node && is_long(value)) compute(value, Order::kAny, "its length");
  }
  for (const ValuePtr& each : borrowed) {
    if (each.use_count() > 1) copy_to_own_memory(*each);
  }

  if (in_place_) return operands[0].buffer->assign(values[0]), torch::jit::Stack{operands[0].tensor};
  torch::jit::Stack results;
  for (size_t i = 0; i < values.size(); ++i) {
    const ValuePtr& value = values[i];
    if (!value) {
      results.emplace_back(at::Tensor());
    } else if (value->node || value->bytes >= least_bytes) {
      results.emplace_back(deferred_tensor(Buffer::make(value), results_[i].geometry));
    } else {
      compute(value, Order::kTorch, name);
      results.emplace_back(tensor_over(*value, results_[i].geometry));
    }
  }
  return results;
}

}  // namespace repro::binding::fusion
