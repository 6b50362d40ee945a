// Chooses between the tiled and the direct kernel, and sizes the tile.
#pragma once

#include <algorithm>

#include "resample/direct.h"
#include "resample/tiled.h"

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

// Returns false if the call fits no tile. Positions in a tile's tables and rows have 32 bits.
template <class T, class AnyGrid>
bool launch_tiled(const ResampleParams& p, const AnyGrid& grid) {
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
  const int64_t row_taps = int64_t{tile.tables.axes[0].most} * tile.tables.axes[1].most;
  if (std::max({src_rows, src_length, rows, length}) > kLimit || row_taps > tile.kMaxRowTaps) return false;

  const bool by_channels = p.channels % kCount == 0;
  const int64_t bundle = by_channels ? 1 : tile.kBundle, pitch = kCapacity / bundle;
  // Several rows in a tile share their sources in the L1 cache; but a window of few pixels is mostly halo.
  const Segments cut =
      best_cut(p, kCount, by_channels ? std::clamp(16 * p.channels, pitch / 4, pitch) : pitch, pitch);
  if (!cut.size) return false;
  const int64_t segments = ceil_div(p.width.results(), cut.size);
  int64_t tile_rows =
      std::min({pitch / cut.window * bundle, tile.kMaxRowTaps / row_taps, int64_t{kBlockThreads},
                round_up(ceil_div(rows * segments, 8 * grid.multiprocessors), bundle)});
  if (tile_rows > bundle) tile_rows -= tile_rows % bundle;
  if (segments * ceil_div(rows, tile_rows) > kLimit) return false;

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
  const auto run = [&](const auto& kernel) { launch(grid, kernel, tile.blocks(), tile.shared_bytes()); };
  by_channels                ? run(TiledResample<T, RowKind::kChannels>{tile})
  : src_length % kCount == 0 ? run(TiledResample<T, RowKind::kAligned>{tile})
                             : run(TiledResample<T, RowKind::kUnaligned>{tile});
  return true;
}

template <class AnyGrid>
void run_resample(const ResampleParams& params, const AnyGrid& grid) {
  dispatch(params.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (launch_tiled<T>(params, grid)) return;
    const DirectResample<T> direct(params);
    launch(grid, direct, ceil_div(direct.count, kBlockThreads));
  });
}

}  // namespace repro
