// Makes the rows of a record, as `Rows` in repro/trace/rows.py does without the native build. Only the first
// call of each site goes to Python, and each part's rows go there as bytes.
#include <pybind11/stl.h>

#include <deque>

#include "binding/fusion/calls.h"
#include "binding/trace/follower.h"

namespace repro::binding::trace {
namespace {

constexpr size_t kSources = 4, kMostRows = 1024;  // as in Python
constexpr int64_t kUnknown = -2, kReceived = -1;  // in the place of a row's number

constexpr c10::DispatchKeySet kBackends(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);

// The row of the call that last wrote a storage, and whether that stands for a whole list.
struct Maker {
  int64_t row = kUnknown;
  bool is_listed = false;
};

// As `row_type` in repro/records/runs.py has them before the values.
struct Numbers {
  uint32_t site, call, numbers, sources[kSources];
};

struct Row {
  Numbers numbers;
  size_t first_reading, readings;
  bool is_list;
};

// A part whose values are still on their way.
struct Draft {
  std::vector<Row> rows;
  std::vector<Reading> readings;
  std::unique_ptr<Sheet> sheet;
};

uint32_t hash_of_numbers(const Seen& seen) {
  uint64_t hash = 0;
  for (const auto& [position, by_default] : seen.op.numbers) {
    const IValue& value = seen.arguments.at(position);
    c10::SmallVector<double, 8> numbers;
    for (const IValue& each : value.isList() ? value.toListRef() : at::ArrayRef<IValue>(value)) {
      if (const auto number = number_in(each); number && !std::isnan(*number)) numbers.push_back(*number);
    }
    if (std::equal(numbers.begin(), numbers.end(), by_default.begin(), by_default.end())) continue;
    for (const double number : numbers)
      hash = (hash ^ hash >> 29 ^ c10::bit_cast<uint64_t>(number)) * 0x9E3779B97F4A7C15 + 1;
  }
  return hash >> 32;
}

// Asking a deferred tensor for its storage would end its chain, and so change the rounding.
at::Tensor readable(const at::Tensor& x) {
  const auto buffer = fusion::buffer_of(x);
  return buffer ? fusion::plain_tensor(fusion::peek(buffer->value()), fusion::Geometry::of(x)) : x;
}

IValue readable(const IValue& value) {
  return fusion::with_tensors(value, [](const at::Tensor& x) { return x.defined() ? readable(x) : x; });
}

bool fills_storage(const at::Tensor& x) {
  const auto buffer = fusion::buffer_of(x);
  return static_cast<int64_t>(x.nbytes()) >= (buffer ? buffer->value()->bytes : x.storage().nbytes());
}

py::tuple arguments_of(const Seen& seen) {
  py::tuple values(seen.arguments.size());
  for (size_t at = 0; at < seen.arguments.size(); ++at) {
    const IValue value = readable(seen.arguments[at]);
    values[at] =
        seen.op.schema ? to_python(value, seen.op.schema->arguments().at(at)) : torch::jit::toPyObject(value);
  }
  return values;
}

class Recorder final : public Follower {
 public:
  Recorder(const py::object& owner, int samples, bool judges, bool queues_on_cpu)
      : Follower(owner, samples, queues_on_cpu), samples_(samples), judges_(judges) {}

  int64_t calls = 0;

