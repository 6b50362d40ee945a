// The guard's hook in torch's dispatcher, just above the CPU and CUDA kernels. The first call of each kind
// goes to Python (repro/intercept/hooks.py), which may send later ones straight to torch or to a shortcut.
// A hook is never removed. While no guard or audit is on, it reads one flag and passes the call on.
#include <ATen/Operators.h>
#include <ATen/Parallel.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/library.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "binding/exports.h"
#include "binding/fusion/calls.h"
#include "binding/kinds.h"
#include "binding/ops.h"
#include "binding/python.h"
#include "binding/replay.h"
#include "binding/trace/tap.h"

namespace repro::binding {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using torch::jit::Stack;

constexpr DispatchKeySet kBelowHooks(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
constexpr size_t kMaxKinds = 1 << 15;

// What the hook does with the calls of one operator. `Treatment` in hooks.py describes the fields.
struct Treatment {
  int64_t pass_below = 0;
  bool predicts = false, exclusive = false;
};

// Python's answer for the later calls of one kind: a `Settled` of routing.py.
struct Settled {
  Settled(const Kind& kind, const py::object& answer)
      : words(kind.words()),
        has_shortcut(!answer.attr("shortcut").is_none()),
        covers_backward(answer.attr("covers_backward").cast<bool>()),
        in_summary(py::len(answer.attr("left")) + py::len(answer.attr("taken")) > 0 ||
                   !answer.attr("unchecked").is_none()),
        wants_replay(py::len(answer.attr("taken")) > 0),
        answer(answer.inc_ref()) {}
  ~Settled();

  const Kind::Words words;
  const bool has_shortcut, covers_backward, in_summary;
  std::atomic<bool> wants_replay;  // the shortcut is recorded the first time that it runs
  const py::handle answer;
  // The rest is used with the mutex held.
  std::unique_ptr<Replay> replay;
  int64_t replays = 0;  // since Python last asked
  bool is_met = false;  // it is in `Shared::met`
};

// All that the hook knows for one combination of guard settings. Python keeps it while guards come and go.
struct Table {
  std::vector<Treatment> treatments;  // by the index of the hook
  int64_t limit;                      // the extent from which a tensor is large
  fusion::Settings fusion;
  std::unordered_map<uint64_t, std::shared_ptr<Settled>> settled = {};  // by the hash of the kind
};

// The state of the process. It is never destroyed, since threads outlive exit().
struct Shared {
  std::atomic<bool> awake = false;  // a watcher is on, or a backward pass may still need a removed guard
  std::atomic<bool> passes_differ = false;  // a backward pass may need another table than its thread has
  std::atomic<uint64_t> version = 1;        // changes whenever a thread may need another table
  std::atomic<int64_t> common_limit = 0;    // that of `common` while every thread uses that table, and else 0

  // Used with the GIL held.
  std::shared_ptr<Table> common;
  std::deque<std::atomic<bool>> only_large;  // for each hook, whether `common` wants only its large calls
  py::handle find_table, on_call, on_large, cover;
  std::unordered_map<std::string, size_t> hooks;  // the index of each, by the name of its operator

  std::mutex mutex;                                    // for the rest, and for every table's settled kinds
  std::vector<std::shared_ptr<Settled>> met;           // since Python last asked, for the guards' summaries
  std::vector<py::handle> garbage;                     // references to drop once we hold the GIL
  std::unordered_set<c10::OperatorHandle> unreported;  // operators that Python has not been told of
};

Shared& shared = *new Shared;

// A thread may drop the last reference while it ends, when it must not wait for the GIL.
Settled::~Settled() {
  const std::lock_guard lock(shared.mutex);
  shared.garbage.push_back(answer);
}

void change_version() {
  shared.common_limit = 0;
  ++shared.version;
}

// Most calls then need no look at their thread's state.
void make_common(const std::shared_ptr<Table>& table) {
  if (std::exchange(shared.common, table) != table) {
    for (size_t i = 0; i < table->treatments.size(); ++i)
      shared.only_large[i] = table->treatments[i].pass_below == INT64_MAX && !table->treatments[i].predicts;
  }
  shared.common_limit = table->limit;
}

// The table that this thread uses. It is null if no guard or audit wants the thread's calls.
struct Current {
  uint64_t version = 0;
  int backward_pass = -1;
  std::shared_ptr<Table> table;
};

// Null if the call goes straight to torch. A thread asks Python for its table once after each change.
C10_ALWAYS_INLINE const Current* current_for(DispatchKeySet keys) {
  if (!shared.awake.load(std::memory_order_relaxed)) return nullptr;
  if (!is_on_device(keys) || c10::impl::tls_is_dispatch_key_excluded(kBypass) || at::in_parallel_region())
    return nullptr;
  thread_local Current current;
  const uint64_t version = shared.version;
  const int backward_pass = shared.passes_differ ? torch::autograd::get_current_graph_task_id() : -1;
  if (C10_UNLIKELY(current.version != version || current.backward_pass != backward_pass)) {
    const py::gil_scoped_acquire gil;
    const py::object table = shared.find_table();
    current = {version, backward_pass, table.is_none() ? nullptr : table.cast<std::shared_ptr<Table>>()};
    if (current.table && !shared.passes_differ && shared.version == version) make_common(current.table);
  }
  return current.table ? &current : nullptr;
}

// Null if the kind is not settled. The caller holds the mutex.
const std::shared_ptr<Settled>* find_settled(const Table& table, const Kind& kind) {
  const auto found = table.settled.find(kind.hash());
  if (found == table.settled.end() || found->second->words != kind.words()) return nullptr;
  Settled& settled = *found->second;
  if (settled.in_summary && !std::exchange(settled.is_met, true)) shared.met.push_back(found->second);
  return &found->second;
}

py::tuple to_python(at::ArrayRef<IValue> arguments, const c10::FunctionSchema& schema) {
  py::tuple values(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i)
    values[i] = binding::to_python(arguments[i], schema.arguments()[i]);
  return values;
}

void push_results(const py::object& result, const c10::FunctionSchema& schema, Stack* stack) {
  const auto& returns = schema.returns();
  for (size_t i = 0; i < returns.size(); ++i)
    stack->push_back(
        torch::jit::toIValue(returns.size() == 1 ? result : result[py::int_(i)], returns[i].type()));
}

template <class Values>
bool holds_large(const Values& values, int64_t limit) {
  return any_tensor(values, [&](const at::Tensor& x) { return extent(x) >= limit; });
}

// Whether no two tensors share memory, and none has a pending negation. A kind does not say that, and what a
// call in place must do depends on it.
bool are_apart(at::ArrayRef<IValue> arguments) {
  c10::SmallVector<const c10::StorageImpl*, 8> storages;
  return !any_tensor(arguments, [&](const at::Tensor& x) {
    storages.push_back(x.storage().unsafeGetStorageImpl());
    return x.is_neg() || std::count(storages.begin(), storages.end(), storages.back()) > 1;
  });
}

class Hook final : public c10::OperatorKernel {
 public:
  Hook(std::string name, size_t index)
      : name_(std::move(name)), index_(index), only_large_(shared.only_large[index]) {}

  // The quickest way past the hook. Returns the limit for the call's results, or 0 if it must look closer.
  template <class... Args>
  C10_ALWAYS_INLINE int64_t limit_if_plain(DispatchKeySet keys, const Args&... args) const {
    const int64_t limit = shared.common_limit.load(std::memory_order_acquire);
    const bool is_plain = limit && only_large_.load(std::memory_order_relaxed) && is_on_device(keys);
    return is_plain && !(may_be_large(args, limit) || ...) ? limit : 0;
  }

  // Whether the tensors of a call are so small that it goes straight to torch.
  template <class... Args>
  C10_ALWAYS_INLINE static bool is_small(const Table& table, Treatment treatment, const Args&... args) {
    const auto is_big = [&](const at::Tensor& x) {
      return extent(x) >= table.limit ||
             (treatment.pass_below != INT64_MAX && x.numel() * x.element_size() >= treatment.pass_below);
    };
    return treatment.pass_below != 0 && !(any_tensor(args, is_big) || ...);
  }

  Treatment treatment_in(const Table& table) const {
    return index_ < table.treatments.size() ? table.treatments[index_] : Treatment();
  }

  static DispatchKeySet excluded_by(Treatment treatment) {
    return treatment.exclusive ? DispatchKeySet(kBypass) : DispatchKeySet();
  }

  // Whether a typed call is of a settled kind that needs nothing of ours.
  template <class... Args>
  C10_NOINLINE bool lets_pass(const Table& table, Treatment treatment, const Args&... args) const {
    Kind kind(index_, treatment.exclusive);
    (kind.add(args), ...);
    const std::lock_guard lock(shared.mutex);
    const auto* settled = find_settled(table, kind);
    return settled && !(*settled)->has_shortcut && !((*settled)->covers_backward && may_be_recorded());
  }

  // Small tensors have made a large result. Python checks the first of each kind, and mends it in place.
  void review(const c10::OperatorHandle& op, DispatchKeySet keys, at::ArrayRef<IValue> arguments,
              Stack results) const {
    const Current* now = current_for(keys);
    if (!now) return;
    const Current current = *now;
    const Kind kind = kind_of(arguments, op.schema(), treatment_in(*current.table));
    std::unique_lock lock(shared.mutex);
    const auto* found = find_settled(*current.table, kind);
    const bool covers_backward = found && (*found)->covers_backward;
    lock.unlock();
    if (covers_backward && may_be_recorded()) cover(arguments, op.schema());
    if (found) return;
    const py::gil_scoped_acquire gil;
    const py::object later = shared.on_large(name_, to_python(arguments, op.schema()),
                                             torch::jit::createPyObjectForStack(std::move(results)));
    if (!later.is_none()) keep(current, kind, std::make_shared<Settled>(kind, later));
  }

  // The whole hook, for a call whose arguments are on a stack.
  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
    keys = keys & kBelowHooks;
    if (trace::wants()) return trace::follow_from_hook(op, stack, [&] { (*this)(op, keys, stack); });
    if (!fusion::wants(keys, torch::jit::last(*stack, op.schema().arguments().size())))
      return route(op, keys, stack);
    const auto covers = [&] {
      if (may_be_recorded()) cover(torch::jit::last(*stack, op.schema().arguments().size()), op.schema());
    };
    fusion::call(op, keys, stack, [&] { route(op, keys, stack); }, covers);
  }

 private:
  void route(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) const {
    const Current* current = current_for(keys);
    if (!current) return op.redispatchBoxed(keys, stack);
    const auto& schema = op.schema();
    const auto arguments = torch::jit::last(*stack, schema.arguments().size());
    const Treatment treatment = treatment_in(*current->table);
    const int64_t limit = current->table->limit;
    if (is_small(*current->table, treatment, arguments) &&
        !(treatment.predicts && ResultBound(arguments).elements() >= limit)) {
      const c10::SmallVector<IValue, 12> kept(arguments.begin(), arguments.end());
      op.redispatchBoxed(keys, stack);
      const auto results = torch::jit::last(*stack, schema.returns().size());
      if (holds_large(results, limit)) review(op, keys, kept, results.vec());
      return;
    }

    const Kind kind = kind_of(arguments, schema, treatment);
    std::unique_lock lock(shared.mutex);
    const auto* found = find_settled(*current->table, kind);
    const std::shared_ptr<Settled> settled = found ? *found : nullptr;
    const Replay* replay = settled ? settled->replay.get() : nullptr;
    if (replay) ++settled->replays;
    lock.unlock();
    if (!settled) return settle(*current, kind, op, keys, stack);
    if (settled->covers_backward && may_be_recorded()) cover(arguments, schema);
    if (settled->has_shortcut) return take_shortcut(*settled, replay, schema, stack);
    const c10::impl::ExcludeDispatchKeyGuard bypass(excluded_by(treatment));
    op.redispatchBoxed(keys, stack);
  }

  Kind kind_of(at::ArrayRef<IValue> arguments, const c10::FunctionSchema& schema, Treatment treatment) const {
    Kind kind(index_, treatment.exclusive);
    for (size_t i = 0; i < arguments.size(); ++i)
      kind.add_value(arguments[i], !treatment.exclusive && takes_scalars(schema.arguments()[i]));
    return kind;
  }

  static bool takes_scalars(const c10::Argument& argument) {
    const auto inner = argument.type()->containedTypes();  // of an optional or a list
    return (inner.empty() ? argument.type() : inner[0])->kind() == c10::NumberType::Kind;
  }

  // Has Python mark the call's autograd node. The calls inside an autograd.Function share one node.
  void cover(at::ArrayRef<IValue> arguments, const c10::FunctionSchema& schema) const {
    thread_local uint64_t covered = UINT64_MAX;  // the thread's next sequence number at the last mark
    const auto needs_gradient = [](const at::Tensor& x) { return x.requires_grad(); };
    if (covered == at::sequence_number::peek()) return;
    if (at::GradMode::is_enabled() && !any_tensor(arguments, needs_gradient)) return;
    const Unseen unseen;
    const py::gil_scoped_acquire gil;
    shared.cover(name_, to_python(arguments, schema));
    covered = at::sequence_number::peek();
  }

  static void take_shortcut(Settled& settled, const Replay* replay, const c10::FunctionSchema& schema,
                            Stack* stack) {
    const Unseen unseen;
    const bool is_usual =
        !schema.is_mutable() || are_apart(torch::jit::last(*stack, schema.arguments().size()));
    if (replay && is_usual) return replay->run(stack, false);
    const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
    const auto in_python = [&] {
      const py::gil_scoped_acquire gil;
      push_results(settled.answer.attr("shortcut")(to_python(arguments, schema)), schema, stack);
    };
    if (!is_usual || !settled.wants_replay.exchange(false)) return in_python();
    auto recorded = Replay::record(
        arguments, [&] { return in_python(), torch::jit::last(*stack, schema.returns().size()); });
    const std::lock_guard lock(shared.mutex);
    settled.replay = std::move(recorded);
  }

  // Has Python run the call, and keeps its answer for later calls of this kind. `current` is a copy, since
  // the calls that Python makes may change the thread's table.
  void settle(const Current current, const Kind& kind, const c10::OperatorHandle& op, DispatchKeySet keys,
              Stack* stack) const {
    const DispatchKeySet excluded = excluded_by(treatment_in(*current.table));
    keep(current, kind, ask_python(kind, op, keys, excluded, stack));
  }

  static void keep(const Current& current, const Kind& kind, std::shared_ptr<Settled> settled) {
    if (!settled || shared.version != current.version) return;  // the answer may be for other watchers
    auto& all = current.table->settled;
    decltype(Table::settled) forgotten;  // freed after the mutex, which their destructors take
    const std::lock_guard lock(shared.mutex);
    if (all.size() >= kMaxKinds) forgotten.swap(all);
    all[kind.hash()].swap(settled);
  }

  // Leaves the results on the stack. Returns null if later calls of this kind must go to Python too.
  std::shared_ptr<Settled> ask_python(const Kind& kind, const c10::OperatorHandle& op, DispatchKeySet keys,
                                      DispatchKeySet excluded, Stack* stack) const {
    const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    Stack results;
    std::exception_ptr failure;  // of torch's kernel, to be raised again as it was

    const py::gil_scoped_acquire gil;
    py::object from_torch;
    const py::cpp_function original([&] {
      try {
        const py::gil_scoped_release no_gil;
        const c10::impl::ExcludeDispatchKeyGuard bypass(excluded);
        results = arguments;
        op.redispatchBoxed(keys, &results);
      } catch (...) {
        failure = std::current_exception();
        throw std::runtime_error("torch's kernel failed");
      }
      return from_torch = torch::jit::createPyObjectForStack(Stack(results));
    });
    py::tuple answer;
    try {
      answer = shared.on_call(name_, to_python(arguments, op.schema()), original);
    } catch (const py::error_already_set& error) {
      if (failure && error.matches(PyExc_RuntimeError)) std::rethrow_exception(failure);
      throw;
    }
    const py::object result = answer[0], later = answer[1];
    if (from_torch && result.is(from_torch)) {
      std::move(results.begin(), results.end(), std::back_inserter(*stack));
    } else {
      push_results(result, op.schema(), stack);
    }
    return later.is_none() ? nullptr : std::make_shared<Settled>(kind, later);
  }

  const std::string name_;
  const size_t index_;
  const std::atomic<bool>& only_large_;
};

// A hook with the operator's own C++ signature. It puts the arguments on a stack only if Python needs them.
template <class Result, class... Args>
torch::CppFunction typed_hook(const c10::OperatorHandle& handle, std::unique_ptr<Hook> owned,
                              Result (*)(Args...)) {
  const auto op = handle.typed<Result(Args...)>();
  const Hook* hook = owned.get();
  const auto boxed = c10::BoxedKernel::makeFromFunctor(std::move(owned));
  return torch::CppFunction([=](DispatchKeySet keys, Args... args) -> Result {
    keys = keys & kBelowHooks;
    const auto on_stack = [&]() -> Result {
      return c10::impl::BoxedKernelWrapper<Result(Args...)>::call(boxed, op, keys, args...);
    };
    if (C10_UNLIKELY(fusion::wants(keys, args...) || trace::wants())) return on_stack();
    int64_t limit = hook->limit_if_plain(keys, args...);  // from which the result is reviewed; 0 for never
    const Current* current = limit ? nullptr : current_for(keys);
    std::optional<c10::impl::ExcludeDispatchKeyGuard> bypass;
    if (current) {
      const Table& table = *current->table;
      const Treatment treatment = hook->treatment_in(table);
      if (!treatment.predicts && Hook::is_small(table, treatment, args...)) {
        limit = table.limit;
      } else if (!treatment.predicts && hook->lets_pass(table, treatment, args...)) {
        bypass.emplace(Hook::excluded_by(treatment));
      } else {
        return on_stack();
      }
    }
    Result result = op.redispatch(keys, args...);
    if (C10_UNLIKELY(limit && may_be_large(result, limit) && holds_large(result, limit))) {
      Stack results;
      c10::impl::push_outputs<std::decay_t<Result>, false>::copy(result, &results);
      hook->review(op, keys, c10::impl::boxArgs<Args...>(args...), std::move(results));
    }
    return result;
  });
}

// Two of aten's operators have the same C++ signature if this text is the same.
std::string types_of(const c10::FunctionSchema& schema) {
  std::string text;
  for (const auto* list : {&schema.arguments(), &schema.returns()}) {
    for (const c10::Argument& each : *list) {
      const c10::AliasInfo* alias = each.alias_info();
      text += each.real_type()->str() + (alias && alias->isWrite() ? "!," : ",");
    }
    text += "->";
  }
  return text;
}

template <class Model, class... Others>
torch::CppFunction hook_like(const c10::OperatorHandle& op, const std::string& types,
                             std::unique_ptr<Hook> hook) {
  static const std::string own =
      types_of(c10::Dispatcher::singleton().findSchemaOrThrow(Model::name, Model::overload_name).schema());
  if (types == own) return typed_hook(op, std::move(hook), &Model::call);
  if constexpr (sizeof...(Others) > 0) return hook_like<Others...>(op, types, std::move(hook));
  return torch::CppFunction::makeFromBoxedFunctor(std::move(hook));
}

// An operator of aten gets a typed hook if it has the signature of one of these, which models call most.
// The list only saves time: any other gets a boxed one.
torch::CppFunction hook_for(const std::string& name, size_t index) {
  using namespace at::_ops;
  const auto op = c10::Dispatcher::singleton().findOp(torch::jit::parseName(name)).value();
  if (name.rfind("aten::", 0) == 0) {
    try {
      return hook_like<
          at::_ops::neg, relu_, mm, mul__Tensor, add_Tensor, add__Tensor, pow_Tensor_Scalar, fill__Scalar,
          where_self, masked_fill__Scalar, threshold_backward, gelu, gelu_backward, copy_, at::_ops::cat,
          mean_dim, sum_IntList_out, at::_ops::clamp, index_select, index_Tensor, native_dropout, addmm,
          convolution, _convolution, cudnn_convolution, native_layer_norm, native_group_norm, _softmax,
          _scaled_dot_product_flash_attention, _scaled_dot_product_efficient_attention,
          _scaled_dot_product_cudnn_attention, _flash_attention_forward, _efficient_attention_forward,
          convolution_backward, native_batch_norm, native_batch_norm_backward, native_group_norm_backward,
          native_layer_norm_backward, constant_pad_nd, reflection_pad2d, reflection_pad2d_backward,
          upsample_nearest1d, upsample_nearest2d, upsample_nearest3d, upsample_linear1d, upsample_bilinear2d,
          upsample_trilinear3d, upsample_nearest1d_backward, upsample_nearest2d_backward,
          upsample_nearest3d_backward, upsample_linear1d_backward, upsample_bilinear2d_backward,
          upsample_trilinear3d_backward>(op, types_of(op.schema()), std::make_unique<Hook>(name, index));
    } catch (const c10::Error&) {  // torch has found that its C++ signature differs after all
    }
  }
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Hook>(name, index));
}

