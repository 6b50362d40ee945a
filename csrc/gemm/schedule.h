// How one launch cuts a product into tiles and steps. Every GEMM kernel, the CPU's too, follows this.
// Whole tiles come first. The last ones, too few to fill the machine, are split along k; each part goes to
// the workspace, and finish() adds the parts in a fixed order, so the same inputs give the same bits.
#pragma once

#include "common/divisor.h"
#include "common/element.h"
#include "gemm/params.h"

namespace repro {

struct TileShape {
  int m, n, k;
};

struct Tile {
  int64_t batch, row, col;
};

struct Work {
  Tile tile;
  int64_t first_step, end_step;
  int64_t part;  // which tile of the workspace takes the sums; -1 if they are the result
};

// A step covers shape.k values of k in one matrix of the batch.
struct Step {
  int64_t batch, k;
};

struct Schedule {
  TileShape shape;
  int64_t whole;        // tiles that are not split
  int64_t split_tiles;  // the rest
  int64_t splits;
  int64_t steps, split_steps;
  // Tiles run down a band of rows and then across, so that those in flight share their operands in cache.
  Divisor per_matrix, per_band, band_rows, last_band_rows, per_split;
  int64_t last_band, tiles_n;
  Divisor k_steps;

  REPRO_HD int64_t parts() const { return split_tiles * splits; }
  REPRO_HD int64_t items() const { return whole + parts(); }
  REPRO_HD int area() const { return shape.m * shape.n; }

  REPRO_HD Tile tile(int64_t index) const {
    const auto matrix = per_matrix.divide(index);
    const auto band = per_band.divide(matrix.remainder);
    const auto at = (band.quotient == last_band ? last_band_rows : band_rows).divide(band.remainder);
    const int64_t col = band.quotient & 1 ? tiles_n - 1 - at.quotient : at.quotient;
    return {matrix.quotient, (band.quotient * band_rows.value + at.remainder) * shape.m, col * shape.n};
  }

  REPRO_HD Work work(int64_t item) const {
    const int64_t part = item - whole;
    if (part < 0) return {tile(item), 0, steps, -1};
    const auto split = per_split.divide(part);
    const int64_t first = split.quotient * split_steps;
    return {tile(whole + split.remainder), first, lesser(first + split_steps, steps), part};
  }

  REPRO_HD Step step(const Tile& tile, int64_t index) const {
    const auto at = k_steps.divide(index);
    return {tile.batch + at.quotient, at.remainder * shape.k};
  }

  REPRO_HD void advance(Step& step) const {
    step.k += shape.k;
    if (step.k == k_steps.value * shape.k) step = {step.batch + 1, 0};
  }
};

// One launch. A product that is too deep for one takes several, which pass their sums on through `carry`.
struct GemmJob {
  GemmParams params;
  Schedule schedule;
  void* parts;  // [part][shape.m][shape.n] sums
  void* carry;  // [tile][shape.m][shape.n] sums
  bool reads_carry, writes_carry;
  void* pieces;      // room for the bfloat16 pieces of b, for the kernel that multiplies those
  bool cuts_pieces;  // else an earlier launch has left them there
};

template <class T>
REPRO_HD T* address(const Matrix& matrix, int64_t batch, int64_t row, int64_t col) {
  return static_cast<T*>(matrix.data) + batch * matrix.batch_stride + row * matrix.row_stride +
         col * matrix.col_stride;
}

template <class T>
REPRO_HD void store_result(const GemmParams& p, int64_t batch, int64_t row, int64_t col, Accumulator<T> sum) {
  if (p.bias.data) sum += widen(*address<T>(p.bias, batch, row, col));
  *address<T>(p.out, batch, row, col) = round_to<T>(sum);
}

// Puts the sum for (row, col) of a tile where it belongs, if that element exists.
template <class T>
REPRO_HD void store_sum(const GemmJob& job, const Work& work, int row, int col, Accumulator<T> sum) {
  const Tile& tile = work.tile;
  if (tile.row + row >= job.params.m || tile.col + col >= job.params.n) return;
  if (work.part < 0) return store_result<T>(job.params, tile.batch, tile.row + row, tile.col + col, sum);
  const Schedule& s = job.schedule;
  static_cast<Accumulator<T>*>(job.parts)[work.part * s.area() + row * s.shape.n + col] = sum;
}

// Adds up the parts of one element of the split tiles, of which there are split_tiles * area(). They fit the
// workspace.
template <class T>
REPRO_HD void finish(const GemmJob& job, uint32_t element) {
  const Schedule& s = job.schedule;
  const uint32_t line = element / s.shape.n;
  const Tile tile = s.tile(s.whole + line / s.shape.m);
  const int64_t row = tile.row + line % s.shape.m, col = tile.col + element % s.shape.n;
  if (row >= job.params.m || col >= job.params.n) return;
  auto* carry = static_cast<Accumulator<T>*>(job.carry);
  const auto* parts = static_cast<const Accumulator<T>*>(job.parts) + element;
  Accumulator<T> sum = job.reads_carry ? carry[element] : 0;
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
  for (int64_t split = 0; split < s.splits; ++split) sum += parts[split * s.split_tiles * s.area()];
  if (job.writes_carry) {
    carry[element] = sum;
  } else {
    store_result<T>(job.params, tile.batch, row, col, sum);
  }
}

// What a kernel tells the scheduler of itself.
struct Tiling {
  TileShape shape;
  int64_t workers;    // tiles that run at once
  double split_cost;  // the time of the second pass, in steps
  double part_cost;   // the time to write and read back one round of parts, in steps
};

// `params` has work to do. With `all_split`, every tile goes through the workspace.
Schedule make_schedule(const GemmParams& params, const Tiling& tiling, bool all_split);

// The time that a schedule takes, in steps.
double duration(const Schedule& schedule, const Tiling& tiling);

// The most bytes of parts that make_schedule() asks for, unless `all_split` forces more.
constexpr int64_t kMaxPartBytes = 36 << 20;

}  // namespace repro
