#include "transpose/plan.h"

#include <algorithm>

#include "common/constants.h"

namespace repro {
namespace {

constexpr int kChunk = sizeof(Chunk);
constexpr int kLine = 128;  // bytes of a cache line, and of all banks of shared memory
constexpr int kAtom = 32;   // bytes of a sector; writing a part of one costs a read too

int log2_ceil(int64_t value) {
  int bits = 0;
  while ((int64_t{1} << bits) < value) ++bits;
  return bits;
}

// Whether every row of the destination starts at a multiple of `bytes`.
bool rows_aligned(const CopyLayout& layout, int bytes) {
  auto bits = reinterpret_cast<uintptr_t>(layout.dst);
  for (size_t d = 1; d < layout.axes.size(); ++d) bits |= layout.axes[d].dst_stride;
  return bits % bytes == 0;
}

bool lines_aligned(const CopyLayout& layout, size_t x_axis) {
  auto bits = reinterpret_cast<uintptr_t>(layout.src);
  for (size_t d = 0; d < layout.axes.size(); ++d) bits |= d == x_axis ? 0 : layout.axes[d].src_stride;
  return bits % kChunk == 0;
}

void choose_extents(const CopyLayout& layout, CopyPlan& plan) {
  CopyTile& tile = plan.tile;
  const int e = layout.element_bytes, per_chunk = kChunk / e;
  int64_t bytes = e;
  for (const CopyAxis& axis : layout.axes) bytes *= axis.size;
  // Small tiles keep more blocks in flight, which pays unless both sides of a tile are short runs of memory.
  const bool small =
      e > 4 || std::min(tile.x.size, tile.y.size) * e < kLine || bytes < constants().copy_large;
  const auto tile_bytes = static_cast<int>(small ? constants().copy_small_tile : constants().copy_large_tile);
  const bool to_narrow = tile.x.dst_stride == tile.y.size * e && tile.y.size * e < 2 * kLine &&
                         tile.y.size * e != kLine && tile.y.size <= kLine;
  plan.kernel = to_narrow ? CopyKernel::kInterleave : CopyKernel::kTiles;
  if (to_narrow) {
    tile.height = static_cast<int>(tile.y.size);
    tile.narrow = TileDivisor(tile.height);
  } else {
    tile.halo = rows_aligned(layout, kAtom) ? 0 : kAtom / e;
    // A narrow source leaves room for longer rows.
    const int64_t wanted =
        std::max<int64_t>(e == 1 ? kLine : 2 * kLine, tile_bytes / tile.x.size / kLine * kLine);
    const int64_t chunks =
        std::min(wanted / kChunk, ceil_div(tile.y.size + std::max(tile.halo - 1, 0), per_chunk));
    tile.lane_shift = std::min(log2_ceil(chunks), 4);
    tile.height = static_cast<int>(round_up(chunks, 1 << tile.lane_shift)) * per_chunk;
  }
  const int line_bytes = std::max(kLine, tile_bytes / tile.height / kLine * kLine);
  tile.width = TileDivisor(static_cast<int>(std::min<int64_t>(line_bytes / e, tile.x.size)));
}

// Returns the bytes of shared memory.
int lay_out_lines(const CopyLayout& layout, size_t x_axis, CopyTile& tile) {
  const int e = layout.element_bytes, line_bytes = tile.width.value * e;
  tile.dense = tile.x.src_stride == e && tile.y.src_stride == line_bytes && tile.width.value == tile.x.size;
  const int slack = lines_aligned(layout, x_axis) ? 0 : kChunk;
  const int loaded = round_up(line_bytes, kChunk) + slack;
  tile.chunks = TileDivisor(loaded / kChunk);
  tile.pitch = tile.dense ? line_bytes : loaded + static_cast<int>(tile.y.src_stride % kChunk);
  if (tile.x.src_stride != e) tile.pitch = line_bytes;
  // Neighbouring threads read lines that lie pitch / e chunks apart. An odd distance needs no padding.
  const int distance = tile.pitch / e, even_part = distance & -distance;
  tile.skew_shift = even_part == 1 ? 30 : log2_ceil(std::max(kLine, kChunk * even_part));
  const int bytes = round_up((tile.halo + tile.height) * tile.pitch, kChunk) + 2 * kChunk;
  return bytes + (bytes >> tile.skew_shift) * kChunk;
}

void plan_tiles(const CopyLayout& layout, size_t x_axis, CopyPlan& plan) {
  CopyTile& tile = plan.tile;
  plan.src_end = layout.src + layout.element_bytes;
  for (const CopyAxis& axis : layout.axes) plan.src_end += (axis.size - 1) * axis.src_stride;
  tile.x = layout.axes[x_axis];
  tile.y = layout.axes[0];
  choose_extents(layout, plan);
  plan.shared_bytes = lay_out_lines(layout, x_axis, tile);
  const int per_chunk = kChunk / layout.element_bytes;
  while (plan.shared_bytes > 48 * 1024) {
    if (tile.width.value > per_chunk) {
      tile.width = TileDivisor(round_up(tile.width.value / 2, per_chunk));
    } else {  // a line takes a whole chunk or two, however short it is
      tile.height = round_up(tile.height / 2, per_chunk << tile.lane_shift);
    }
    plan.shared_bytes = lay_out_lines(layout, x_axis, tile);
  }

  const auto add = [&](const CopyAxis& axis, int64_t count, int x_step, int y_step) {
    const int step = x_step + y_step;
    plan.places.add({count, axis.src_stride * step, axis.dst_stride * step}, x_step, y_step);
  };
  const int64_t across = ceil_div(tile.x.size, tile.width.value);
  const int64_t down = ceil_div(tile.y.size + std::max(tile.halo - 1, 0), tile.height);
  // Tiles run in the destination's order: memory takes scattered reads better than scattered writes.
  // But a short, unaligned line is read by tiles that run together, so that its sectors are fetched once.
  const bool x_first =
      tile.x.size * layout.element_bytes <= constants().copy_short_line && tile.y.src_stride % kLine != 0;
  if (x_first) add(tile.x, across, tile.width.value, 0);
  add(tile.y, down, 0, tile.height);
  for (size_t d = 1; d < layout.axes.size(); ++d) {
    if (d != x_axis) plan.places.add(layout.axes[d]);
    if (d == x_axis && !x_first) add(tile.x, across, tile.width.value, 0);
  }
  plan.blocks = plan.places.count();
}

}  // namespace

CopyPlan plan_copy(const CopyLayout& layout) {
  CopyPlan plan{CopyKernel::kElements, layout.src, layout.dst, layout.element_bytes};
  const int e = layout.element_bytes;
  const CopyAxis& inner = layout.axes[0];
  const size_t x_axis = layout.source_axis();
  if (x_axis && inner.dst_stride == e &&
      inner.size * layout.axes[x_axis].size * e >= constants().copy_least_tile) {
    plan_tiles(layout, x_axis, plan);
    return plan;
  }
  if (layout.keeps_rows() && e < kChunk && inner.size * e >= constants().copy_least_row) {
    plan.kernel = CopyKernel::kRows;
    plan.row_bytes = inner.size * e;
    plan.row_chunks =
        Divisor(ceil_div(plan.row_bytes + (rows_aligned(layout, kChunk) ? 0 : kChunk - e), kChunk));
  } else {
    plan.places.add(inner);
  }
  for (size_t d = 1; d < layout.axes.size(); ++d) plan.places.add(layout.axes[d]);
  plan.blocks = ceil_div(plan.places.count() * plan.row_chunks.value, kCopyThreads * kCopyItems);
  return plan;
}

const char* name_of(CopyKernel kernel) {
  constexpr const char* kNames[] = {"elements", "rows", "tiles", "interleave"};
  return kNames[static_cast<int>(kernel)];
}

}  // namespace repro
