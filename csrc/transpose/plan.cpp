#include "transpose/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "common/constants.h"

namespace repro {
namespace {

constexpr int kChunk = sizeof(Chunk);
constexpr int kLeastTile = 4096, kMostTile = 1 << TileAxes::kMaxAxes;  // bytes of elements
constexpr int kMostLines = 44 * 1024;                                  // bytes; the table needs the rest
constexpr int kMostPeriod = 512;
constexpr int kLongRun = 4096;  // bytes; a longer run of memory is no faster

template <class T>
using PerAxis = std::array<T, Odometer::kMaxAxes>;

// A tile's extents, and what follows from them.
struct Box {
  PerAxis<int> extents;
  PerAxis<int> pitches;  // its strides in shared memory
  PerAxis<bool> is_in_line;
  int line_bytes, shared_bytes;
  int row_axes;  // the first so many
  int overlap;   // of neighbouring tiles along the last of those
};

class TilePlanner {
 public:
  TilePlanner(const CopyLayout& layout, int64_t bytes)
      : layout_(layout), axes_(layout.axes.data()), rank_(layout.axes.size()), e_(layout.element_bytes) {
    std::iota(by_dst_.begin(), by_dst_.end(), 0);
    by_src_ = by_dst_;
    // As unsigned numbers, a stride of 0 comes last.
    std::sort(by_src_.begin(), by_src_.begin() + rank_, [&](int a, int b) {
      return static_cast<uint64_t>(axes_[a].src_stride - 1) < static_cast<uint64_t>(axes_[b].src_stride - 1);
    });
    most_bytes_ = std::clamp<int>(std::min(constants().copy_tile, bytes / constants().copy_blocks),
                                  kLeastTile, kMostTile);
    is_large_ = bytes >= constants().copy_large;
  }

  // Whether both sides have runs of memory. A short gap in the source is read with its line.
  bool fits() const { return axes_[0].dst_stride == e_ && axes_[by_src_[0]].src_stride <= e_ + kChunk; }

  // The cheapest of a few shapes, from long lines to long rows. A small copy has no time to compare them.
  Box choose() const {
    Box best;
    double least = INFINITY;
    for (const double row_over_line : {2.0, 0.5, 1.0, 4.0, 8.0}) {
      const Box largest = largest_box(row_over_line);
      if (least == INFINITY) best = largest;
      for (const bool trims : {false, true}) {
        Box box = largest;
        if (!even_out(box, trims)) continue;
        if (const double own = cost(box); own < least) best = box, least = own;
      }
      if (!is_large_) break;
    }
    return best;
  }

  void describe(const Box& box, CopyPlan& plan) const {
    CopyTile& tile = plan.tile;
    for (int k = 0; k < rank_; ++k) {
      const int d = by_src_[k];
      if (k < box.row_axes) tile.row.add(box.extents[k], box.pitches[k], 0);
      if (box.pitches[k] && !box.is_in_line[k])
        tile.lines.add(box.extents[k], box.pitches[k], axes_[k].src_stride);
      if (box.extents[d] > 1 && d >= box.row_axes)
        tile.rows.add(box.extents[d], box.pitches[d], axes_[d].dst_stride);
    }
    const int last = std::max(box.row_axes - 1, 0), row_bytes = tile.row.count() * e_, count = kChunk / e_;
    const int aligned = row_alignment(box);
    tile.period = TileDivisor(tile.row.count() / box.extents[last]);
    tile.period_step = box.pitches[last];
    tile.line_bytes = box.line_bytes;
    tile.line_chunks = TileDivisor(ceil_div(box.line_bytes + kChunk - line_alignment(box), kChunk));
    tile.row_chunks = TileDivisor(round_up(std::max((row_bytes + kSector - aligned) / kChunk, 1), 2));
    tile.rows_are_aligned = (aligned | row_bytes) % kChunk == 0;
    tile.trims = box.overlap;
    // Neighbouring threads read places that lie this far apart. An odd number of chunks needs no swizzle.
    const int distance = tile.row[count].shared | kMostTile;
    tile.swizzle = distance % (2 * kChunk) ? 30 : std::max(__builtin_ctz(distance) - 4, 3);
    tile.table_at = box.shared_bytes;
    plan.shared_bytes = box.shared_bytes + ceil_div(tile.period.value, count) * table_group(count) * 2;
    plan.src_end = layout_.src + e_;
    for (int d = 0; d < rank_; ++d) plan.src_end += (axes_[d].size - 1) * axes_[d].src_stride;
    order_tiles(box, plan);
  }

 private:
  bool is_cut(const Box& box, int d) const { return box.extents[d] < axes_[d].size; }
  int step(const Box& box, int d) const { return box.extents[d] - (d == box.row_axes - 1 ? box.overlap : 0); }

