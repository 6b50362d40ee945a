// Division by a number that is known before a launch, as a multiplication. A GPU has no integer divider.
#pragma once

#include "common/index.h"

namespace repro {

template <class T>
struct Division {
  T quotient, remainder;
};

// Exact for every dividend from 0 to 2^63 - 1 (Granlund and Montgomery, 1994).
struct Divisor {
  int64_t value = 1;
  uint64_t magic = 1;
  int shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t positive) : value(positive) {
    while ((uint64_t{1} << shift) < static_cast<uint64_t>(value)) ++shift;
    const __uint128_t excess = (uint64_t{1} << shift) - value;
    magic = static_cast<uint64_t>((excess << 64) / value) + 1;
  }

  REPRO_HD Division<int64_t> divide(int64_t dividend) const {
    const uint64_t n = dividend;
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(n, magic);
#else
    const auto high = static_cast<uint64_t>(__uint128_t{n} * magic >> 64);
#endif
    const auto quotient = static_cast<int64_t>((high + n) >> shift);
    return {quotient, dividend - quotient * value};
  }
};

// For numbers of tiles: exact for every dividend below 2^31. It takes 0 as 1, so that an empty count is
// harmless.
struct IndexDivisor {
  uint32_t value = 1, magic = 1, shift = 0;

  IndexDivisor() = default;
  IndexDivisor(int64_t count) : value(narrow(greater<int64_t>(count, 1), "a count of tiles")) {
    while ((uint64_t{1} << shift) < value) ++shift;
    magic = static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1);
  }

  REPRO_HD uint32_t quotient(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * magic >> 32) + n) >> shift;
  }

  // Divides in place, and returns the remainder.
  REPRO_HD uint32_t peel(uint32_t& n) const {
    const uint32_t whole = n;
    n = quotient(n);
    return whole - n * value;
  }
};

// For positions inside a tile: exact while dividend * value < 2^31.
struct TileDivisor {
  int value = 1;
  uint32_t magic = 1u << 31;

  TileDivisor() = default;
  explicit TileDivisor(int positive)
      : value(positive), magic(static_cast<uint32_t>(ceil_div(int64_t{1} << 31, positive))) {}

  REPRO_HD Division<int> divide(int dividend) const {
#ifdef __CUDA_ARCH__
    const auto quotient = static_cast<int>(__umulhi(2u * dividend, magic));
#else
    const auto quotient = static_cast<int>(uint64_t{2u * dividend} * magic >> 32);
#endif
    return {quotient, dividend - quotient * value};
  }
};

}  // namespace repro
