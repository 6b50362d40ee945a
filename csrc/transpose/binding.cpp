// torch.ops.repro_native.copy: checks a call against transpose/copy.h and runs it.
#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include "binding/exports.h"
#include "binding/launch.h"
#include "transpose/plan.h"

namespace repro::binding {
namespace {

using at::Tensor;

CopyParams describe(const Tensor& source, const Tensor& out) {
  check_alike(out, "out", source, "the source");
  TORCH_CHECK_VALUE(out.sizes() == source.sizes(), "out has shape ", out.sizes(), "; expected ",
                    source.sizes());
  TORCH_CHECK_TYPE(source.element_size() <= 16 && !source.is_quantized(), "the native copy does not take ",
                   source.scalar_type());
  CopyParams params{address_of(source), address_of(out), static_cast<int>(source.element_size()), {}};
  for (int64_t d = 0; d < out.dim(); ++d)
    params.axes.push_back({out.size(d), source.stride(d), out.stride(d)});
  return params;
}

void copy(const Tensor& source, const Tensor& out) {
  materialize(out);
  const CopyParams params = describe(source, out);
  if (out.numel() == 0) return;
  at::assert_no_internal_overlap(out);
  at::assert_no_overlap(out, source);
  if (out.is_cpu()) return copy_cpu(params);
  [[maybe_unused]] const Launch launch(out);
#ifdef REPRO_CUDA
  copy_cuda(params, launch.stream());
#endif
}

std::string copy_kernel(const Tensor& source, const Tensor& out) {
  const CopyLayout layout = simplify(describe(source, out));
  return layout.axes.empty() ? "none" : name_of(plan_copy(layout).kernel);
}

void emulate_copy(const Tensor& source, const Tensor& out) {
  TORCH_CHECK_VALUE(out.is_cpu(), "out is on ", out.device(), "; the emulation runs on the CPU only");
  materialize(out);
  emulate_copy_cuda(describe(source, out));
}

const Exports copy_exports([](py::module_& m) {
  m.def("copy_kernel", &copy_kernel, "The CUDA kernel that `copy` would run with these arguments.");
  m.def("emulate_copy", &emulate_copy, "Runs the code of that kernel on CPU tensors, thread by thread.");
});

}  // namespace

TORCH_LIBRARY_FRAGMENT(repro_native, m) {
  m.def("copy(Tensor source, Tensor(a!) out) -> ()");
  m.impl("copy", torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(copy)));
  m.impl("copy", torch::dispatch(c10::DispatchKey::CUDA, TORCH_FN(copy)));
}

}  // namespace repro::binding
