// The functions behind torch.ops.repro_native, for callers that skip the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>

namespace repro::binding {

// The hooks leave a thread alone that excludes this key. repro/internals/threads.py says why it is this one.
constexpr c10::DispatchKey kBypass = c10::DispatchKey::Metal;

// Writes y, x or w of y = conv(x, w), for `pass` 0, 1 or 2. See Limits, and plan_conv() for `choice`.
void conv(const at::Tensor& x, const at::Tensor& w, const at::Tensor& y,
          const std::optional<at::Tensor>& bias, int64_t pass, at::IntArrayRef stride,
          at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups, bool tf32, int64_t tier,
          int64_t shared_bytes, int64_t choice);

// Writes out = a @ b + bias.
void gemm(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
          const at::Tensor& out, bool tf32, int64_t tier);

}  // namespace repro::binding
