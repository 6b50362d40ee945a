// Keeps the latest calls with their tensors, and measures their results a batch at a time. Only a call that
// has to do with a value that is not finite goes on to `FirstNan` in repro/trace/nans.py.
//
// A large result is not even read if a later call has used it and nothing else holds it any more: a flaw of
// it can then do harm only through that call's result. If one shows up there, the batch is measured in full.
#include <pybind11/stl.h>

#include <deque>

#include "binding/kinds.h"
#include "binding/python.h"
#include "binding/trace/follower.h"

namespace repro::binding::trace {
namespace {

constexpr int kWaryBatches = 64;  // after a flaw, so many are measured in full from the start

struct Memory {
  int64_t holds = 0;                                                     // references of ours to its storage
  int64_t made = 0, last_write = 0, last_use = 0, last_forward_use = 0;  // the numbers of those calls
  bool is_skipped = false;  // a result in it has not been measured
  bool is_tainted = false;  // Python knows of a flaw in it
};

// One of a call's tensors.
struct Held {
  Held(const at::Tensor& x, Memory& memory, int position, int item)
      : view(x),
        memory(&memory),
        identity(x.unsafeGetTensorImpl()),
        position(position),
        item(item),
        requires_grad(x.requires_grad()),
        is_conj(x.is_conj()),
        is_neg(x.is_neg()) {
    ++memory.holds;
  }
  Held(Held&& other) = default;
  Held& operator=(Held&&) = delete;
  ~Held() {
    if (view.storage) --memory->holds;
  }

  at::Tensor tensor() const {
    at::Tensor x = fusion::plain_tensor(view.storage, view.geometry);
    if (requires_grad && !x.is_inference()) x.unsafeGetTensorImpl()->set_requires_grad(true);
    x._set_conj(is_conj), x._set_neg(is_neg);
    return x;
  }

  bool is_only_ours() const { return static_cast<int64_t>(view.storage.use_count()) == memory->holds; }

  View view;
  Memory* memory;
  const void* identity;  // among the call's tensors
  int position, item;    // among its arguments and then its results, and in the list there or -1
  bool requires_grad, is_conj, is_neg;
  Reading reading;
  at::Tensor before;  // a copy, if the call has overwritten it
};

struct Entry {
  const Operator* op;
  Place place;
  int64_t number;
  bool records, may_make_flaws;
  size_t argument_count;
  std::vector<IValue> values = {};  // the arguments and then the results, with None for each held tensor
  std::vector<Held> tensors = {};
  c10::SmallVector<int, 4> results = {};  // those of the tensors that can hold a NaN
};

struct Batch {
  std::vector<Entry> entries;
  std::unique_ptr<Sheet> sheet;
  size_t decided = 0;  // so many of the entries have been measured or skipped
  int64_t bytes = 0;
  bool has_skipped = false;
};

bool can_hold_nan(const at::Tensor* x) {
  const at::ScalarType dtype = x->scalar_type();
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kDouble ||
         dtype == at::kComplexFloat || dtype == at::kComplexDouble;
}

// As in repro/trace/ranges.py.
bool may_make_flaws(const Seen& seen) {
  const auto differs = [&](const at::Tensor* x) {
    return x->scalar_type() != seen.outputs[0]->scalar_type();
  };
  const auto is_flaw = [](const IValue& value) { return !std::isfinite(number_in(value).value_or(0)); };
  if (seen.op.casts)
    return seen.inputs.empty() || std::any_of(seen.inputs.begin(), seen.inputs.end(), differs);
  if (seen.op.selects) return std::any_of(seen.arguments.begin(), seen.arguments.end(), is_flaw);
  return !seen.op.seeds;
}

// `Limits` in repro/trace/nans.py.
struct NanLimits {
  explicit NanLimits(const py::object& limits)
      : calls(limits.attr("calls").cast<size_t>()),
        copied_bytes(limits.attr("copied_bytes").cast<int64_t>()),
        skipped_bytes(limits.attr("skipped_bytes").cast<int64_t>()) {}

  size_t calls;
  int64_t copied_bytes, skipped_bytes;
};

class FirstNan final : public Follower {
 public:
  FirstNan(const py::object& owner, const py::object& limits, bool queues_on_cpu)
      : Follower(owner, 0, queues_on_cpu), limits_(limits) {}

