// Measures many tensors in one launch: the sum of their squares, which values they hold that are not finite,
// and a few of their elements.
#pragma once

#include "common/grid.h"

namespace repro::measure {

enum class Element : uint8_t { kF16, kBF16, kF32, kF64, kU8, kI8, kI16, kI32, kI64 };

constexpr int kNan = 1, kPlus = 2, kMinus = 4;  // the flaws, as in repro/trace/ranges.py
constexpr int kMaxJobs = 64, kMaxAxes = 112;    // so that a launch's parameters stay below 4 KB

struct Axis {
  int64_t size, stride;
};

// What one block has found. The host adds a tensor's parts in their order, so the sum is deterministic.
struct Part {
  double squares;
  int64_t flaws;
};

// One tensor. Its axes are listed innermost first: `scan_rank` of them in the order of memory, and then
// `sample_rank` in the tensor's own order. No axes stand for `count` neighbouring elements.
struct Job {
  const void* data;
  Part* parts;  // one for each block, followed by the samples as floats. It may be pinned host memory.
  int64_t count;
  int32_t first_block;
  Element element;
  uint8_t first_axis, scan_rank, sample_rank;
};

struct Params {
  int job_count = 0, axis_count = 0, blocks = 0, samples = 0;
  Job jobs[kMaxJobs];
  Axis axes[kMaxAxes];
};

// It does not depend on the device, so neither does the order of a sum.
constexpr int blocks_for(int64_t bytes) {
  return static_cast<int>(lesser<int64_t>(ceil_div(bytes, 1 << 16), 2048));
}

// Which element sample `n` is. Multiples of the golden ratio spread evenly, and follow no stride of a tensor.
// The last sample is the last element, since faults like the edges.
REPRO_HD int64_t place_of_sample(int n, int samples, int64_t count) {
  if (count <= samples) return n % static_cast<int>(count);
  if (n == samples - 1) return count - 1;
  const uint64_t fraction = n * uint64_t{0x9E3779B97F4A7C15};
#ifdef __CUDA_ARCH__
  return __umul64hi(fraction, count);
#else
  return static_cast<int64_t>(__uint128_t{fraction} * count >> 64);
#endif
}

// One launch, no workspace.
template <class AnyGrid>
void run(const Params& params, const AnyGrid& grid);

}  // namespace repro::measure
