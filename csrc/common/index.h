// Index arithmetic shared by host and device. Every size, stride and offset is an int64_t; 32 bits are
// used only inside a tile, or through narrow().
#pragma once

#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>

#ifdef __CUDACC__
#define REPRO_HD __host__ __device__ __forceinline__
#else
#define REPRO_HD inline
#endif

// `#pragma unroll` in code that the host compiles too, and its opposite, for a loop whose unrolling would
// only cost registers and compile time.
#ifdef __CUDA_ARCH__
#define REPRO_UNROLL _Pragma("unroll")
#define REPRO_NO_UNROLL _Pragma("unroll 1")
#else
#define REPRO_UNROLL
#define REPRO_NO_UNROLL
#endif

namespace repro {

// The most scratch memory that any kernel may ask for.
constexpr int64_t kMaxWorkspace = 240'000'000;

template <class T, class U>
REPRO_HD constexpr auto ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

template <class T, class U>
REPRO_HD constexpr auto round_up(T a, U b) {
  return ceil_div(a, b) * b;
}

// std::min and std::max for host and device, by value.
template <class T>
REPRO_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
REPRO_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// Hides a value from the GPU's compiler, which would else work out all that follows from it ahead of time,
// and run out of registers.
template <class T>
REPRO_HD void keep_in_place([[maybe_unused]] T& value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
}

// The one checked narrowing. `what` names the value in the error.
template <class To = int32_t>
To narrow(int64_t value, const char* what) {
  if (value < int64_t{std::numeric_limits<To>::min()} || value > int64_t{std::numeric_limits<To>::max()}) {
    throw std::overflow_error(std::string(what) + " is " + std::to_string(value) + ", which does not fit " +
                              std::to_string(8 * sizeof(To)) + " bits");
  }
  return static_cast<To>(value);
}

}  // namespace repro