  void before(const Seen& seen, Visit& visit) override {
    // A batch ends only now, when the inputs of its last call may have been freed.
    if (visit.place.is_update && !was_update_) finish();  // the weights are about to change
    if (open_.entries.size() >= limits_.calls || open_.bytes >= most_bytes_) send();
    was_update_ = visit.place.is_update;
    const auto is_waiting = [&](const c10::Storage& storage) {
      if (!storage) return true;
      const Memory& memory = memories_[storage];
      return std::max(memory.made, memory.last_write) > last_decided_;
    };
    if (seen.may_change(is_waiting)) flush();
    if (!seen.op.is_arithmetic || !seen.op.ignores.empty() ||
        std::none_of(seen.written.begin(), seen.written.end(), can_hold_nan))
      return;
    int64_t bytes = 0;
    for (const at::Tensor* x : seen.written) bytes += x->nbytes();
    if ((bytes > limits_.copied_bytes || seen.written.size() > kFew) && !seen.written[0]->is_cpu()) return;
    const Callback callback;
    for (const at::Tensor* x : seen.written) visit.copies.push_back(x->clone());
  }

  void after(const Seen& seen, Visit& visit) override {
    ++calls_;
    for (const at::Tensor* x : seen.written) memories_[x->storage()].last_write = calls_;
    if (seen.arrives_later() || std::none_of(seen.outputs.begin(), seen.outputs.end(), can_hold_nan)) return;
    if (open_.entries.empty() && meter_.stream()) open_.entries.reserve(limits_.calls);
    Entry& entry = open_.entries.emplace_back(Entry{&seen.op, visit.place, calls_, at::GradMode::is_enabled(),
                                                    may_make_flaws(seen), seen.arguments.size()});
    entry.values.reserve(seen.arguments.size() + seen.results.size());
    entry.tensors.reserve(seen.inputs.size() + seen.written.size() + seen.outputs.size());
    for (const auto values : {seen.arguments, seen.results}) {
      for (const IValue& value : values) entry.values.push_back(hold(value, entry, -1));
    }
    int found = 0;  // a list's tensors are looked up in their order, so each search starts at the last one
    const auto index_of = [&](const at::Tensor* x) {
      while (entry.tensors[found].identity != x->unsafeGetTensorImpl())
        found = (found + 1) % entry.tensors.size();
      return found;
    };
    for (size_t i = 0; i < visit.copies.size(); ++i)
      entry.tensors[index_of(seen.written[i])].before = std::move(visit.copies[i]);
    for (size_t i = 0; !seen.op.seeds && i < seen.inputs.size(); ++i) {
      Memory& memory = *entry.tensors[index_of(seen.inputs[i])].memory;
      memory.last_use = calls_;
      if (visit.place.is_forward) memory.last_forward_use = calls_;
    }
    bool waits = !seen.op.is_opaque;
    for (const at::Tensor* x : seen.outputs) {
      if (!can_hold_nan(x)) continue;
      const Held& held = entry.tensors[entry.results.emplace_back(index_of(x))];
      if (seen.written.empty()) open_.bytes += x->nbytes();
      if (seen.written.empty()) held.memory->made = calls_;
      waits &= may_wait(held.view);
      if (x->is_cuda() && most_bytes_ == INT64_MAX)
        most_bytes_ = ask(owner, "most_bytes", x->get_device()).cast<int64_t>();
      if (seen.op.has_scratch && seen.written.empty()) break;
    }
    if (!waits) flush(open_.entries.size() - 1);
    if (!waits && !meter_.stream()) send();  // with no GPU there is nothing to wait for
  }

  void finish() override {
    send();
    while (!sent_.empty()) receive();
  }

  void flush() override { flush(open_.decided); }

 private:
  IValue hold(const IValue& value, Entry& entry, int item) {
    if (value.isTensor() && is_plain(value.toTensor())) {
      const at::Tensor& x = value.toTensor();
      entry.tensors.emplace_back(x, memories_[x.storage()], entry.values.size(), item);
      return IValue();
    }
    if (item >= 0 || !value.isList() || !any_tensor(value, is_plain)) return value;
    c10::impl::GenericList list(c10::AnyType::get());
    for (const IValue& each : value.toListRef()) list.push_back(hold(each, entry, list.size()));
    return list;
  }

  void flush(size_t first) {
    for (size_t at = first; at < open_.entries.size(); ++at) decide(open_.entries[at]);
    if (first == open_.decided) open_.decided = open_.entries.size(), last_decided_ = calls_;
    meter_.launch();
  }

