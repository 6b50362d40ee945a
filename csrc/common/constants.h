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
  X(copy_short_line, 6144)    /* the tiles of a shorter source line share much of their cache lines */ \
  X(copy_large, 16 << 20)     /* gives every multiprocessor several large tiles */ \
  X(copy_small_tile, 16384) \
  X(copy_large_tile, 32768) \
  X(copy_least_tile, 1536)    /* below it a block has too little to do */ \
  X(copy_least_row, 96)       /* below it most chunks of a row are partial */ \
  X(depthwise_lanes, 32)      /* more channels would leave a block too few positions to share a halo */ \
  X(depthwise_runs, 8)        /* the least for a thread of the weight gradient */ \
  X(depthwise_blocks, 24)     /* of the weight gradient, for each multiprocessor */ \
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
