// The tap in torch's dispatcher, below autograd and above the guard. It hands each call to the followers.
#include "binding/trace/tap.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/library.h>

#include "binding/exports.h"
#include "binding/fusion/driver.h"
#include "binding/launch.h"
#include "binding/python.h"
#include "binding/trace/follower.h"

namespace repro::binding::trace {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;
using Followers = c10::SmallVector<std::shared_ptr<Follower>, 2>;

constexpr DispatchKeySet kBelowTap(DispatchKeySet::FULL_AFTER, DispatchKey::Fake);

// The state of the process. It is never destroyed, since threads outlive exit().
struct Tapping {
  std::atomic<bool> has_followers = false, has_new_operators = false, has_hooks = false;
  // The rest is used with a Lock and the GIL held.
  py::handle operator_of, is_compiling, tap_new_operators, on_capture, on_failure, add_hooks;
  py::handle context_owner, context_name;  // `context_slot` in repro/internals/compiler.py
  Followers* followers = new Followers;
  std::optional<c10::Device> last_gpu;
  std::unordered_map<c10::OperatorHandle, const Operator*> operators;
};

Tapping& tapping = *new Tapping;
thread_local bool below_python = false;

// While a CUDA graph is captured, no kernel runs and no event may be asked.
bool is_capturing() {
  return tapping.last_gpu && fusion::is_capturing(current_stream(tapping.last_gpu->index()));
}

// It asks Python only if Dynamo has a context on this thread.
bool is_compiling() {
  static const py::handle variables = PyUnicode_InternFromString("__dict__");
  PyObject* context = PyDict_GetItem(tapping.context_owner.attr(variables).ptr(), tapping.context_name.ptr());
  return context && context != Py_None && tapping.is_compiling().cast<bool>();
}

class NewOperators final : public c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override {
    tapping.has_new_operators = true, tapping.has_hooks = false;
  }
  void onOperatorDeregistered(const c10::OperatorHandle&) override {}
};

// One call, as all followers see it. Its methods need a Lock and the GIL, and its end needs the GIL.
class Passage {
 public:
  Passage(const Operator& op, at::ArrayRef<IValue> arguments)
      : arguments_(arguments.begin(), arguments.end()),
        seen_(op, arguments_),
        followers_(*tapping.followers) {}

  void before() {
    find_streams(seen_.inputs), find_streams(seen_.written);
    if (is_captured()) return;
    visits_.resize(followers_.size());
    for_each([&](Follower& follower, Follower::Visit& visit) {
      visit.place = follower.places.of_this_call();
      if (follower.is_on) follower.before(seen_, visit);
    });
  }

  void after(at::ArrayRef<IValue> results) {
    seen_.set_results(results);
    if (visits_.empty() || (find_streams(seen_.outputs) && is_captured())) return;
    for_each([&](Follower& follower, Follower::Visit& visit) { follower.after(seen_, visit); });
  }

 private:
  // Returns whether it has found a new one.
  bool find_streams(const Tensors& tensors) {
    const size_t before = streams_.size();
    for (const at::Tensor* x : tensors) {
      if (!x->is_cuda() || (!streams_.empty() && streams_.back().device() == x->device())) continue;
      streams_.push_back(fusion::stream_on(x->device()));
      tapping.last_gpu = x->device();
    }
    return streams_.size() > before;
  }

  static bool is_captured() { return is_capturing() && (tapping.on_capture(), true); }

  // Any operator can come here, and the model's run must go on.
  template <class Body>
  void for_each(const Body& body) {
    for (size_t i = 0; i < followers_.size(); ++i) {
      Follower& follower = *followers_[i];
      if (!follower.is_on) continue;
      try {
        for (const c10::Stream& stream : streams_) follower.meet(stream);
        body(follower, visits_[i]);
      } catch (const py::error_already_set& error) {
        if (!error.matches(PyExc_Exception)) throw;
        tapping.on_failure(follower.owner, error.value(), seen_.op.python);
      } catch (const std::exception& error) {
        const std::string_view text = error.what();
        const py::object reason = py::handle(PyExc_RuntimeError)(text.substr(0, text.find('\n')));
        tapping.on_failure(follower.owner, reason, seen_.op.python);
      }
    }
  }

  const c10::SmallVector<IValue, 12> arguments_;
  Seen seen_;
  const Followers followers_;
  c10::SmallVector<Follower::Visit, 1> visits_;
  c10::SmallVector<c10::Stream, 1> streams_;
};

// `run` makes the call with no lock held, and returns its results. `operator_of` may return null.
template <class OperatorOf, class Run>
void follow(const OperatorOf& operator_of, at::ArrayRef<IValue> arguments, const Run& run) {
  std::optional<Passage> passage;
  try {
    {
      const fusion::Lock lock;
      const py::gil_scoped_acquire gil;
      if (const Operator* op = operator_of()) passage.emplace(*op, arguments).before();
    }
    const at::ArrayRef<IValue> results = run();
    if (!passage) return;
    const fusion::Lock lock;
    const py::gil_scoped_acquire gil;
    passage->after(results);
    passage.reset();
  } catch (...) {
    const py::gil_scoped_acquire gil;
    passage.reset();
    throw;
  }
}