  void decide(Entry& entry) {
    const auto is_skipped = [](const Held& each) { return each.memory->is_skipped; };
    const bool is_due =
        entry.may_make_flaws || std::any_of(entry.tensors.begin(), entry.tensors.end(), is_skipped);
    for (size_t i = 0; is_due && i < entry.results.size(); ++i) {
      Held& held = entry.tensors[entry.results[i]];
      // A backward pass that reads what the forward pass has saved does not count as a use.
      const int64_t last_use = entry.place.is_forward ? held.memory->last_forward_use : held.memory->last_use;
      if (held.reading) continue;
      if (!wary_ && last_use > entry.number && held.view.bytes() >= limits_.skipped_bytes &&
          held.is_only_ours()) {
        held.memory->is_skipped = open_.has_skipped = true;
      } else {
        held.reading = measure(held.view);
      }
    }
  }

  // It keeps at most two batches, and waits only for the older one, while the GPU works on the newer.
  void send() {
    flush();
    open_.sheet = meter_.send();
    sent_.push_back(std::exchange(open_, {}));
    while (!sent_.empty() && (sent_.size() > 1 || sent_.front().sheet->has_arrived())) receive();
  }

  static bool is_of_interest(const Entry& entry) {
    return std::any_of(entry.tensors.begin(), entry.tensors.end(), [](const Held& each) {
      return each.memory->is_tainted || (each.reading && each.reading.flaws());
    });
  }

  void receive() {
    Batch batch = std::move(sent_.front());
    sent_.pop_front();
    batch.sheet->wait();
    const bool has_flaws = std::any_of(batch.entries.begin(), batch.entries.end(), is_of_interest);
    has_met_flaws_ |= has_flaws;
    wary_ = has_flaws ? kWaryBatches : std::max(wary_ - 1, 0);
    if (has_flaws && batch.has_skipped) {
      for (Entry& entry : batch.entries) {
        for (const int at : entry.results) {
          Held& held = entry.tensors[at];
          if (held.memory->is_skipped && !held.reading) held.reading = measure(held.view);
        }
      }
      meter_.wait();
    }
    for (const Entry& entry : batch.entries) {
      if (std::exchange(step_, entry.place.step) < entry.place.step && has_met_flaws_) reach();
      if (has_met_flaws_ && (entry.op->seeds || is_of_interest(entry))) hand_over(entry);
    }
  }

  void reach() {
    const Callback callback;
    ask(owner, "reach", step_);
  }

  void hand_over(const Entry& entry) {
    const Callback callback;
    py::list values, tensors, results, flaws;
    py::dict copies;
    py::set lost;
    for (size_t at = 0; at < entry.values.size(); ++at) {
      const bool has_schema = entry.op->schema && at < entry.argument_count;
      values.append(has_schema ? to_python(entry.values[at], entry.op->schema->arguments().at(at))
                               : torch::jit::toPyObject(entry.values[at]));
    }
    std::unordered_map<const void*, py::object> made;
    for (const Held& held : entry.tensors) {
      py::object& x = made[held.identity];
      if (!x) x = py::cast(held.tensor());
      tensors.append(x);
      if (held.item < 0) values[held.position] = x;
      if (held.item >= 0) values[held.position][py::int_(held.item)] = x;
      const py::int_ id(reinterpret_cast<uintptr_t>(x.ptr()));
      if (held.before.defined()) copies[id] = held.before;
      if (held.memory->last_write >= entry.number) lost.add(id);
    }
    for (const int at : entry.results) {
      results.append(tensors[at]);
      if (const Reading& reading = entry.tensors[at].reading) flaws.append(reading.flaws());
    }
    const py::slice arguments(0, entry.argument_count, 1),
        returned(entry.argument_count, entry.values.size(), 1);
    ask(owner, "take_over", entry.op->python, values[arguments], values[returned], entry.place.number,
        entry.number, entry.place.step, entry.records, copies, lost, results, flaws);
    for (size_t at = 0; at < entry.tensors.size(); ++at)
      entry.tensors[at].memory->is_tainted = ask(owner, "is_tainted", tensors[at]).cast<bool>();
  }

  const NanLimits limits_;
  Notes<Memory> memories_;  // it outlives the batches
  Batch open_;
  std::deque<Batch> sent_;
  int64_t calls_ = 0, last_decided_ = 0, step_ = 0, most_bytes_ = INT64_MAX;
  int wary_ = 0;
  bool was_update_ = false, has_met_flaws_ = false;
};

}  // namespace

void add_first_nan(py::module_& m) {
  py::class_<FirstNan, Follower, std::shared_ptr<FirstNan>>(m, "FirstNan")
      .def(py::init<const py::object&, const py::object&, bool>());
}

}  // namespace repro::binding::trace
