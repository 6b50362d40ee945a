// The few functions of the CUDA driver that fused kernels need. They are looked up at run time.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include "common/device.h"

namespace repro::binding::fusion {

template <class... Args>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name)
      : name_(name),
        function_(reinterpret_cast<int (*)(Args...)>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name))) {}

  void operator()(Args... args) const {
    TORCH_CHECK(function_, "the CUDA driver has no ", name_);
    const int error = function_(args...);
    TORCH_CHECK(error == 0, "CUDA error: ", name_, " failed with the driver's code ", error);
  }

 private:
  const char* name_;
  int (*function_)(Args...);
};

// A new thread has no context until the CUDA runtime first needs one.
inline void need_context(int device) {
  static const DriverFunction<void**> get("cuCtxGetCurrent");
  static const DriverFunction<void**, int> retain("cuDevicePrimaryCtxRetain");
  static const DriverFunction<void*> set("cuCtxSetCurrent");
  void* context = nullptr;
  get(&context);
  if (context) return;
  retain(&context, device);
  set(context);
}

inline bool is_capturing(Stream stream) {
  static const DriverFunction<Stream, int*> ask("cuStreamIsCapturing");
  int status = 0;
  if (stream) ask(stream, &status);  // the default stream cannot be captured
  return status != 0;
}

inline void launch_kernel(void* kernel, unsigned blocks, unsigned threads, void* params, Stream stream) {
  using U = unsigned;
  static const DriverFunction<void*, U, U, U, U, U, U, U, Stream, void**, void**> launch("cuLaunchKernel");
  launch(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, &params, nullptr);
}

}  // namespace repro::binding::fusion