  void before(const Seen& seen, Visit& visit) override {
    if (visit.place.step != step_ || open_.rows.size() >= kMostRows) send();
    step_ = visit.place.step;
    ++calls;
    bool has_news = false;  // tensors from outside, which a kernel that we do not see may change
    const bool reads_list = seen.inputs.size() > 2 * kFew || seen.op.takes_lists;
    for (size_t at = 0; !seen.op.communicates && at < seen.inputs.size(); ++at) {
      const at::Tensor& x = *seen.inputs[at];
      const Maker maker = maker_of(x);
      // A tensor that another library's operator writes may be only room for its result.
      if (maker.row == kUnknown && seen.op.is_opaque &&
          std::count(seen.written.begin(), seen.written.end(), &x))
        continue;
      const bool is_known = maker.is_listed ? reads_list : maker.row >= 0;
      visit.rows.push_back(is_known ? maker.row : add_input(seen, visit.place, at, maker.row));
      has_news |= maker.row < 0;
    }
    const auto is_queued = [&](const c10::Storage& storage) { return storage && meter_.is_queued(storage); };
    if (has_news || must_launch_ || seen.may_change(is_queued)) flush();
    if (!judges_) return;
    const Callback callback;
    visit.then =
        ask(owner, "judge", calls, seen.op.python, py::cpp_function([&] { return arguments_of(seen); }));
  }

  void after(const Seen& seen, Visit& visit) override {
    if (visit.then && !visit.then.is_none()) {
      const Callback callback;
      visit.then();
    }
    if (seen.arrives_later()) {
      for (const Tensors* list : {&seen.outputs, &seen.written}) {
        for (const at::Tensor* x : *list) maker_of(*x) = {kReceived, false};
      }
    } else if (!seen.outputs.empty()) {
      add_results(seen, visit);
    }
    if (must_launch_ || meter_.is_full() || seen.op.is_opaque) flush();
  }

  void flush() override {
    meter_.launch();
    must_launch_ = false;
  }

  void finish() override {
    send();
    while (!sent_.empty()) receive();
  }

  void revealed(const fusion::Buffer& buffer, const c10::Storage& storage) override {
    if (const Maker* maker = deferred_.at(&buffer)) makers_[storage] = *maker;
  }

 private:
  Maker& maker_of(const at::Tensor& x) {
    const auto buffer = fusion::buffer_of(x);
    return buffer ? deferred_[buffer] : makers_[x.storage()];
  }

  int64_t add_input(const Seen& seen, const Place& place, size_t at, int64_t maker) {
    const at::Tensor& x = *seen.inputs[at];
    const char* kind = maker == kUnknown ? "input" : maker == kReceived ? "received" : "item";
    if (maker < 0) maker = x.is_cuda() ? rows_ - 1 : -1;  // on a GPU, a kernel that we do not see has made it
    const int64_t row = add(seen, place, kind, at, &x, 0, at::ArrayRef<int64_t>(&maker, maker >= 0));
    if (fills_storage(x)) maker_of(x) = {row, false};  // else the next call may read another part
    return row;
  }

  void add_results(const Seen& seen, Visit& visit) {
    auto& sources = visit.rows;
    if (!seen.written.empty() && !fills_storage(*seen.written[0])) {
      if (const int64_t row = maker_of(*seen.written[0]).row; row >= 0) sources.push_back(row);
    }
    if (sources.size() > kSources) {
      std::sort(sources.begin(), sources.end());
      sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
      sources.erase(sources.begin(), sources.end() - std::min(sources.size(), kSources));
    }
    const Operator& op = seen.op;
    const bool is_list = seen.outputs.size() > kFew || op.takes_lists;
    const bool draws = op.is_random && (!op.dropout || number_in(seen.arguments.at(*op.dropout)).value_or(0));
    const char* kind = is_list ? "list" : draws ? "random" : op.casts ? "cast" : "result";
    const uint32_t numbers = hash_of_numbers(seen);
    int64_t row = 0;
    for (size_t at = 0; at < seen.outputs.size(); ++at) {
      if (at == 0 || !(is_list || op.has_scratch))
        row = add(seen, visit.place, kind, at, is_list ? seen.outputs : Tensors{seen.outputs[at]}, numbers,
                  sources);
      maker_of(*seen.outputs[at]) = {row, is_list};
    }
  }