void add_hook(const std::string& name) {
  if (shared.hooks.count(name)) return;
  auto* library = new torch::Library(torch::Library::IMPL, name.substr(0, name.find("::")),
                                     DispatchKey::BackendSelect, __FILE__, __LINE__);  // never destroyed
  shared.only_large.emplace_back(false);
  library->impl(name.c_str(), hook_for(name, shared.hooks.size()));
  shared.hooks.emplace(name, shared.hooks.size());
}

// torch tells this of the operators that exist, and of each later one when it is defined.
class Listener final : public c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    const std::lock_guard lock(shared.mutex);
    shared.unreported.insert(op);
    change_version();
  }

  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    const std::lock_guard lock(shared.mutex);
    shared.unreported.erase(op);
  }
};

// An operator is defined before its kernels are, so one that has none yet stays for the next time.
void take_new_operators(py::list into) {
  std::vector<std::string> names;
  std::unique_lock lock(shared.mutex);
  for (auto op = shared.unreported.begin(); op != shared.unreported.end();) {
    bool has_kernel = false;
    for (const DispatchKey key : {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::CompositeExplicitAutograd,
                                  DispatchKey::CompositeExplicitAutogradNonFunctional})
      has_kernel |= op->hasKernelForDispatchKey(key);
    if (has_kernel) names.push_back(c10::toString(op->operator_name()));
    // The others here will get none, and each guard would have to look at hundreds of them again.
    const bool done = has_kernel || op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
                      op->hasKernelForDispatchKey(DispatchKey::QuantizedCPU);
    op = done ? shared.unreported.erase(op) : std::next(op);
  }
  lock.unlock();
  for (const std::string& name : names) into.append(name);
}

