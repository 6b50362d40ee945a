// Staging by TMA, for a channels-last source on Hopper. It costs no registers, and passes by L1.
// One box holds a phase of a window. In it a place's groups of channels lie side by side and swizzled, where
// threads would have put them a group_step apart. TMA and wgmma both swizzle by the address alone, so a tap
// is still only another first slot.
#pragma once

#include "conv/halo/window.h"

namespace repro::halo {

constexpr int kBoxRank = 5;

// All axes are innermost first: channels, columns, rows, planes, samples.
struct Boxes {
  int phases;  // boxes in a window; 0 if threads stage it
  int rows, row_slots;
  int64_t size[kBoxRank], stride[kBoxRank];  // strides count bytes
};

// The high bits of a wgmma descriptor for places of 2, 4 or 8 slots.
constexpr uint32_t swizzle_bits(int groups) { return (groups == 8 ? 1u : groups == 4 ? 2u : 3u) << 30; }

}  // namespace repro::halo