  int64_t add(const Seen& seen, const Place& place, std::string_view kind, size_t at,
              at::ArrayRef<const at::Tensor*> tensors, uint32_t numbers, at::ArrayRef<int64_t> sources) {
    Row row{{site_of(seen, place, kind, at, tensors), static_cast<uint32_t>(calls), numbers, {}},
            open_.readings.size(),
            tensors.size(),
            kind == "list"};
    for (size_t i = 0; i < sources.size(); ++i) row.numbers.sources[i] = rows_ - sources[i];
    for (const at::Tensor* x : tensors) {
      const View view = fusion::may_be_deferred(*x) ? View(readable(*x)) : View(*x);
      open_.readings.push_back(measure(view));
      // Where calls are fused, a reference of ours to a gradient's memory could change which.
      must_launch_ |= !may_wait(view) || fusion::wants(x->key_set() & kBackends, *x);
    }
    open_.rows.push_back(row);
    return rows_++;
  }

  uint32_t site_of(const Seen& seen, const Place& place, std::string_view kind, size_t at,
                   at::ArrayRef<const at::Tensor*> tensors) {
    key_.assign({reinterpret_cast<int64_t>(&seen.op), place.number,
                 static_cast<int64_t>(std::hash<std::string_view>()(kind)), static_cast<int64_t>(at),
                 static_cast<int64_t>(tensors.size())});
    const auto add_shape = [&](const at::Tensor& x) {
      key_.push_back(~static_cast<int64_t>(x.scalar_type()));
      key_.insert(key_.end(), x.sizes().begin(), x.sizes().end());
    };
    add_shape(*tensors[0]);
    for (size_t i = 0; i < std::min(seen.inputs.size(), kFew); ++i) add_shape(*seen.inputs[i]);
    if (const auto found = sites_.find(key_); found != sites_.end()) return found->second;
    const Callback callback;
    const std::vector<int64_t> key = key_;
    const py::object site = ask(owner, "take_site", seen.op.python, arguments_of(seen), place.number, kind,
                                readable(*tensors[0]), tensors.size());
    return sites_[key] = site.cast<uint32_t>();
  }

  void send() {
    open_.sheet = meter_.send();
    sent_.push_back(std::exchange(open_, {}));
    const Callback callback;
    ask(owner, "end_part", step_);
    while (!sent_.empty() && sent_.front().sheet->has_arrived()) receive();
  }

  void receive() {
    const Draft draft = std::move(sent_.front());
    sent_.pop_front();
    draft.sheet->wait();
    std::string bytes;
    std::vector<float> values(1 + samples_);
    for (const Row& row : draft.rows) {
      const Reading* readings = draft.readings.data() + row.first_reading;
      double squares = 0;
      for (size_t i = 0; i < row.readings; ++i) squares += readings[i].squares();
      values[0] = std::sqrt(squares);
      for (int n = 0; n < samples_; ++n) {
        values[1 + n] =
            row.is_list ? std::sqrt(readings[measure::place_of_sample(n, samples_, row.readings)].squares())
                        : readings->samples()[n];
      }
      bytes.append(reinterpret_cast<const char*>(&row.numbers), sizeof(Numbers));
      bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
    }
    const Callback callback;
    ask(owner, "write_part", py::bytes(bytes));
  }

  const int samples_;
  const bool judges_;
  Notes<Maker> makers_;
  Notes<Maker, std::weak_ptr<fusion::Buffer>> deferred_;
  std::vector<int64_t> key_;
  std::unordered_map<std::vector<int64_t>, uint32_t, c10::hash<std::vector<int64_t>>> sites_;
  Draft open_;
  std::deque<Draft> sent_;
  int64_t rows_ = 0, step_ = 0;
  bool must_launch_ = false;
};

}  // namespace

void add_recorder(py::module_& m) {
  py::class_<Recorder, Follower, std::shared_ptr<Recorder>>(m, "Recorder")
      .def(py::init<const py::object&, int, bool, bool>())
      .def_readonly("calls", &Recorder::calls);
}

}  // namespace repro::binding::trace
