#include "binding/fusion/values.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/hash.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "binding/exports.h"
#include "binding/fusion/plan.h"
#include "binding/fusion/tensor.h"
#include "binding/ops.h"

namespace repro::binding::fusion {
namespace {

constexpr size_t kMaxPlans = 1 << 12, kMaxValues = 64, kMaxPending = 1 << 10;

constexpr std::string_view kAside = "a look at a copy";  // as the reason to compute

using Key = std::vector<int64_t>;

// The state of the process. It is never destroyed, since threads outlive exit().
struct Engine {
  std::recursive_mutex* mutex = new std::recursive_mutex;
  std::vector<std::weak_ptr<Value>> pending;  // that tensors have held, the oldest first
  std::unordered_map<Key, std::shared_ptr<Plan>, c10::hash<Key>> plans;
  // A summary is made under the guards' own lock, which a holder of `mutex` may be waiting for.
  std::mutex* counts_mutex = new std::mutex;
  std::map<std::pair<std::string, std::string>, int64_t> counts;
  uint64_t launches = 0;
  std::unordered_map<c10::Stream, uint64_t> ended;  // the last launch that is known to have ended

  // In a forked child, the thread that held the mutex is gone.
  Engine();
};

Engine& engine = *new Engine;

Engine::Engine() {
  pthread_atfork(nullptr, nullptr,
                 [] { engine.mutex = new std::recursive_mutex, engine.counts_mutex = new std::mutex; });
}

// Values in an order in which each follows its operands.
class Graph {
 public:
  c10::SmallVector<ValuePtr, 32> values;

  size_t index_of(const ValuePtr& value) const {
    return std::find(values.begin(), values.end(), value) - values.begin();
  }

  // It does not look behind a value for which `stops` holds.
  template <class Stops>
  void add(const ValuePtr& value, const Stops& stops) {
    if (index_of(value) < values.size()) return;
    for (const Read& read : value->operands) {
      if (!stops(*read.value)) add(read.value, stops);
    }
    values.push_back(value);
  }

