// How float32 reaches the tensor cores: rounded to TF32, or cut into bfloat16 pieces that add up to it.
//
// Three pieces hold all 24 bits, and the six largest of their nine products give a float32 product. Two
// pieces hold 16 bits, and three of their products are more exact than TF32's one.
#pragma once

#include <cmath>

#include "common/element.h"

namespace repro {

// To nearest. cvt.rna takes the same three instructions, but makes the largest floats infinite.
REPRO_HD uint32_t round_to_tf32(uint32_t bits) {
  if (fabsf(bit_cast<float>(bits)) < 0x1.ffep127f) bits += 0x1000;
  return bits & 0xffffe000;
}

// Each word gets one piece of `low` and one of `high`, the largest first.
//
// The first piece is truncated, so that it cannot overflow. An infinity goes to the last piece, after a first
// one of its sign. It so meets only the other factor's first piece, and never a zero or the opposite sign.
template <int kPieces>
REPRO_HD void cut_into_pieces(float low, float high, uint32_t (&words)[kPieces]) {
  constexpr uint32_t kUpper = 0xffff0000;
  const bool infinite[2] = {fabsf(low) == INFINITY, fabsf(high) == INFINITY};
  const auto first = [&](float value, int i) {
    return bit_cast<uint32_t>(value) & (infinite[i] ? 0xbf800000 : kUpper);
  };
  const uint32_t firsts[2] = {first(low, 0), first(high, 1)};
  words[0] = firsts[0] >> 16 | firsts[1];
  low -= bit_cast<float>(firsts[0]), high -= bit_cast<float>(firsts[1]);
  if constexpr (kPieces == 3) {
    words[1] = round_pair<BFloat16>(infinite[0] ? 0 : low, infinite[1] ? 0 : high);
    low -= bit_cast<float>(words[1] << 16), high -= bit_cast<float>(words[1] & kUpper);
  }
  words[kPieces - 1] = round_pair<BFloat16>(low, high);
}

// Calls multiply(piece of a, piece of b) for the products that count. The smallest come first, because the
// tensor cores truncate as they add, by an amount that grows with the sum.
template <int kPieces, class Multiply>
REPRO_HD void for_each_product(const Multiply& multiply) {
  if constexpr (kPieces == 1) {
    multiply(0, 0);
  } else {
    REPRO_NO_UNROLL
    for (int a = 0, b = kPieces - 1; b >= 0; b ? (++a, --b) : (b = a - 1, a = 0)) multiply(a, b);
  }
}

}  // namespace repro
