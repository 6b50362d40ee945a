#include "gemm/schedule.h"

#include <algorithm>
#include <cmath>

#include "common/constants.h"

namespace repro {
namespace {

constexpr int64_t kMaxSplits = 2048;  // one thread adds them up

void set_splits(Schedule& s, int64_t split_tiles, int64_t splits) {
  s.whole += s.split_tiles - split_tiles;
  s.split_tiles = split_tiles;
  s.split_steps = std::max<int64_t>(ceil_div(s.steps, splits), 1);
  s.splits = std::max<int64_t>(ceil_div(s.steps, s.split_steps), 1);
}

// A band is as tall as the tiles in flight are wide, or taller while its rows of `a` fit in the cache.
int64_t band_height(const GemmParams& p, const Tiling& tiling) {
  if (tiling.shape.m == 1) return 1;
  const auto square = static_cast<int64_t>(std::sqrt(tiling.workers * tiling.shape.n / tiling.shape.m));
  const int64_t cached = static_cast<int64_t>(constants().gemm_band) /
                         (tiling.shape.m * std::max<int64_t>(p.k, 1) * size_of(p.dtype));
  return std::max<int64_t>({square, std::min(cached, 2 * square), 1});
}

}  // namespace

double duration(const Schedule& s, const Tiling& tiling) {
  const int64_t whole = ceil_div(s.whole, tiling.workers) * s.steps;
  if (s.split_tiles == 0) return whole;
  return whole + ceil_div(s.parts(), tiling.workers) * s.split_steps + tiling.split_cost +
         std::ceil(s.parts() * tiling.part_cost / tiling.workers);
}

Schedule make_schedule(const GemmParams& p, const Tiling& tiling, bool all_split) {
  Schedule s{tiling.shape};
  const int64_t tiles_m = ceil_div(p.m, s.shape.m), band = std::min(band_height(p, tiling), tiles_m);
  s.tiles_n = ceil_div(p.n, s.shape.n);
  s.last_band = (tiles_m - 1) / band;
  s.per_matrix = Divisor(tiles_m * s.tiles_n);
  s.per_band = Divisor(band * s.tiles_n);
  s.band_rows = Divisor(band);
  s.last_band_rows = Divisor(tiles_m - s.last_band * band);
  s.k_steps = Divisor(std::max<int64_t>(ceil_div(p.k, s.shape.k), 1));
  s.steps = ceil_div(p.k, s.shape.k) * (p.sum_batch ? p.batch : 1);
  const int64_t tiles = s.whole = s.per_matrix.value * (p.sum_batch ? 1 : p.batch);

  const int64_t tail = all_split ? tiles : tiles % tiling.workers;
  set_splits(s, all_split ? tiles : 0, 1);
  if (tail > 0) {
    const int64_t room = kMaxPartBytes / (tail * s.area() * std::max(size_of(p.dtype), 4));
    // The best counts are those that just fill a number of rounds.
    for (int64_t rounds = 1; rounds <= 4; ++rounds) {
      const int64_t splits = std::min({rounds * tiling.workers / tail, room, kMaxSplits, s.steps / 2});
      if (splits < 2) continue;
      Schedule other = s;
      set_splits(other, tail, splits);
      if (duration(other, tiling) < duration(s, tiling)) s = other;
    }
  }
  s.per_split = Divisor(std::max<int64_t>(s.split_tiles, 1));
  return s;
}

}  // namespace repro