  int64_t tiles_along(const Box& box, int d) const {
    return ceil_div(axes_[d].size - box.extents[d], step(box, d)) + 1;
  }

  Box largest_box(double row_over_line) const {
    Box box;
    const auto fits_with = [&](int line_bytes) {
      std::fill_n(box.extents.begin(), rank_, 1);
      grow(box, by_src_, line_bytes), grow(box, by_dst_, line_bytes * row_over_line);
      return lay_out(box);
    };
    int low = 1, high = 2 * most_bytes_;
    while (high - low > low / 32 + 1) {
      const int middle = std::max<int>(std::sqrt(double(low) * high), low + 1);
      (fits_with(middle) ? low : high) = middle;
    }
    fits_with(low);
    return box;
  }

  void grow(Box& box, const PerAxis<int>& order, int run_bytes) const {
    for (int k = 0, left = run_bytes / e_; k < rank_ && left > 1; left /= axes_[order[k++]].size) {
      int& extent = box.extents[order[k]];
      extent = std::max<int64_t>(extent, std::min<int64_t>(left, axes_[order[k]].size));
    }
  }

  // Works out the rest of the box from its extents. Returns whether it fits.
  bool lay_out(Box& box) const {
    int64_t bytes = e_, span = e_;
    box.row_axes = box.overlap = 0;
    for (int d = 0; d < rank_; ++d) {
      const bool goes_on = box.row_axes == d && axes_[d].dst_stride == bytes && bytes <= kMostPeriod * e_;
      box.row_axes += goes_on && box.extents[d] > 1;
      box.pitches[d] = box.is_in_line[d] = 0;
      if ((bytes *= box.extents[d]) > most_bytes_) return false;
    }
    for (int k = 0; k < rank_; ++k) {
      const int d = by_src_[k];
      if (box.extents[d] == 1 || axes_[d].src_stride > span + kChunk) break;
      if ((span += (box.extents[d] - 1) * axes_[d].src_stride) > kMostLines) return false;
      box.pitches[d] = axes_[d].src_stride, box.is_in_line[d] = true;
    }
    box.line_bytes = span;
    // A pitch equals the source's stride modulo 16, so that chunks stay aligned. No two lines share a chunk.
    span += kChunk - 1;
    for (int d = 0; d < rank_; ++d) {
      if (box.is_in_line[d] || box.extents[d] == 1 || !axes_[d].src_stride) continue;
      box.pitches[d] = span + ((axes_[d].src_stride - span) & (kChunk - 1));
      if ((span = int64_t{box.pitches[d]} * box.extents[d]) > kMostLines) return false;
    }
    box.shared_bytes = round_up(span + kChunk, 8 * kChunk);
    return span <= std::min(kMostLines, most_bytes_ * 11 / 8);
  }

  // Shortens the cut axes, so that their last tile repeats little. Returns whether that works.
  bool even_out(Box& box, bool trims) const {
    const int last = box.row_axes - 1;
    if (trims && (last < 0 || !is_cut(box, last) || outer_alignment(box) >= kSector)) return false;
    const int overlap = trims ? ceil_div(kSector - e_, axes_[last].dst_stride) : 0;
    for (int d = 0; d < rank_; ++d) {
      if (!is_cut(box, d)) continue;
      const bool is_row = d == last && outer_alignment(box) >= kSector;
      const int64_t stride = is_row ? axes_[d].dst_stride : box.is_in_line[d] ? axes_[d].src_stride : 0;
      box.extents[d] = even_extent(axes_[d].size, box.extents[d],
                                   kSector / std::gcd<int64_t>(kSector, stride), d == last ? overlap : 0);
    }
    if (!lay_out(box)) return false;
    box.overlap = overlap;
    return !trims || box.row_axes - 1 == last;
  }

  // A multiple of `unit` if that costs little, so that aligned runs stay aligned.
  static int even_extent(int64_t size, int most, int unit, int overlap) {
    for (const int each : {unit, 1}) {
      for (int extent = most / each * each; extent > overlap && (each == 1 || 4 * extent > 3 * most);
           extent -= each) {
        const int64_t count = ceil_div(size - overlap, extent - overlap);
        const int64_t even = round_up(ceil_div(size - overlap, count) + overlap, each);
        if (count * (even - overlap) + overlap <= size + size / 10) return even;
      }
    }
    return 1;
  }

  static int lowest_bit(uint64_t bits) { return static_cast<int>(bits & -bits); }

  // Those of the starts of the tiles along an axis.
  uint64_t start_bits(const Box& box, int d, int64_t stride) const {
    return is_cut(box, d) ? stride * step(box, d) | stride * (axes_[d].size - box.extents[d]) : 0;
  }

