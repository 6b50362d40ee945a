// The values behind deferred tensors. A pending value is a node of a graph, which repro/fusion turns into
// kernels when something needs it. All functions here are called with a Lock held.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>
#include <pybind11/pybind11.h>

#include <atomic>
#include <map>
#include <memory>

namespace repro::binding::fusion {

using Ints = c10::SmallVector<int64_t, 16>;
using Pattern = c10::SmallVector<int64_t, 4>;  // see `Repeats` in repro/fusion/graph.py

// Guards all values. It gives up the GIL while it waits, so its holder may call Python.
class Lock {
 public:
  Lock();
  ~Lock();
  Lock(const Lock&) = delete;
};

// While one lives, this thread's calls are made by a kernel or by repro, and fusion leaves them alone.
class Inside {
 public:
  Inside() : before_(std::exchange(flag(), true)) {}
  ~Inside() { flag() = before_; }
  static bool& flag();

 private:
  const bool before_;
};

// How a value is computed. `Node` in repro/fusion/graph.py describes it.
struct Node {
  int64_t id;  // equal nodes have one id
  std::string pickled;
  int64_t bytes, itemsize;
  bool reduces;
  Pattern pattern;
};

struct Value;
using ValuePtr = std::shared_ptr<Value>;

struct Read {
  ValuePtr value;
  int64_t offset = 0;  // in elements
};

// What a dense tensor holds at one time. Its elements never change: a call in place makes a new value.
struct Value {
  c10::Stream stream;  // of the call that made it; its kernels go there too
  int64_t bytes, itemsize;

  Pattern pattern = {};

  // While it is pending.
  std::shared_ptr<const Node> node = nullptr;
  c10::SmallVector<Read, 3> operands = {};
  c10::SmallVector<double, 2> numbers = {};

  // Once it is computed.
  c10::Storage storage = {};
  int64_t start = 0;  // in bytes
  // For each axis: its size, the stride that torch would give it, and its stride here. Empty if those agree.
  Ints layout = {};
  uint64_t launch = 0;  // the number of the plan that wrote it; 0 for one of torch's kernels

  std::atomic<bool> is_held = false;  // by a tensor
  bool is_kept = false;               // a kernel that computes it on the way must also store it
  bool pins_memory = false;           // it keeps more memory alive than it would take itself

  bool is_as_torch_has_it() const { return !node && layout.empty(); }
};

// Where `compute` puts its results: in torch's layout, or in that of their operands.
enum class Order { kTorch, kAny };

// `reason` is what has ended the chain, for the guard's summary.
void compute(at::ArrayRef<ValuePtr> values, Order order, std::string_view reason,
             at::ArrayRef<at::Tensor> destinations = {});

// A storage with its elements in torch's layout. It is computed aside, which changes no later kernel.
c10::Storage peek(const ValuePtr& value);

void hold(const ValuePtr& value);  // a tensor holds it from now on
bool is_long(const ValuePtr& value);
void copy_to_own_memory(Value& value);
void wait_for(const Value& value);  // blocks the host until the kernel that we launched for it has ended

void compute_readers_of(const Value& value, std::string_view reason);
void compute_all(std::string_view reason);
// Computes the pending values that pin memory.
void release_memory(std::string_view reason);

struct Python {
  pybind11::handle plan, describe, recipe, judge;  // set by repro/fusion/engine.py
  uint64_t checks = 0;  // if not 0, `judge` sees each plan that it has not seen under this number
};
Python& python();

// How often each chain has run, by its calls and by what ended it. It needs no Lock.
std::map<std::pair<std::string, std::string>, int64_t> take_counts();

}  // namespace repro::binding::fusion
