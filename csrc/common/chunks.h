// Moves elements between global memory and registers in chunks of 16 bytes. For CPU and GPU.
// An element's number within a chunk must be a constant after unrolling, or the chunk leaves the registers.
#pragma once

#include "common/divisor.h"
#include "common/element.h"
#include "common/grid.h"
#include "transpose/layout.h"  // Chunk, misalignment

namespace repro {

// The 16 bytes that start `shift` bytes into `low` and go on in `high`. No register is indexed at run time.
REPRO_HD Chunk shifted(const Chunk& low, const Chunk& high, int shift) {
  uint32_t w[8] = {low.words[0],  low.words[1],  low.words[2],  low.words[3],
                   high.words[0], high.words[1], high.words[2], high.words[3]};
  REPRO_UNROLL
  for (int i = 0; i < 6; ++i) w[i] = shift & 8 ? w[i + 2] : w[i];
  REPRO_UNROLL
  for (int i = 0; i < 5; ++i) w[i] = shift & 4 ? w[i + 1] : w[i];
  Chunk result;
  REPRO_UNROLL
  for (int i = 0; i < 4; ++i) {
    result.words[i] = static_cast<uint32_t>((uint64_t{w[i + 1]} << 32 | w[i]) >> (shift & 3) * 8);
  }
  return result;
}

template <class T>
constexpr int kPerChunk = sizeof(Chunk) / sizeof(T);

template <class T, int kCount>
struct Array {
  T items[kCount];
  REPRO_HD T& operator[](int i) { return items[i]; }
  REPRO_HD const T& operator[](int i) const { return items[i]; }
};

// The elements of a chunk, widened.
template <class T>
using Values = Array<Accumulator<T>, kPerChunk<T>>;

// Loads the first kBytes of a chunk from an address that is aligned to as many.
template <int kBytes = 16>
REPRO_HD Chunk load_chunk(const void* address) {
  expect(!misalignment(address, kBytes), "a wide load is not aligned");
  Chunk chunk{};
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
  if constexpr (kBytes == 16) {
    const uint4 words = *static_cast<const uint4*>(address);
    chunk = {{words.x, words.y, words.z, words.w}};
  } else if constexpr (kBytes == 8) {
    const uint2 words = *static_cast<const uint2*>(address);
    chunk = {{words.x, words.y}};
  } else {
    chunk.words[0] = *static_cast<const uint32_t*>(address);
  }
#else
  memcpy(&chunk, address, kBytes);
#endif
  return chunk;
}

// In PTX, since the compiler splits a plain wide store that has narrow ones in a neighbouring branch.
template <int kBytes = 16>
REPRO_HD void store_chunk(void* address, const Chunk& chunk) {
  expect(!misalignment(address, kBytes), "a wide store is not aligned");
#ifdef __CUDA_ARCH__
  const auto& w = chunk.words;
  if constexpr (kBytes == 16) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]),
                 "r"(w[3]));
  } else if constexpr (kBytes == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(w[0]), "r"(w[1]));
  } else {
    asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(w[0]));
  }
#else
  memcpy(address, &chunk, kBytes);
#endif
}

template <class T>
REPRO_HD T element_of(const Chunk& chunk, int j) {
  if constexpr (sizeof(T) == 2) {
    return T{static_cast<uint16_t>(chunk.words[j / 2] >> j % 2 * 16)};
  } else if constexpr (sizeof(T) == 4) {
    return bit_cast<T>(chunk.words[j]);
  } else {
    return bit_cast<T>(uint64_t{chunk.words[2 * j + 1]} << 32 | chunk.words[2 * j]);
  }
}

// Element j must still be zero.
template <class T>
REPRO_HD void set_element(Chunk& chunk, int j, T value) {
  if constexpr (sizeof(T) == 2) {
    chunk.words[j / 2] |= uint32_t{bit_cast<uint16_t>(value)} << j % 2 * 16;
  } else if constexpr (sizeof(T) == 4) {
    chunk.words[j] = bit_cast<uint32_t>(value);
  } else {
    chunk.words[2 * j] = static_cast<uint32_t>(bit_cast<uint64_t>(value));
    chunk.words[2 * j + 1] = static_cast<uint32_t>(bit_cast<uint64_t>(value) >> 32);
  }
}

// Elements [begin, end) of a chunk, one at a time. The others are zero, and their memory is not touched.
template <class T, int kCount = kPerChunk<T>>
REPRO_HD Chunk load_elements(const T* address, int begin, int end, int64_t stride = 1) {
  T elements[kCount] = {};
  REPRO_UNROLL
  for (int j = 0; j < kCount; ++j) {
    if (j >= begin && j < end) elements[j] = address[j * stride];
  }
  Chunk chunk{};
  REPRO_UNROLL
  for (int j = 0; j < kCount; ++j) set_element(chunk, j, elements[j]);
  return chunk;
}

template <class T, int kCount = kPerChunk<T>>
REPRO_HD void store_elements(T* address, const Chunk& chunk, int begin, int end, int64_t stride = 1) {
  REPRO_UNROLL
  for (int j = 0; j < kCount; ++j) {
    if (j >= begin && j < end) address[j * stride] = element_of<T>(chunk, j);
  }
}

// 16 bytes at any address, as the one or two aligned chunks that hold them. Loading and joining are separate
// steps, so that a thread can have several loads in flight.
struct SplitChunk {
  Chunk low, high;
  int shift;

  REPRO_HD void load(const void* address) {
    shift = misalignment(address);
    low = load_chunk(static_cast<const char*>(address) - shift);
    if (shift) high = load_chunk(static_cast<const char*>(address) - shift + sizeof(Chunk));
  }

  REPRO_HD Chunk joined() const { return shift ? shifted(low, high, shift) : low; }
};

template <class T>
REPRO_HD Values<T> unpack(const Chunk& chunk) {
  Values<T> values;
  REPRO_UNROLL
  for (int j = 0; j < kPerChunk<T>; ++j) {
    if constexpr (std::is_same_v<T, BFloat16>) {  // one instruction for either half of a word
      values[j] = bit_cast<float>(j % 2 ? chunk.words[j / 2] & 0xffff0000u : chunk.words[j / 2] << 16);
    } else {
      values[j] = widen(element_of<T>(chunk, j));
    }
  }
  return values;
}

// Rounds values into the first elements of a chunk.
template <class T, class Value, int kCount>
REPRO_HD Chunk pack(const Array<Value, kCount>& values) {
  Chunk chunk{};
  REPRO_UNROLL
  for (int j = 0; j < kCount; j += sizeof(T) == 2 ? 2 : 1) {
    if constexpr (sizeof(T) == 2) {
      chunk.words[j / 2] = round_pair<T>(static_cast<float>(values[j]), static_cast<float>(values[j + 1]));
    } else {
      set_element(chunk, j, static_cast<T>(values[j]));
    }
  }
  return chunk;
}

}  // namespace repro
