// The Python module, and the code behind launch.h and exports.h. The ops register themselves as it loads.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <dlfcn.h>

#include <map>
#include <vector>

#include "binding/exports.h"
#include "binding/launch.h"
#include "common/constants.h"
#include "common/parallel.h"

namespace repro::binding {
namespace {

std::vector<void (*)(py::module_&)>& definitions() {
  static std::vector<void (*)(py::module_&)> all;
  return all;
}

Device current_gpu() {
#ifdef REPRO_CUDA
  return current_device();
#else
  TORCH_CHECK(false, "the native kernels were built without CUDA: put nvcc on PATH and install repro again");
#endif
}

Device within(Device device, Limits limits) {
  const auto highest = static_cast<int64_t>(device.tier);
  TORCH_CHECK_VALUE(limits.tier >= -1 && limits.tier <= highest, "tier is ", limits.tier,
                    ", but this GPU and build have tiers 0 to ", highest,
                    " (0 general, 1 sm80, 2 sm90), or -1 for the best");
  if (limits.tier >= 0) device.tier = static_cast<Tier>(limits.tier);
  if (limits.shared_bytes > 0)
    device.shared_bytes = std::min<int64_t>(device.shared_bytes, limits.shared_bytes);
  return device;
}

std::map<std::string, double> scale_constants(const std::map<std::string, double>& factors) {
  Constants scaled;
  std::map<std::string, double*> fields;
#define REPRO_FIELD(name, value) fields[#name] = &scaled.name;
  REPRO_CONSTANTS(REPRO_FIELD)
#undef REPRO_FIELD
  for (const auto& [name, factor] : factors) {
    TORCH_CHECK_VALUE(fields.count(name), "there is no constant '", name, "'");
    TORCH_CHECK_VALUE(factor >= 0.5 && factor <= 2, "the factor of ", name, " is ", factor,
                      "; expected 0.5 to 2");
    *fields[name] *= factor;
  }
  scaled.changes = constants().changes + 1;
  constants() = scaled;
  std::map<std::string, double> values;
  for (const auto& [name, field] : fields) values[name] = *field;
  return values;
}

}  // namespace

// Through torch's stable C interface, looked up at run time, as a CPU-only torch has nothing to link to.
Stream current_stream(c10::DeviceIndex index) {
  using Getter = int32_t (*)(int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(
        dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  TORCH_CHECK(getter && getter(index, &stream) == 0, "this torch does not give its current CUDA stream");
  return static_cast<Stream>(stream);
}

DType dtype_of(const at::Tensor& tensor, const char* op) {
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return DType::kF16;
    case at::kBFloat16:
      return DType::kBF16;
    case at::kFloat:
      return DType::kF32;
    case at::kDouble:
      return DType::kF64;
    default:
      TORCH_CHECK_TYPE(false, "the native ", op, " takes float16, bfloat16, float32 or float64, not ",
                       tensor.scalar_type());
  }
}

void check_alike(const at::Tensor& tensor, const char* name, const at::Tensor& like, const char* like_name) {
  TORCH_CHECK(tensor.scalar_type() == like.scalar_type(), name, " has dtype ", tensor.scalar_type(), ", but ",
              like_name, " has ", like.scalar_type());
  TORCH_CHECK(tensor.device() == like.device(), name, " is on ", tensor.device(), ", but ", like_name,
              " is on ", like.device());
}

void materialize(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_meta()) return;
  const c10::DeviceGuard guard(tensor.device());  // torch allocates the copy on the current device
  tensor.mutable_data_ptr();
}

Device model_device(Limits limits) { return within({Tier::kSm90, 132, 232448}, limits); }

Launch::Launch(const at::Tensor& tensor, Limits limits)
    : guard_(tensor.device()),
      device_(within(current_gpu(), limits)),
      stream_(current_stream(tensor.get_device())) {}

void* Launch::workspace(int64_t bytes) {
  if (bytes == 0) return nullptr;
  workspace_ = at::empty({bytes}, at::dtype(at::kByte).device(guard_.current_device()));
  return workspace_.data_ptr();
}

Exports::Exports(void (*define)(py::module_&)) { definitions().push_back(define); }

}  // namespace repro::binding

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  using namespace repro;
  set_parallel_for(
      [](int64_t count, int64_t grain, const RangeBody& body) { at::parallel_for(0, count, grain, body); });
  m.def(
      "best_tier",
      [](c10::DeviceIndex index) {
        const c10::DeviceGuard guard(c10::Device(c10::kCUDA, index));
        return static_cast<int>(binding::current_gpu().tier);
      },
      py::arg("index"), "The highest tier that runs on this GPU. Raises if no kernel of this build does.");
  m.def("scale_constants", &binding::scale_constants,
        "For tools/constants.py, while no other thread makes a call. Sets the planners' constants to their "
        "built values times these factors, and returns all of them by name.");
  for (const auto define : binding::definitions()) define(m);
}