void take_met(py::list into) {
  std::vector<std::shared_ptr<Settled>> met;
  std::vector<py::handle> garbage;
  std::unique_lock lock(shared.mutex);
  met.swap(shared.met);
  garbage.swap(shared.garbage);
  std::vector<std::pair<py::handle, int64_t>> uses;
  for (const auto& settled : met) {
    settled->is_met = false;
    uses.emplace_back(settled->answer, std::exchange(settled->replays, 0));
  }
  lock.unlock();
  for (const auto& use : uses) into.append(use);
  for (const py::handle& object : garbage) object.dec_ref();
}

std::shared_ptr<Table> make_table(const py::function& treatment_of, int64_t limit, int64_t fused_bytes,
                                  bool fuses_on_cpu) {
  const auto hooks = shared.hooks;  // a copy, since other threads may add hooks while Python runs
  auto table = std::make_shared<Table>(
      Table{std::vector<Treatment>(hooks.size()), limit, {fused_bytes, limit, fuses_on_cpu}});
  for (const auto& [name, index] : hooks) {
    const auto [pass_below, predicts, exclusive] = treatment_of(name).cast<std::tuple<int64_t, bool, bool>>();
    table->treatments[index] = {pass_below, predicts, exclusive};
  }
  return table;
}

// torch's set of a graph's nodes may lack the root, so the running node is added.
std::vector<std::pair<uint64_t, uint64_t>> nodes_of_backward_pass() {
  std::vector<std::pair<uint64_t, uint64_t>> nodes;
  if (const auto node = torch::autograd::get_current_node())
    nodes.emplace_back(node->thread_id(), node->sequence_nr());
  if (const auto* graph = torch::autograd::get_current_graph_task_nodes_in_graph()) {
    for (const auto* node : *graph) nodes.emplace_back(node->thread_id(), node->sequence_nr());
  }
  return nodes;
}

