// Which GPU kernel does a copy, and with which tile. Free of CUDA, so that it is tested anywhere.
#pragma once

#include "transpose/layout.h"

namespace repro {

enum class CopyKernel {
  kElements,  // one element at a time: long aligned rows, which widen to 16 bytes, and whatever fits no tile
  kTiles,
};

constexpr int kCopyThreads = 256;
constexpr int kCopyItems = 4;  // elements that a thread of kElements has in flight

// Turns a running number inside a tile into byte offsets, the first axis fastest. The last axis has no end.
class TileAxes {
 public:
  static constexpr int kMaxAxes = 15;  // each has two elements or more, and a tile at most 2^15

  struct Offsets {
    int shared = 0;
    int64_t global = 0;
  };

  void add(int extent, int shared, int64_t global) {
    axes_[rank_++] = {TileDivisor(extent), shared, global};
    count_ *= extent;
  }

  REPRO_HD int count() const { return count_; }

  REPRO_HD Offsets operator[](int index) const {
    Offsets offsets;
    REPRO_NO_UNROLL
    for (int d = 0; d + 1 < rank_; ++d) {
      const auto [rest, at] = axes_[d].extent.divide(index);
      offsets.shared += at * axes_[d].shared, offsets.global += at * axes_[d].global;
      index = rest;
    }
    const Axis& last = axes_[greater(rank_ - 1, 0)];
    return {offsets.shared + index * last.shared, offsets.global + index * last.global};
  }

 private:
  struct Axis {
    TileDivisor extent;
    int shared = 0;
    int64_t global = 0;
  };
  int rank_ = 0, count_ = 1;
  Axis axes_[kMaxAxes];
};

// A tile is a box of the tensor. It takes axes from the innermost on, of the source and of the destination,
// so that short axes together still make long runs of memory. A run of the source is a line, and one of the
// destination is a row.
struct CopyTile {
  // An axis of which a tile has a part. All tiles are alike, so the last one overlaps the one before it.
  struct Cut {
    int64_t last = 0;  // where that one starts
    int64_t src_stride = 0, dst_stride = 0;
  };
  Cut x, y;  // y is the first in the destination

  TileAxes lines, rows;     // where each starts
  TileAxes row;             // where its elements lie in shared memory
  TileDivisor period;       // elements of a row, after which those places repeat
  int period_step;          // so many bytes further on
  int line_bytes;           // from its first element to the end of its last
  TileDivisor line_chunks;  // the most aligned chunks that a line touches
  TileDivisor row_chunks;   // the same for the whole chunks of a row, counted from the start of a sector
  bool rows_are_aligned;    // each starts and ends with a whole chunk
  bool trims;               // tiles overlap along y, so that each can write whole sectors only
  int swizzle;              // an address's bits from 4 + swizzle on change its chunk, against bank conflicts
  int table_at;             // in shared memory, after the lines
};

constexpr int kSector = 32;  // bytes; writing a part of one costs a read too

// The table of a row's places has a group of entries for each chunk, which goes on into the next chunk.
// A group is an odd number of words long, against bank conflicts.
REPRO_HD constexpr int table_group(int elements_in_chunk) { return 2 * elements_in_chunk + 2; }

struct CopyPlan {
  CopyKernel kernel;
  const char* src;
  char* dst;
  int element_bytes;
  int shared_bytes;
  int64_t blocks;
  const char* src_end;  // of kTiles
  CopyTile tile;
  Odometer places;  // of elements or tiles
};

// `layout` is not empty.
CopyPlan plan_copy(const CopyLayout& layout);

const char* name_of(CopyKernel kernel);

// Runs the GPU kernels' own code on host memory, thread by thread. Slow; it lets a CPU test them.
void emulate_copy_cuda(const CopyParams& params);

}  // namespace repro
