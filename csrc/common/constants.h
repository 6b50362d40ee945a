// The numbers by which the planners of GEMM, copy, depthwise and stem choose. They change a plan's speed,
// never its result but for rounding. tools/constants.py times each at half and at twice its value, and keeps
// the times in tools/data/constants.csv. The tensor-core convolutions have theirs in
// conv/halo/coefficients.h.
#pragma once

namespace repro {

// clang-format off
#define REPRO_CONSTANTS(X) \
  /* Hopper's GEMM counts time in steps of its widest tile, about 0.6 microseconds each. */ \
  X(gemm_start, 3) \
  X(gemm_narrow_extra, 0.07)  /* of a step with half the width, beyond half the time */ \
  X(gemm_lone_extra, 0.05)    /* of a step with no second block to share its loads */ \
  /* For each kernel, in its own steps: the pass that adds split tiles, and one round of their parts. */ \
  X(gemm_sm90_split, 5) \
  X(gemm_sm90_parts, 14) \
  X(gemm_pieces_split, 4) \
  X(gemm_pieces_parts, 5) \
  X(gemm_sm80_split, 8) \
  X(gemm_sm80_parts, 20) \
  X(gemm_general_split, 4) \
  X(gemm_general_parts, 8) \
  X(gemm_thin_split, 8) \
  X(gemm_thin_parts, 2) \
  X(gemm_thin_threads, 1536)  /* that a multiprocessor runs at once */ \
  X(gemm_band, 8 << 20)       /* bytes of `a` that stay in L2 */ \
  /* These count bytes. */ \
  X(copy_least, 16384)        /* a smaller copy takes no longer than its launch, whatever the kernel */ \
  X(copy_long_row, 256)       /* an aligned row of this length needs no tile */ \
  X(copy_large, 32 << 20)     /* takes longer than comparing several tiles does */ \
  X(copy_tile, 32768) \
  X(copy_blocks, 300)         /* a count: a smaller copy gets smaller tiles, so as to fill the GPU */ \
  /* These are the bytes that could be copied in the time that each such thing costs. */ \
  X(copy_start, 600)          /* of a tile */ \
  X(copy_line, 6) \
  X(copy_unaligned_line, 17) \
  X(copy_row, 11) \
  X(copy_unaligned_row, 80) \
  X(copy_repeat, 0.3)         /* a byte that two tiles have */ \
  X(depthwise_lanes, 32)      /* more channels would leave a block too few positions to share a halo */ \
  X(depthwise_packs, 32)      /* the same, where a lane is a pack of channels */ \
  X(depthwise_runs, 8)        /* the least for a thread of the weight gradient */ \
  X(depthwise_blocks, 24)     /* of the weight gradient, for each multiprocessor */ \
  X(depthwise_pack_blocks, 8) /* the same, in packs */ \
  X(depthwise_start, 1)       /* of a run, in steps */ \
  X(depthwise_load, 3)        /* instructions */ \
  /* These count one thread's instructions. */ \
  X(stem_start, 150) \
  X(stem_item, 250) \
  X(stem_store, 250) \
  X(stem_step, 55) \
  X(stem_seam, 16)            /* as long as so many columns */
// clang-format on

struct Constants {
#define REPRO_FIELD(name, value) double name = value;
  REPRO_CONSTANTS(REPRO_FIELD)
#undef REPRO_FIELD
  int changes = 0;  // so that no cached plan outlives one
};

// Only that tool changes them.
Constants& constants();

}  // namespace repro
