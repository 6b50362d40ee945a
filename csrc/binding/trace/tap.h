// The tap's part of the guard's hook. A tensor subclass or a dispatch mode makes its calls with the tap's key
// turned off, so those are followed from the hook, which lies below them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <atomic>

namespace repro::binding::trace {

inline std::atomic<int> calls_in_python = 0;  // of all threads, that such code has taken from the tap

bool is_below_python();  // whether this thread is in one of those, and in no call that is followed

inline bool wants() { return calls_in_python.load(std::memory_order_relaxed) && is_below_python(); }

// `run` makes the call whose arguments are on the stack.
void follow_from_hook(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::function_ref<void()> run);

}  // namespace repro::binding::trace
