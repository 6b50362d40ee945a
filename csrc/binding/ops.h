// How our own calls of operators get past the hooks.
#pragma once

#include <c10/core/DispatchKey.h>

namespace repro::binding {

// The hooks leave a thread alone that excludes this key. repro/internals/threads.py says why it is this one.
constexpr c10::DispatchKey kBypass = c10::DispatchKey::Metal;

}  // namespace repro::binding
