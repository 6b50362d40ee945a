// What the tap hands to those who follow every call. repro/trace/following.py describes the Python side.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include "binding/python.h"
#include "binding/trace/meter.h"
#include "binding/trace/places.h"

namespace repro::binding::trace {

using c10::IValue;
using Tensors = c10::SmallVector<const at::Tensor*, 8>;

constexpr size_t kFew = 4;  // tensors; more are a list, such as an optimizer takes

// An `Operator` of following.py, which describes the fields. It is never destroyed.
struct Operator {
  explicit Operator(const py::handle& python, std::optional<c10::FunctionSchema> schema = std::nullopt);

  const py::handle python;
  const std::optional<c10::FunctionSchema> schema;  // null for a compiled graph
  const std::string role;
  const bool is_arithmetic = role == "ARITHMETIC", selects = role == "SELECTS", casts = role == "CASTS",
             seeds = role == "SEEDS", communicates = role == "COMMUNICATES";
  const std::vector<size_t> writes, ignores, updates;
  const std::vector<std::pair<size_t, std::vector<double>>> numbers;
  const std::optional<size_t> dropout;
  const bool is_opaque, is_random, takes_lists, has_scratch;
};

// One call. Its tensors are those that hold plain values on the CPU or a GPU.
struct Seen {
  Seen(const Operator& op, at::ArrayRef<IValue> arguments);
  void set_results(at::ArrayRef<IValue> returned);

  // Its results come from other ranks, or from a GPU with `non_blocking=True`.
  bool arrives_later() const;

  // Whether the call may change a tensor whose storage passes the test.
  template <class Test>
  bool may_change(const Test& test) const {
    const auto passes = [&](const at::Tensor* x) { return test(x->unsafeGetTensorImpl()->unsafe_storage()); };
    return op.is_opaque || std::any_of(updated.begin(), updated.end(), passes);
  }

  const Operator& op;
  const at::ArrayRef<IValue> arguments;
  at::ArrayRef<IValue> results;
  Tensors inputs, written, updated, outputs;
};

// While one lives, no guard, audit, follower or autograd sees this thread's calls.
class Callback {
  const Unseen unseen_;
  const at::AutoDispatchBelowAutograd below_autograd_;

 public:
  Callback() {}
};

bool is_plain(const at::Tensor& x);

// The value if it is a Python number, which in a tensor's place arrives as a wrapped tensor.
std::optional<double> number_in(const IValue& value);

// A note on each storage, or on each buffer of deferred tensors, which does not keep that alive. Its address
// stays valid for as long as that lives.
template <class Note, class Weak = c10::weak_intrusive_ptr<c10::StorageImpl>>
class Notes {
 public:
  Note& operator[](const c10::Storage& storage) {
    return find(storage.unsafeGetStorageImpl(), [&] { return storage.getWeakStorageImpl(); });
  }
  Note& operator[](const std::shared_ptr<fusion::Buffer>& buffer) {
    return find(buffer.get(), [&] { return buffer; });
  }
  const Note* at(const void* address) const {
    const auto found = all_.find(address);
    return found == all_.end() ? nullptr : &found->second.note;
  }

 private:
  template <class MakeWeak>
  Note& find(const void* key, const MakeWeak& weak) {
    if (const auto found = all_.find(key); found != all_.end()) return found->second.note;
    if (all_.size() >= next_sweep_) {
      for (auto each = all_.begin(); each != all_.end();)
        each = each->second.owner.expired() ? all_.erase(each) : std::next(each);
      next_sweep_ = 2 * all_.size() + 256;
    }
    return all_.emplace(key, Item{weak(), Note()}).first->second.note;
  }

  struct Item {
    Weak owner;  // so that no other gets its address
    Note note;
  };

  std::unordered_map<const void*, Item> all_;
  size_t next_sweep_ = 0;
};

// Its methods run with a fusion::Lock and the GIL held.
class Follower {
 public:
  // `owner` is its `Follower` in Python. With `queues_on_cpu`, a CPU's tensors wait as those of a GPU do.
  Follower(const py::object& owner, int samples, bool queues_on_cpu);
  virtual ~Follower() = default;

  // What `before` leaves for `after`. Other threads' calls may come between the two.
  struct Visit {
    Place place;
    c10::SmallVector<int64_t, 8> rows;
    c10::SmallVector<at::Tensor, 1> copies;
    py::object then;
  };

  virtual void before(const Seen& seen, Visit& visit) = 0;
  virtual void after(const Seen& seen, Visit& visit) = 0;
  virtual void finish() = 0;

  // Launches the measurement of all that is waiting for one, since it may be about to change.
  virtual void flush() { meter_.launch(); }
  // A deferred tensor's buffer has got this storage for good. It may come without the GIL.
  virtual void revealed(const fusion::Buffer&, const c10::Storage&) {}

  // Call it with the current stream of each GPU that a call uses.
  void meet(c10::Stream stream);

  const py::object owner;
  Places places;
  bool is_on = false;

 protected:
  // Whether a tensor may be measured after later calls.
  bool may_wait(const View& view) const {
    return !has_streams_ && (queues_on_cpu_ || view.storage.device().is_cuda());
  }
  Reading measure(const View& view);

  Meter meter_;

 private:
  const bool queues_on_cpu_;
  bool has_streams_ = false;  // several, so a late kernel of ours could race with one that overwrites
};

// These add the two kinds of follower to the Python module.
void add_first_nan(py::module_& m);
void add_recorder(py::module_& m);

}  // namespace repro::binding::trace