const Exports hooks_exports([](py::module_& m) {
  m.def(
      "start_hooks",
      [](py::handle find_table, py::handle on_call, py::handle on_large, py::handle cover) {
        if (!shared.find_table) {
          new auto(c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>()));
          pthread_atfork([] { shared.mutex.lock(); }, [] { shared.mutex.unlock(); },
                         [] { shared.mutex.unlock(); });
        }
        shared.find_table = find_table.inc_ref();
        shared.on_call = on_call.inc_ref();
        shared.on_large = on_large.inc_ref();
        shared.cover = cover.inc_ref();
      },
      "Gives the hooks the Python functions that they call.");
  m.def("add_hook", &add_hook, "Hooks the operator of this name, unless it is hooked already.");
  m.def(
      "wake_hooks",
      [](bool awake, bool passes_differ) {
        shared.passes_differ = passes_differ;
        change_version();
        shared.awake = awake;
      },
      "Makes each thread ask for its table again. Hooks that are not awake pass every call on.");
  py::class_<Table, std::shared_ptr<Table>>(m, "HookTable").def(py::init(&make_table));
  m.def("take_new_operators", &take_new_operators,
        "Appends the operators that have got a kernel since the last time.");
  m.def("take_met", &take_met,
        "Appends each answer for a summary that was used since then, and how often it was replayed.");
  m.def("this_thread", &at::RecordFunction::currentThreadId, "As autograd numbers the threads.");
  m.def("nodes_of_backward_pass", &nodes_of_backward_pass,
        "The thread and the sequence number of each node in the backward pass that this thread is running.");
});

}  // namespace

std::optional<fusion::Settings> fusion::settings_for(DispatchKeySet keys) {
  const Current* current = current_for(keys);
  return current && current->table->fusion.least_bytes ? std::optional(current->table->fusion) : std::nullopt;
}

}  // namespace repro::binding
