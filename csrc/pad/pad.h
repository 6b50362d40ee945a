// Constant, replicate and reflect padding. The gradients of the last two are in resample/.
#pragma once

#include <vector>

#include "common/grid.h"

namespace repro {

enum class PadMode { kConstant, kReplicate, kReflect };

// Output position i reads input position i - before. A reflection must land inside the input.
struct PadAxis {
  int64_t in, out;
  int64_t before;  // negative to crop
  int64_t stride;  // of the source, in elements

  bool padded() const { return before != 0 || in != out; }
};

// dst is dense, not empty, and aligned to 16 bytes. The source may be empty in kConstant mode.
struct PadParams {
  const void* src;
  void* dst;
  int element_bytes;  // 2, 4 or 8
  PadMode mode;
  uint64_t fill;              // the bits of the constant
  std::vector<PadAxis> axes;  // in the order of dst's memory, innermost first
};

// One launch, no workspace, safe during graph capture. Throws if over 9 axes are left after merging.
template <class AnyGrid>
void run_pad(const PadParams& params, const AnyGrid& grid);

}  // namespace repro
