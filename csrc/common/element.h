// The C++ type of each DType, and its conversions. The same on host and device, with or without nvcc.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/dtype.h"

namespace repro {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which sums of T are kept.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class To, class From>
REPRO_HD To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// widen: T to Accumulator<T>, exactly. The host versions have no branches, so that loops over them vectorise.
REPRO_HD float widen(float value) { return value; }
REPRO_HD double widen(double value) { return value; }
REPRO_HD float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

REPRO_HD float widen(Half value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#else
  const uint32_t magnitude = value.bits & 0x7fffu;
  // A normal number only needs its exponent rebiased; infinities and NaNs need twice the step.
  const uint32_t normal = (magnitude << 13) + (112u << 23) + (-uint32_t{magnitude >= 0x7c00u} & (112u << 23));
  const uint32_t subnormal =
      bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f);
  const uint32_t is_subnormal = -uint32_t{magnitude < 0x400u};
  return bit_cast<float>((value.bits & 0x8000u) << 16 | (subnormal & is_subnormal) |
                         (normal & ~is_subnormal));
#endif
}

// round_to<T>: Accumulator<T> to T, to nearest even.
template <class T>
REPRO_HD T round_to(Accumulator<T> value) {
  return value;
}

template <>
REPRO_HD BFloat16 round_to<BFloat16>(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint16_t result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return {result};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  return {static_cast<uint16_t>((bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : rounded)};
#endif
}

template <>
REPRO_HD Half round_to<Half>(float value) {
#ifdef __CUDA_ARCH__
  uint16_t result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return {result};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffu;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so this addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
  const uint32_t is_subnormal = -uint32_t{magnitude < (113u << 23)};
  const uint32_t finite = (subnormal & is_subnormal) | (normal & ~is_subnormal);
  const uint32_t beyond = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  const uint32_t is_beyond = -uint32_t{magnitude >= (143u << 23)};
  return {static_cast<uint16_t>((bits >> 16 & 0x8000u) | (beyond & is_beyond) | (finite & ~is_beyond))};
#endif
}

// Two 16-bit elements in one word; `low` lands at the lower address.
template <class T>
REPRO_HD uint32_t round_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return round_to<T>(low).bits | uint32_t{round_to<T>(high).bits} << 16;
#endif
}

// Calls body with a value of the dtype's C++ type:
//   dispatch(dtype, [&](auto zero) { using T = decltype(zero); });
template <class Body>
auto dispatch(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kF16:
      return body(Half{});
    case DType::kBF16:
      return body(BFloat16{});
    case DType::kF32:
      return body(float{});
    default:
      return body(double{});
  }
}

}  // namespace repro