void follow_call(const c10::OperatorHandle& op, Stack* stack, c10::function_ref<void()> run) {
  const auto restore =
      c10::make_scope_exit([before = std::exchange(below_python, false)] { below_python = before; });
  if (!tapping.has_followers || c10::impl::tls_is_dispatch_key_excluded(kBypass)) return run();
  const c10::FunctionSchema& schema = op.schema();
  const auto operator_of = [&]() -> const Operator* {
    if (is_compiling()) return nullptr;
    if (tapping.has_new_operators.exchange(false)) tapping.tap_new_operators();
    const Operator*& known = tapping.operators[op];
    return known ? known
                 : known = new Operator(tapping.operator_of(c10::toString(op.operator_name())), schema);
  };
  follow(operator_of, torch::jit::last(*stack, schema.arguments().size()),
         [&] { return run(), torch::jit::last(*stack, schema.returns().size()); });
}

void tap(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard untapped(DispatchKey::Fake);
  const auto run = [&] { op.redispatchBoxed(keys & kBelowTap, stack); };
  if (!keys.has(DispatchKey::Python) && !keys.has(DispatchKey::PythonDispatcher))
    return follow_call(op, stack, run);
  bool is_followed = tapping.has_followers;
  if (is_followed) {
    const py::gil_scoped_acquire gil;
    is_followed = !is_compiling();
    if (is_followed && !tapping.has_hooks.exchange(true)) tapping.add_hooks();
  }
  ++calls_in_python;
  const auto restore = c10::make_scope_exit(
      [before = std::exchange(below_python, is_followed)] { below_python = before, --calls_in_python; });
  run();
}

void add_tap(const std::string& name) {
  auto* library = new torch::Library(torch::Library::IMPL, name.substr(0, name.find("::")), DispatchKey::Fake,
                                     __FILE__, __LINE__);  // never destroyed
  library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&tap>());
}

void follow_graph(const py::handle& graph, const std::vector<at::Tensor>& inputs, const py::function& run) {
  static const Operator* const known = new Operator(graph);
  Stack results;
  follow([] { return known; }, Stack(inputs.begin(), inputs.end()),
         [&] {
           for (at::Tensor& x : run().cast<std::vector<at::Tensor>>()) results.emplace_back(std::move(x));
           return at::ArrayRef<IValue>(results);
         });
}

void set_followers(const std::vector<std::shared_ptr<Follower>>& followers) {
  const fusion::Lock lock;
  for (const auto& each : *tapping.followers) each->is_on = false;
  for (const auto& each : followers) each->is_on = true;
  std::exchange(*tapping.followers, Followers(followers.begin(), followers.end()));
  tapping.has_followers = !followers.empty();
}

void tell_revealed(const fusion::Buffer& buffer, const c10::Storage& storage) {
  for (const auto& each : *tapping.followers) each->revealed(buffer, storage);
}

const Exports tap_exports([](py::module_& m) {
  m.def(
      "start_tap",
      [](py::handle call, py::handle operator_of, py::handle is_compiling, py::handle tap_new_operators,
         py::handle on_capture, py::handle on_failure, py::handle add_hooks, py::handle context_owner,
         py::handle context_name) {
        tapping.context_owner = context_owner.inc_ref(), tapping.context_name = context_name.inc_ref();
        tapping.operator_of = operator_of.inc_ref(), tapping.is_compiling = is_compiling.inc_ref();
        tapping.tap_new_operators = tap_new_operators.inc_ref();
        tapping.on_capture = on_capture.inc_ref(), tapping.on_failure = on_failure.inc_ref();
        call_uncompiled = call.inc_ref(), tapping.add_hooks = add_hooks.inc_ref();
        fusion::on_reveal = tell_revealed;
        new auto(c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<NewOperators>()));
        // A forked child must not touch its parent's events, so it leaks the followers.
        pthread_atfork(nullptr, nullptr, [] {
          tapping.followers = new Followers, tapping.has_followers = false, tapping.last_gpu.reset();
        });
      },
      "Gives the tap the Python functions that it calls. Call it once.");
  m.def("add_tap", &add_tap, "Taps the operator of this name.");
  m.def("follow_graph", &follow_graph, "Follows `run()`, which returns a list of tensors, as one call.");
  m.def("set_followers", &set_followers);
  m.def(
      "flush_followers",
      [] {
        const fusion::Lock lock;
        if (is_capturing()) return;
        for (const auto& each : Followers(*tapping.followers)) each->flush();
      },
      "Call it before a kernel that the tap does not see.");
  py::class_<Follower, std::shared_ptr<Follower>>(m, "Follower").def("finish", [](Follower& follower) {
    const fusion::Lock lock;
    follower.finish();
  });
  add_first_nan(m);
  add_recorder(m);
});

}  // namespace

bool is_below_python() { return below_python; }

void follow_from_hook(const c10::OperatorHandle& op, Stack* stack, c10::function_ref<void()> run) {
  const c10::impl::ExcludeDispatchKeyGuard untapped(DispatchKey::Fake);
  follow_call(op, stack, run);
}

}  // namespace repro::binding::trace
