// The allocations and launches that compute one graph. `Plan` in repro/fusion/plans.py describes the fields.
#pragma once

#include <unordered_map>
#include <variant>

#include "binding/fusion/values.h"
#include "transpose/copy.h"

namespace repro::binding::fusion {

class Plan {
 public:
  struct Result {
    size_t value, slot;
    int64_t start;
    Ints layout;
  };

  explicit Plan(const pybind11::handle& planned);

  // Takes the kernels that have been compiled meanwhile. It returns whether it has called Python.
  bool update();

  // A slot is a piece of memory: first one for each value of the graph, and then the allocations.
  // The caller has set the values' slots, and the slots of the allocations that it has memory for.
  struct Slot {
    c10::Storage storage;
    int64_t start = 0;
  };
  void run(at::ArrayRef<ValuePtr> values, c10::SmallVectorImpl<Slot>& slots, c10::Stream stream) const;

  std::string calls;
  std::vector<int64_t> allocations;  // in bytes
  std::vector<Result> results;
  uint64_t checked = 0;  // see Python::checks

 private:
  enum class Number { kFloat, kReciprocal, kDouble };
  using Address = std::pair<size_t, int64_t>;  // a slot, and bytes from its start

  struct Kernel {
    // With its parameters, which start with room for the addresses, and then for the numbers.
    using Function = std::pair<uintptr_t, std::string>;
    Function own, stand_in;
    pybind11::handle function;  // has the address of `own`, once that is compiled; Python keeps it alive
    int64_t blocks, threads;
    std::vector<Address> addresses;
    std::vector<std::tuple<size_t, size_t, int>> numbers;  // a value, which of its numbers, and a `Number`
  };

  struct Copy {
    Address source, destination;
    CopyParams params;
  };

  std::vector<std::variant<Kernel, Copy>> steps_;
  std::unordered_map<size_t, size_t>
      last_uses_;  // for each slot that holds no result, the last step to use it
};

c10::Storage allocate(int64_t bytes, c10::Device device);
void copy_on(c10::Device device, const CopyParams& params);

}  // namespace repro::binding::fusion
