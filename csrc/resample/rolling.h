// The gradient of a linear upsampling of the depth. Each plane of the source belongs to two planes of the
// result, and the tiled kernel would read it for each.
// Idea: a block takes some rows of the height, and rolls along the depth. It blends a source plane's rows
// once,
//   adds them to this result, and keeps the next result's share in the upper half of its shared memory.
// Bound: memory.
#pragma once

#include "resample/tiled.h"

namespace repro {

struct Roll {
  IndexDivisor row_tiles, stretches;  // of the height, and of the depth
  int stretch;                        // result planes of a block
};

template <class T, RowKind kKind>
struct RollingResample : TiledResample<T, kKind> {
  using Tiled = TiledResample<T, kKind>;
  using Value = Accumulator<T>;
  using Place = typename Tiled::Place;
  static constexpr const char* kName = "rolling resample";
  static constexpr int kResident = kKind == RowKind::kUnaligned ? 3 : 4, kCount = kPerChunk<T>, kTaps = 4;

  Roll roll;

  REPRO_HD void operator()(const Block& block) const {
    const Tile<T>& t = *this;
    uint32_t volume = static_cast<uint32_t>(block.index);
    Place place = this->place_of(block, t.segments.peel(volume));
    const int y = roll.row_tiles.peel(volume) * t.rows, first = roll.stretches.peel(volume) * roll.stretch;
    const int end = lesser<int>(first + roll.stretch, t.depth.value);
    place.rows = lesser<int>(t.rows, t.height.value - y);
    block.threads_then_sync([&](int row) {
      if (row >= place.rows) return;
      place.counts[row] = t.tables.axes[1].counts[y + row];
      this->list_rows_of_plane(place.taps + row * t.row_taps, y + row, 0, 1);
    });
    REPRO_NO_UNROLL
    for (int z = first, done = 0; z < end; ++z) {
      const Planes own = planes_of(z), next = z + 1 < end ? planes_of(z + 1) : Planes{};
      const Step step{volume, z, z > first, greater(own.begin, done), own, next};
      place.first_row = (volume * t.depth.value + z) * t.height.value + y;
      block.threads_then_sync([&](int thread) { blend_planes(place, step, thread); });
      block.threads_then_sync([&](int thread) { this->blend_columns(place, thread); });
      done = own.end;
    }
  }

 private:
  struct Planes {
    int begin, end;
  };
  struct Step {
    uint32_t volume;
    int z;
    bool continues;  // the step before has added the planes up to `from`
    int from;
    Planes own, next;  // the sources of this result, and of the block's next one
  };

  REPRO_HD Planes planes_of(int z) const {
    const auto& depth = this->tables.axes[0];
    return {depth.taps[z].source, depth.taps[z].source + depth.counts[z]};
  }

  REPRO_HD void blend_planes(const Place& place, const Step& step, int thread) const {
    const Tile<T>& t = *this;
    const auto &depth = t.tables.axes[0], &height = t.tables.axes[1];
    REPRO_NO_UNROLL
    for (int item = thread; item < place.rows * static_cast<int>(t.chunks.value); item += kBlockThreads) {
      uint32_t row = item;
      const int column = t.chunks.peel(row) * kCount, at = this->start_of(row) + column;
      if (column >= place.span) continue;
      Values<T> sums = step.continues ? Tiled::read_blended(place, at + Tiled::kPitch / 2) : Values<T>{},
                kept{};
      REPRO_NO_UNROLL
      for (int plane = step.from; plane < step.own.end; ++plane) {
        const int64_t first_row = (step.volume * depth.map.sources() + plane) * height.map.sources();
        const Values<T> blended =
            blend_plane(place, row, t.src + (first_row * t.src_length + place.origin + column));
        const auto add = [&](Values<T>& to, int z, Planes planes) {
          const Value weight = depth.taps[(plane - planes.begin) * depth.size + z].weight;
          REPRO_UNROLL
          for (int j = 0; j < kCount; ++j) to[j] += weight * blended[j];
        };
        add(sums, step.z, step.own);
        if (plane >= step.next.begin && plane < step.next.end) add(kept, step.z + 1, step.next);
      }
      Tiled::write_blended(place, at, sums);
      Tiled::write_blended(place, at + Tiled::kPitch / 2, kept);
    }
  }

  // One chunk of a row, blended over the height. `source` is its place in the plane's first row.
  REPRO_HD Values<T> blend_plane(const Place& place, int row, const T* source) const {
    Values<T> sums{};
    const int count = place.counts[row];
    REPRO_NO_UNROLL
    for (int k = 0; k < count; k += kTaps) {
      SplitChunk chunks[kTaps] = {};
      Value weights[kTaps] = {};
      REPRO_UNROLL
      for (int n = 0; n < kTaps; ++n) {
        if (k + n < count)
          weights[n] = this->load_tap(chunks[n], source, place.taps[row * this->row_taps + k + n]);
      }
      REPRO_UNROLL
      for (int n = 0; n < kTaps; ++n) Tiled::add_chunk(sums, weights[n], chunks[n]);
    }
    return sums;
  }
};

}  // namespace repro
