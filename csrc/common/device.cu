#include <mutex>
#include <unordered_map>

#include "common/cuda_check.h"
#include "common/device.h"

namespace repro {
namespace {

// Never launched: the code that the driver picks for it tells which code it will pick for every kernel.
__global__ void probe() {}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, which, index), "cudaDeviceGetAttribute");
  return value;
}

Tier highest_tier([[maybe_unused]] int index) {
  cudaFuncAttributes code{};
  check_cuda(cudaFuncGetAttributes(&code, probe), "loading the native kernels");
#ifdef REPRO_SM90
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, index);
  if (major == 9 && attribute(cudaDevAttrComputeCapabilityMinor, index) == 0) return Tier::kSm90;
#endif
#ifdef REPRO_SM80
  if (code.ptxVersion >= 80) return Tier::kSm80;
#endif
  return Tier::kGeneral;
}

}  // namespace

Device current_device() {
  int index = 0;
  check_cuda(cudaGetDevice(&index), "cudaGetDevice");
  // A new thread has no context until it sets a device, and driver calls such as a tensor map's need one.
  check_cuda(cudaSetDevice(index), "cudaSetDevice");

  static std::mutex mutex;
  static std::unordered_map<int, Device> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(index); found != known.end()) return found->second;
  const Device device{highest_tier(index), attribute(cudaDevAttrMultiProcessorCount, index),
                      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index)};
  return known[index] = device;
}

}  // namespace repro