  int line_alignment(const Box& box) const {
    uint64_t bits = reinterpret_cast<uintptr_t>(layout_.src) | kChunk;
    for (int d = 0; d < rank_; ++d)
      bits |= box.is_in_line[d] ? start_bits(box, d, axes_[d].src_stride) : axes_[d].src_stride;
    return lowest_bit(bits);
  }

  // Of the rows, if they were not cut.
  int outer_alignment(const Box& box) const {
    uint64_t bits = reinterpret_cast<uintptr_t>(layout_.dst) | kSector;
    for (int d = box.row_axes; d < rank_; ++d) bits |= axes_[d].dst_stride;
    return lowest_bit(bits);
  }

  int row_alignment(const Box& box) const {
    const int last = box.row_axes - 1;
    return lowest_bit(outer_alignment(box) | (last < 0 ? 0 : start_bits(box, last, axes_[last].dst_stride)));
  }

  // The time beyond a plain copy's, as a share of that.
  double cost(const Box& box) const {
    const Constants& c = constants();
    double bytes = e_, row_bytes = e_, repeated = 1;
    for (int d = 0; d < rank_; ++d) {
      bytes *= box.extents[d], row_bytes *= d < box.row_axes ? box.extents[d] : 1;
      repeated *= double(tiles_along(box, d)) * box.extents[d] / axes_[d].size;
    }
    const bool has_partial_sectors = !box.overlap && row_alignment(box) < kSector;
    return (line_alignment(box) < kChunk ? c.copy_unaligned_line : c.copy_line) / box.line_bytes +
           (has_partial_sectors ? c.copy_unaligned_row : c.copy_row) / row_bytes + c.copy_start / bytes +
           (e_ == 1 ? 2 : 1) * c.copy_repeat * (repeated - 1);
  }

  // Tiles that run together make long runs on both sides. Beyond that they go in the destination's order,
  // since memory takes scattered reads better than scattered writes.
  void order_tiles(const Box& box, CopyPlan& plan) const {
    PerAxis<bool> is_done;
    int x = -1, y = -1;
    for (int d = 0; d < rank_; ++d) {
      is_done[d] = !is_cut(box, d);
      if (is_cut(box, d) && box.extents[d] > 1) (y < 0 ? y : x) = d;
    }
    const auto add = [&](int d) {
      if (std::exchange(is_done[d], true)) return;
      const auto [size, src, dst] = axes_[d];
      const int by = step(box, d);
      plan.places.add({tiles_along(box, d), src * by, dst * by}, d == x ? by : 0, d == y ? by : 0);
      if (d == x || d == y) (d == x ? plan.tile.x : plan.tile.y) = {size - box.extents[d], src, dst};
    };
    const auto end_of_short_run = [&](const PerAxis<int>& order) {
      int64_t run = e_;
      for (int k = 0; k < rank_ && run <= kLongRun; run *= axes_[order[k++]].size) {
        if (!is_done[order[k]]) return run * box.extents[order[k]] <= kLongRun ? order[k] : -1;
      }
      return -1;
    };
    for (int line, row;
         line = end_of_short_run(by_src_), row = end_of_short_run(by_dst_), line >= 0 || row >= 0;)
      add(row < 0 || (line >= 0 && tiles_along(box, line) < tiles_along(box, row)) ? line : row);
    for (int d = 0; d < rank_; ++d) add(d);
    plan.blocks = plan.places.count();
  }

  const CopyLayout& layout_;
  const CopyAxis* axes_;
  const int rank_, e_;
  PerAxis<int> by_src_, by_dst_;  // the axes, from the innermost
  int most_bytes_;
  bool is_large_;
};

}  // namespace

CopyPlan plan_copy(const CopyLayout& layout) {
  CopyPlan plan{CopyKernel::kElements, layout.src, layout.dst, layout.element_bytes};
  int64_t bytes = layout.element_bytes;
  for (const CopyAxis& axis : layout.axes) bytes *= axis.size;
  const bool has_wide_rows = layout.keeps_rows() && layout.element_bytes == kChunk &&
                             layout.axes[0].size * kChunk >= constants().copy_long_row;
  if (!has_wide_rows && bytes >= constants().copy_least && layout.axes.size() <= Odometer::kMaxAxes) {
    if (const TilePlanner planner(layout, bytes); planner.fits()) {
      plan.kernel = CopyKernel::kTiles;
      planner.describe(planner.choose(), plan);
      return plan;
    }
  }
  for (const CopyAxis& axis : layout.axes) plan.places.add(axis);
  plan.blocks = ceil_div(plan.places.count(), kCopyThreads * kCopyItems);
  return plan;
}

const char* name_of(CopyKernel kernel) { return kernel == CopyKernel::kTiles ? "tiles" : "elements"; }

}  // namespace repro
