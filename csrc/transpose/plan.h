// Which GPU kernel does a copy, and with which tile. Free of CUDA, so that it is tested anywhere.
#pragma once

#include "transpose/layout.h"

namespace repro {

enum class CopyKernel {
  kElements,    // one element at a time: aligned rows, which widen to 16 bytes, and whatever fits no other
  kRows,        // the inner axis is kept, but its rows are not aligned
  kTiles,       // a transposition, also from a narrow side
  kInterleave,  // a transposition to a narrow side
};

constexpr int kCopyThreads = 256;
constexpr int kCopyItems = 4;  // elements or chunks that a thread of kElements or kRows has in flight

// A tile spans x, along which the source is contiguous, and y, along which the destination is.
// In shared memory it has one line for each y.
struct CopyTile {
  CopyAxis x, y;       // whole axes
  TileDivisor width;   // elements along x
  int height;          // elements along y
  int halo;            // lines before the first, from which unaligned destination rows are completed
  int pitch;           // bytes between lines; equal to y.src_stride modulo 16, so that chunks stay aligned
  int skew_shift;      // 16 bytes of padding follow every 2^skew_shift, against bank conflicts
  bool dense;          // the lines follow each other in the source, and are loaded as one
  TileDivisor chunks;  // loaded for each line
  int lane_shift;      // 2^lane_shift neighbouring threads write neighbouring chunks of a row
  TileDivisor narrow;  // kInterleave: y.size
};

struct CopyPlan {
  CopyKernel kernel;
  const char* src;
  char* dst;
  int element_bytes;
  int shared_bytes;
  int64_t blocks;
  int64_t row_bytes;    // kRows
  Divisor row_chunks;   // kRows: the most aligned chunks of the destination that a row touches
  const char* src_end;  // of the tiled kernels
  CopyTile tile;
  Odometer places;  // of elements, rows or tiles
};

// `layout` is not empty.
CopyPlan plan_copy(const CopyLayout& layout);

const char* name_of(CopyKernel kernel);

// Runs the GPU kernels' own code on host memory, thread by thread. Slow; it lets a CPU test them.
void emulate_copy_cuda(const CopyParams& params);

}  // namespace repro
