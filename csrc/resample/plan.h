// Chooses between the tiled, the rolling and the direct kernel, and sizes the tile.
#pragma once

#include <algorithm>

#include "resample/direct.h"
#include "resample/rolling.h"

namespace repro {

// How the width is cut: the results of a segment, and the most elements of the source that one reads.
struct Segments {
  int64_t size = 0, window = 0;
};

inline Segments cut_width(const ResampleParams& p, int64_t count, int per_chunk) {
  const int64_t width = p.width.results();
  Segments cut{ceil_div(width, count), per_chunk};
  if (cut.size > 64) cut.size = std::min(round_up(cut.size, 16), width);  // whole sectors of the result
  for (int64_t first = 0; first < width; first += cut.size) {
    const Span span = p.width.window(first, std::min(first + cut.size, width) - 1);
    cut.window = std::max(
        cut.window, round_up(span.end * p.channels - (span.begin * p.channels & -per_chunk), per_chunk));
  }
  return cut;
}

// Of a few cuts with windows of at most `limit`, the one that puts most results beside each other in `pitch`.
// Its size is 0 if there is none.
inline Segments best_cut(const ResampleParams& p, int per_chunk, int64_t limit, int64_t pitch) {
  constexpr int64_t kLongestResult = 8192;  // elements; more would leave a strong upsampling few blocks
  const int64_t width = p.width.results();
  int64_t count =
      std::max(ceil_div(p.width.sources() * p.channels, limit), ceil_div(width * p.channels, kLongestResult));
  Segments best;
  for (int tried = 0, found = 0; tried < 8 && found < 3; ++tried, count += 1 + count / 4) {
    const Segments cut = cut_width(p, count, per_chunk);
    if (cut.window > limit) continue;
    ++found;
    if (!best.size || pitch / cut.window * cut.size * 4 > pitch / best.window * best.size * 5) best = cut;
  }
  return best;
}

// A rolling block reads a few more planes than its own.
constexpr int64_t kLeastStretch = 4;

inline bool gains_by_rolling(const ResampleParams& p) {
  constexpr int64_t kLeastPlane = 1024;  // elements, blended over the height; fewer leave half a block idle
  return p.depth.backward && p.depth.mode == AxisMode::kLinear && p.depth.out > p.depth.in &&
         p.depth.in >= kLeastStretch && p.height.in * p.width.out * p.channels >= kLeastPlane;
}

// Returns false if the call fits no tile. Positions in a tile's tables and rows have 32 bits.
template <class T, class AnyGrid>
bool launch_tiled(const ResampleParams& p, bool rolls, const AnyGrid& grid) {
  using Tables = TapTables<Accumulator<T>>;
  constexpr int64_t kCount = kPerChunk<T>, kCapacity = Tile<T>::kCapacity, kLongestAxis = 1 << 20,
                    kLimit = 1 << 30;
  const AxisMap* maps[] = {&p.depth, &p.height, &p.width};
  Tile<T> tile{};
  int64_t tap_count = 0, positions = 0;
  for (int d = 0; d < 3; ++d) {
    const int64_t size = maps[d]->results(), most = maps[d]->most_taps();
    if (std::max(size, maps[d]->sources()) > kLongestAxis || size * most > 8 * kLongestAxis) return false;
    tile.tables.axes[d] = {*maps[d], static_cast<int>(size), static_cast<int>(most)};
    tap_count += size * most, positions += size;
  }
  const int64_t src_rows = p.planes * p.depth.sources() * p.height.sources(),
                src_length = p.width.sources() * p.channels;
  const int64_t rows = p.planes * p.depth.results() * p.height.results(),
                length = p.width.results() * p.channels;
  const int64_t row_taps = int64_t{rolls ? 1 : tile.tables.axes[0].most} * tile.tables.axes[1].most;
  if (std::max({src_rows, src_length, rows, length}) > kLimit || row_taps > tile.kMaxRowTaps) return false;

  const bool by_channels = p.channels % kCount == 0;
  const int64_t bundle = by_channels ? 1 : tile.kBundle, pitch = kCapacity / bundle / (rolls ? 2 : 1);
  // Several rows in a tile share their sources in the L1 cache; but a window of few pixels is mostly halo.
  const Segments cut =
      best_cut(p, kCount, by_channels ? std::clamp(16 * p.channels, pitch / 4, pitch) : pitch, pitch);
  if (!cut.size || (rolls && cut.size < std::min<int64_t>(4, p.width.in))) return false;  // mostly halo
  const int64_t segments = ceil_div(p.width.results(), cut.size);
  int64_t tile_rows =
      std::min({pitch / cut.window * bundle, tile.kMaxRowTaps / row_taps, int64_t{kBlockThreads},
                round_up(ceil_div(rows * segments, 8 * grid.multiprocessors), bundle)});
  if (tile_rows > bundle) tile_rows -= tile_rows % bundle;
  Roll roll{};
  if (rolls) {
    const int64_t height = p.height.in, depth = p.depth.in;
    tile_rows = std::min(tile_rows, round_up(ceil_div(height, ceil_div(height, tile_rows)), bundle));
    const int64_t pillars = p.planes * segments * ceil_div(height, tile_rows);
    const int64_t stretches = std::min(ceil_div(16 * grid.multiprocessors, pillars), depth / kLeastStretch);
    roll.stretch = static_cast<int>(ceil_div(depth, stretches));
    roll.row_tiles = ceil_div(height, tile_rows), roll.stretches = ceil_div(depth, roll.stretch);
  }
  const int64_t blocks =
      segments * (rolls ? p.planes * roll.row_tiles.value * roll.stretches.value : ceil_div(rows, tile_rows));
  if (blocks > kLimit) return false;

  tile.src = static_cast<const T*>(p.src), tile.dst = static_cast<T*>(p.dst);
  tile.src_end = tile.src + src_rows * src_length;
  tile.src_length = src_length, tile.dst_length = length, tile.all_rows = rows;
  tile.rows = tile_rows, tile.row_taps = row_taps, tile.start = p.width.start();
  tile.paired = sizeof(T) > 2 || (length % 2 == 0 && cut.size * p.channels % 2 == 0);
  tile.segments = segments, tile.depth = p.depth.results(), tile.height = p.height.results(),
  tile.channels = p.channels;
  tile.chunks = cut.window / kCount;
  tile.columns = ceil_div(cut.size * p.channels, by_channels ? kCount : sizeof(T) == 2 ? 2 : 1);

  Tables& tables = tile.tables;
  auto* taps = static_cast<Tap<Accumulator<T>>*>(grid.workspace(tap_count * sizeof(Tap<Accumulator<T>>) +
                                                                segments * sizeof(*tables.windows) +
                                                                positions * sizeof(int)));
  tables.segment = cut.size;
  tables.windows = reinterpret_cast<typename Tables::Window*>(taps + tap_count);
  int* counts = reinterpret_cast<int*>(tables.windows + segments);
  for (auto& axis : tables.axes) {
    axis.taps = taps, axis.counts = counts;
    taps += axis.size * axis.most, counts += axis.size;
  }
  launch(grid, tables, tables.blocks());
  const auto run = [&](auto kind) {
    if (rolls) return launch(grid, RollingResample<T, kind>{{tile}, roll}, blocks, tile.shared_bytes());
    launch(grid, TiledResample<T, kind>{tile}, blocks, tile.shared_bytes());
  };
  by_channels                ? run(std::integral_constant<RowKind, RowKind::kChannels>{})
  : src_length % kCount == 0 ? run(std::integral_constant<RowKind, RowKind::kAligned>{})
                             : run(std::integral_constant<RowKind, RowKind::kUnaligned>{});
  return true;
}

template <class AnyGrid>
void run_resample(const ResampleParams& p, const AnyGrid& grid) {
  // A table of taps pays only if many lines read it.
  constexpr int64_t kLeastLines = 512, kLongLine = 2048;
  const bool is_line = p.depth.copies() && p.height.copies();
  const bool few_long_lines = is_line && p.planes * p.depth.in * p.height.in * p.channels <= kLeastLines &&
                              p.width.results() >= kLongLine;
  dispatch(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (gains_by_rolling(p) && launch_tiled<T>(p, true, grid)) return;
    if (!few_long_lines && launch_tiled<T>(p, false, grid)) return;
    const auto run = [&](const auto& direct) { launch(grid, direct, direct.blocks()); };
    is_line ? run(DirectResample<T, true>(p, grid.multiprocessors))
            : run(DirectResample<T, false>(p, grid.multiprocessors));
  });
}

}  // namespace repro