  void add(const ValuePtr& value) {
    add(value, [](const Value&) { return false; });
  }
};

int64_t misalignment(const Value& value) {
  return (reinterpret_cast<uintptr_t>(value.storage.data()) + value.start) % 16;
}

// Those that a tensor still holds.
std::vector<ValuePtr> pending_values() {
  std::vector<ValuePtr> found;
  for (const auto& weak : engine.pending) {
    if (ValuePtr value = weak.lock(); value && value->node && value->is_held)
      found.push_back(std::move(value));
  }
  engine.pending.assign(found.begin(), found.end());
  return found;
}

// A pending value is worth storing if it reduces, if it keeps more memory alive than it would take itself, or
// if computing it again would read more than storing and reading it moves.
void choose_kept(at::ArrayRef<ValuePtr> pending, at::ArrayRef<ValuePtr> roots) {
  for (const ValuePtr& value : pending) {
    Graph graph;
    int64_t read = 0, pinned = 0;
    graph.add(value, [](const Value& other) { return other.is_held && other.is_kept; });
    bool is_whole = true;  // it is no slice of a larger value
    for (const ValuePtr& each : graph.values) {
      is_whole &= each->bytes / each->itemsize <= value->bytes / value->itemsize;
      if (!each->node) read += each->bytes, pinned += each->is_held ? 0 : each->bytes;
    }
    const int64_t own = value->bytes + value->bytes / 16;  // with room for a few vectors
    value->pins_memory = pinned > own;
    value->is_kept = value->node->reduces || value->pins_memory || (read > 2 * own && is_whole) ||
                     std::find(roots.begin(), roots.end(), value) != roots.end();
  }
}

// All that a plan depends on. `read_request` in repro/fusion/graph.py reads it.
Key key_of(const Graph& graph, at::ArrayRef<ValuePtr> roots, Order order, c10::Device device) {
  Key key{device.is_cpu() ? -1 : device.index(), order == Order::kAny, static_cast<int64_t>(roots.size())};
  for (const ValuePtr& root : roots) key.push_back(graph.index_of(root));
  for (const ValuePtr& value : graph.values) {
    if (value->node) {
      key.insert(key.end(), {value->node->id, value->is_held ? 1 + value->is_kept : 0});
      for (const Read& read : value->operands)
        key.insert(key.end(), {static_cast<int64_t>(graph.index_of(read.value)), read.offset});
    } else {
      key.insert(key.end(),
                 {0, value->itemsize, misalignment(*value), static_cast<int64_t>(value->layout.size() / 3)});
      key.insert(key.end(), value->layout.begin(), value->layout.end());
    }
  }
  return key;
}

py::list nodes_of(const Graph& graph) {
  py::list nodes;
  for (const ValuePtr& value : graph.values) nodes.append(py::bytes(value->node ? value->node->pickled : ""));
  return nodes;
}

// Shows Python a plan's inputs and results, as tensors of bytes.
void judge(const Key& key, const Graph& graph, const Plan& plan, at::ArrayRef<Plan::Slot> slots) {
  const auto bytes_of = [](const Plan::Slot& slot) {
    const int64_t size = slot.storage.nbytes() - slot.start;
    return plain_tensor(slot.storage, {{size}, {1}, slot.start, at::kByte});
  };
  const c10::StreamGuard on_stream(graph.values.back()->stream);
  const py::gil_scoped_acquire gil;
  py::dict inputs;
  py::list results;
  for (size_t i = 0; i < graph.values.size(); ++i) {
    const Value& value = *graph.values[i];
    inputs[py::int_(i)] =
        value.node ? py::cast(at::ArrayRef<double>(value.numbers).vec()) : py::cast(bytes_of(slots[i]));
  }
  for (const Plan::Result& result : plan.results) {
    const Plan::Slot slot{slots[result.slot].storage, slots[result.slot].start + result.start};
    results.append(py::make_tuple(result.value, bytes_of(slot), at::IntArrayRef(result.layout).vec()));
  }
  python().judge(key, nodes_of(graph), inputs, results);
}

}  // namespace

Lock::Lock() {
  if (engine.mutex->try_lock()) return;
  std::optional<py::gil_scoped_release> no_gil;
  if (PyGILState_Check()) no_gil.emplace();
  engine.mutex->lock();
}

Lock::~Lock() { engine.mutex->unlock(); }

bool& Inside::flag() {
  thread_local bool inside = false;
  return inside;
}

Python& python() {
  static Python functions;
  return functions;
}

void compute(at::ArrayRef<ValuePtr> values, Order order, std::string_view reason,
             at::ArrayRef<at::Tensor> destinations) {
  const bool is_aside = reason == kAside;
  c10::SmallVector<ValuePtr, 4> roots;
  for (const ValuePtr& value : values) {
    if (order == Order::kAny ? value->node != nullptr : !value->is_as_torch_has_it()) roots.push_back(value);
  }
  if (roots.empty()) return;
  const Inside inside;
  const c10::impl::ExcludeDispatchKeyGuard bypass(c10::autocast_dispatch_keyset.add(kBypass));
  const c10::Stream stream = roots[0]->stream;
  if (!is_aside) choose_kept(pending_values(), roots);
  Graph graph;
  for (const ValuePtr& root : roots) graph.add(root);
  const Key key = key_of(graph, roots, order, stream.device());
  const bool is_new = !engine.plans.count(key);
  if (is_new) {
    const py::gil_scoped_acquire gil;
    const auto plan = std::make_shared<Plan>(python().plan(key, nodes_of(graph)));
    if (engine.plans.size() >= kMaxPlans) engine.plans.clear();
    engine.plans[key] = plan;
  }
  const std::shared_ptr<Plan> plan = engine.plans.at(key);
  // While Python ran, a finalizer may have computed a part of the graph.
  if ((plan->update() || is_new) && key != key_of(graph, roots, order, stream.device()))
    return compute(values, order, reason, destinations);

  c10::SmallVector<Plan::Slot, 48> slots;
  for (const ValuePtr& value : graph.values) slots.push_back({value->storage, value->start});
  slots.resize(slots.size() + plan->allocations.size());
  const bool is_judged =
      !is_aside && python().checks && std::exchange(plan->checked, python().checks) != python().checks;
  for (size_t i = 0; i < destinations.size(); ++i) {
    const at::Tensor& to = destinations[i];
    if (!to.defined()) continue;
    to.mutable_data_ptr();  // it may be copy-on-write
    for (const Plan::Result& result : plan->results) {
      if (graph.values[result.value] == values[i])
        slots[result.slot] = {to.storage(), to.storage_offset() * to.element_size()};
    }
    for (size_t at = 0; is_judged && at < graph.values.size(); ++at) {  // the judge needs the old contents
      if (Value& value = *graph.values[at]; value.storage && value.storage.is_alias_of(to.storage())) {
        copy_to_own_memory(value);
        slots[at] = {value.storage, value.start};
      }
    }
  }
  plan->run(graph.values, slots, stream);
  if (is_judged) judge(key, graph, *plan, slots);

  ++engine.launches;
  for (const Plan::Result& result : plan->results) {
    Value& value = *graph.values[result.value];
    value.storage = slots[result.slot].storage;
    value.start = slots[result.slot].start + result.start;
    value.layout = result.layout;
    value.launch = engine.launches;
    value.node = nullptr;
    value.operands.clear();
  }
  const std::lock_guard counting(*engine.counts_mutex);
  if (!is_aside && !plan->calls.empty()) ++engine.counts[{plan->calls, std::string(reason)}];
}

c10::Storage peek(const ValuePtr& value) {
  if (value->is_as_torch_has_it()) return value->storage;
  Graph graph;
  graph.add(value);
  std::vector<ValuePtr> copies;
  for (const ValuePtr& each : graph.values) {
    copies.emplace_back(new Value{each->stream, each->bytes, each->itemsize, each->pattern, each->node,
                                  each->operands, each->numbers, each->storage, each->start, each->layout});
    for (Read& read : copies.back()->operands) read.value = copies[graph.index_of(read.value)];
  }
  copies.back()->is_held = copies.back()->is_kept = true;
  compute(copies.back(), Order::kTorch, kAside);
  return copies.back()->storage;
}

void hold(const ValuePtr& value) {
  value->is_held = true;
  if (!value->node) return;
  engine.pending.push_back(value);
  if (engine.pending.size() > 2 * kMaxPending && pending_values().size() > kMaxPending)
    compute_all("too many pending results");
}

bool is_long(const ValuePtr& value) {
  Graph graph;
  graph.add(value);
  return graph.values.size() > kMaxValues;
}

// The copy is as misaligned as the original, so that one plan serves both.
void copy_to_own_memory(Value& value) {
  const c10::StreamGuard on_stream(value.stream);
  const int64_t start = misalignment(value);
  c10::Storage own = allocate(start + value.bytes, value.stream.device());
  copy_on(value.stream.device(), {static_cast<const char*>(value.storage.data()) + value.start,
                                  static_cast<char*>(own.mutable_data()) + start,
                                  static_cast<int>(value.itemsize),
                                  {{value.bytes / value.itemsize, 1, 1}}});
  value.storage = std::move(own), value.start = start;
}

void wait_for(const Value& value) {
  if (value.stream.device().is_cpu() || value.launch <= engine.ended[value.stream]) return;
  const uint64_t launches = engine.launches;
  std::optional<py::gil_scoped_release> no_gil;  // a host function in the stream may need it
  if (PyGILState_Check()) no_gil.emplace();
  value.stream.synchronize();
  engine.ended[value.stream] = launches;
}

void compute_readers_of(const Value& value, std::string_view reason) {
  for (const ValuePtr& reader : pending_values()) {
    Graph graph;
    graph.add(reader);
    const auto is_it = [&](const ValuePtr& each) { return each.get() == &value; };
    if (std::any_of(graph.values.begin(), graph.values.end(), is_it)) compute(reader, Order::kAny, reason);
  }
}

void compute_all(std::string_view reason) {
  for (const ValuePtr& value : pending_values()) compute(value, Order::kAny, reason);
}

void release_memory(std::string_view reason) {
  const std::vector<ValuePtr> pending = pending_values();
  choose_kept(pending, {});
  // The newest first, whose kernel may store older ones on its way.
  for (auto value = pending.rbegin(); value != pending.rend(); ++value) {
    if ((*value)->pins_memory) compute(*value, Order::kAny, reason);
  }
}

std::map<std::pair<std::string, std::string>, int64_t> take_counts() {
  const std::lock_guard counting(*engine.counts_mutex);
  return std::exchange(engine.counts, {});
}

}  // namespace repro::binding::fusion
