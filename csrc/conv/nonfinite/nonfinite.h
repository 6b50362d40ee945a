// Infinities and NaN in the tensor-core convolutions.
//
// A result is the sum over the taps that lie inside the input. The tensor cores add the other taps too, as
// products with zero, and an infinite or NaN factor would make NaN of those. So a kernel that meets such a
// factor multiplies a finite stand-in, and leaves a mark. Results that the factor does not reach are then
// right. A second kernel (terms.h) adds the true terms to those that it does reach. It returns at once if it
// finds no mark, so the host never waits and a CUDA graph can hold both.
#pragma once

#include "common/chunks.h"
#include "conv/params.h"

namespace repro::halo {
struct Gradient;
}

namespace repro::nonfinite {

// Turns the bits of an infinity into those of 1 with its sign, and those of a NaN into a number. Returns
// whether it did. The sign is kept since the other factor may be infinite too.
template <class T>
REPRO_HD bool stand_in(uint32_t& bits) {
  constexpr uint32_t kExponent = sizeof(T) == 4 ? 0x7f800000 : std::is_same_v<T, Half> ? 0x7c00 : 0x7f80;
  const bool found = (bits & kExponent) == kExponent;
  if (found) bits ^= 1u << (8 * sizeof(T) - 2);
  return found;
}

// A byte of the workspace for each block, so that nothing has to be cleared first.
struct Marks {
  uint8_t* data;  // aligned to 16 bytes; null if the call multiplies no such zeros
  int count;      // that earlier launches of this call have written

  // One thread of each block calls this.
  REPRO_HD void set(int64_t block, bool found) const {
    if (found || block >= count) data[block] = found;
  }

  void note_launch(int blocks) { count = greater(count, blocks); }

  // Whether one of this thread's share is set.
  REPRO_HD bool any(int thread) const {
    const int chunks = count / 16;
    uint32_t bits = thread < count % 16 ? data[16 * chunks + thread] : 0;
    for (int i = thread; i < chunks; i += kBlockThreads) {
      const Chunk chunk = load_chunk(data + 16 * i);
      bits |= chunk.words[0] | chunk.words[1] | chunk.words[2] | chunk.words[3];
    }
    return bits;
  }
};

// Whether some result has a tap outside the tensor that the pass slides over: x, or y for an input gradient.
bool meets_padding(const ConvParams& params);

// Ends a forward pass or an input gradient whose weights had stand-ins. See LaunchShape for `overlapped`.
template <class AnyGrid>
void add_to_results(const ConvParams& params, Marks marks, const AnyGrid& grid, bool overlapped);

// For a weight gradient whose x and y had stand-ins, before its parts are added up.
template <class AnyGrid>
void add_to_parts(const ConvParams& params, const halo::Gradient& gradient, const AnyGrid& grid,
                  bool overlapped);

}  // namespace repro::nonfinite
