// What a plan needs to know of a GPU. Free of CUDA headers, so that plans are built and tested anywhere.
#pragma once

#include "common/index.h"

struct CUstream_st;

namespace repro {

using Stream = CUstream_st*;  // cudaStream_t

// Kernel families, by the instructions they need. A device runs its own tier and all lower ones.
enum class Tier { kGeneral, kSm80, kSm90 };

struct Device {
  Tier tier;  // the highest that both the GPU and this build have; lower it to force a tier
  int multiprocessors;
  int shared_bytes;  // the most that one block can opt in to
};

// A kernel's answer to "can you do this call?".
struct Fit {
  const char* refusal = nullptr;  // why not; null if it can
  int64_t workspace = 0;          // scratch bytes, aligned to 256, at most kMaxWorkspace
  int plans = 1;                  // how many ways it offers
};

// The current CUDA device. Cached, and safe during graph capture.
Device current_device();

}  // namespace repro
