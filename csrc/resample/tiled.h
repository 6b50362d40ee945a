// The separable weighted sum, in two passes through shared memory. Backward too it gathers, so no atomics.
// Idea: a row is the width with its channels, and a block takes a segment of several rows of the result. It
//   first blends the source rows over depth and height, in 16-byte chunks, into one row of float32 for each
//   row of the result. It then blends along the width, out of shared memory. All taps come from small tables
//   that a kernel before it fills, so it knows no interpolation rule and does no float64 arithmetic.
// Bound: memory, with the instruction rate close behind for trilinear upsampling.
#pragma once

#include "common/chunks.h"
#include "resample/resample.h"

namespace repro {

template <class Value>
struct alignas(2 * sizeof(Value)) Tap {
  int source;
  Value weight;
};

template <class Value>
struct TapTables {
  static constexpr const char* kName = "resample tables";
  static constexpr int kResident = 1;

  struct Table {
    AxisMap map;
    int size, most;
    int* counts;
    Tap<Value>* taps;  // [most][size]
  };
  struct alignas(8) Window {
    int begin, end;
  };

  Table axes[3];    // depth, height, width
  int segment;      // results along the width that a block takes
  Window* windows;  // the sources of each segment

  int64_t blocks() const { return ceil_div(axes[0].size + axes[1].size + axes[2].size, kBlockThreads); }

  REPRO_HD void operator()(const Block& block) const {
    block.threads([&](int thread) {
      int i = static_cast<int>(block.index) * kBlockThreads + thread, d = 0;
      while (d < 3 && i >= axes[d].size) i -= axes[d++].size;
      if (d == 3) return;
      const Table& axis = axes[d];
      const Taps taps = axis.map.taps(i);
      expect(taps.count <= axis.most, "a result has more taps than its table has room for");
      axis.counts[i] = static_cast<int>(taps.count);
      axis.taps[i] = {};  // the first is read even if there is none
      REPRO_NO_UNROLL
      for (int k = 0; k < taps.count; ++k) {
        axis.taps[k * axis.size + i] = {static_cast<int>(taps[k]),
                                        static_cast<Value>(axis.map.weight(i, taps[k]))};
      }
      if (d < 2 || i % segment) return;
      const Span window = axis.map.window(i, lesser(i + segment, axis.size) - 1);
      windows[i / segment] = {static_cast<int>(window.begin), static_cast<int>(window.end)};
    });
  }
};

enum class RowKind {
  kChannels,   // the channels fill whole chunks: a thread writes a chunk of one pixel
  kAligned,    // a thread writes 4 bytes or one element of each of 8 rows, and so looks up a tap once for 8
  kUnaligned,  // the same, from source rows that do not start at whole chunks
};

template <class T>
struct Tile {
  using Value = Accumulator<T>;
  static constexpr int kCapacity = 32768 / sizeof(Value), kMaxRowTaps = 8192 / sizeof(Tap<Value>);
  static constexpr int kBundle = 8;  // rows of one thread, but for kChannels

  TapTables<Value> tables;
  const T *src, *src_end;
  T* dst;
  int src_length, dst_length, all_rows;
  int rows, row_taps;  // of a block; the most that one row has
  Value start;         // of a sum
  bool paired;         // two 16-bit results are one aligned word
  IndexDivisor segments, depth, height, channels;
  IndexDivisor chunks;   // of a blended row
  IndexDivisor columns;  // threads that write one row

  int shared_bytes() const {
    return kCapacity * sizeof(Value) + rows * (row_taps * sizeof(Tap<Value>) + sizeof(int));
  }
};

template <class T, RowKind kKind>
struct TiledResample : Tile<T> {
  using Value = Accumulator<T>;
  static constexpr const char* kName = "tiled resample";
  static constexpr int kResident = 4, kCount = kPerChunk<T>;
  static constexpr int kRows = kKind == RowKind::kChannels ? 1 : Tile<T>::kBundle,
                       kPitch = Tile<T>::kCapacity / kRows;
  static constexpr int kWidth = kKind == RowKind::kChannels ? kCount : sizeof(T) == 2 ? 2 : 1;
  struct alignas(16) Quad : Array<Value, kPerChunk<Value>> {};

  struct Place {
    int first_row, rows;
    int begin, end;    // of the results, in a row
    int origin, span;  // of the sources, in a row; the origin is a whole number of chunks
    Value* blended;
    Tap<Value>* taps;  // [rows][row_taps]
    int* counts;
  };

  REPRO_HD void operator()(const Block& block) const {
    const Tile<T>& t = *this;
    uint32_t tile = static_cast<uint32_t>(block.index);
    Place place = place_of(block, t.segments.peel(tile));
    place.first_row = tile * t.rows;
    place.rows = lesser(t.rows, t.all_rows - place.first_row);
    block.threads_then_sync([&](int thread) { list_source_rows(place, thread); });
    block.threads_then_sync([&](int thread) { blend_rows(place, thread); });
    block.threads([&](int thread) { blend_columns(place, thread); });
  }

 protected:
  // All but its rows.
  REPRO_HD Place place_of(const Block& block, int segment) const {
    const Tile<T>& t = *this;
    const int channels = t.channels.value;
    const auto window = t.tables.windows[segment];
    Place place;
    place.begin = segment * t.tables.segment * channels;
    place.end = lesser(place.begin + t.tables.segment * channels, t.dst_length);
    place.origin = window.begin * channels & -kCount;
    place.span = window.end * channels - place.origin;
    place.blended = reinterpret_cast<Value*>(block.shared);
    place.taps = reinterpret_cast<Tap<Value>*>(place.blended + t.kCapacity);
    place.counts = reinterpret_cast<int*>(place.taps + t.rows * t.row_taps);
    expect(place.span <= static_cast<int>(t.chunks.value) * kCount, "a window is wider than planned");
    return place;
  }

  // The rows of a bundle lie kPitch apart, which costs their loads no address arithmetic.
  REPRO_HD int start_of(unsigned row) const {
    return row % kRows * kPitch + row / kRows * this->chunks.value * kCount;
  }

  // A widened 16-bit chunk is two Quads. kChannels keeps them far apart, against bank conflicts.
  REPRO_HD static Quad& quad(const Place& place, unsigned at, int half) {
    const bool apart = kKind == RowKind::kChannels && sizeof(T) == 2;
    return *reinterpret_cast<Quad*>(place.blended +
                                    (apart ? at / 2 + half * (kPitch / 2) : at + half * kPerChunk<Value>));
  }

  REPRO_HD static Values<T> read_blended(const Place& place, unsigned at) {
    Values<T> values;
    REPRO_UNROLL
    for (int half = 0; half < kCount / kPerChunk<Value>; ++half) {
      const Quad part = quad(place, at, half);
      REPRO_UNROLL
      for (int j = 0; j < kPerChunk<Value>; ++j) values[half * kPerChunk<Value> + j] = part[j];
    }
    return values;
  }

  REPRO_HD static void write_blended(const Place& place, unsigned at, const Values<T>& values) {
    REPRO_UNROLL
    for (int half = 0; half < kCount / kPerChunk<Value>; ++half) {
      Quad part;
      REPRO_UNROLL
      for (int j = 0; j < kPerChunk<Value>; ++j) part[j] = values[half * kPerChunk<Value> + j];
      quad(place, at, half) = part;
    }
  }

  // Starts the load of a tap's chunk, which lies at `in_row_0` in the first row. Returns the tap's weight.
  REPRO_HD Value load_tap(SplitChunk& chunk, const T* in_row_0, Tap<Value> tap) const {
    const T* source = in_row_0 + int64_t{tap.source} * this->src_length;
    if constexpr (kKind != RowKind::kUnaligned) {
      chunk.low = load_chunk(source);
    } else if (source + 2 * kCount <= this->src_end) {
      chunk.load(source);
    } else {
      chunk.low = load_elements(source, 0, static_cast<int>(this->src_end - source));
    }
    return tap.weight;
  }

  REPRO_HD static void add_chunk(Values<T>& sums, Value weight, const SplitChunk& chunk) {
    const Values<T> values = unpack<T>(chunk.joined());
    REPRO_UNROLL
    for (int j = 0; j < kCount; ++j) sums[j] += weight * values[j];
  }

  // The taps of result row `y` in the source plane that starts at row `first`.
  REPRO_HD void list_rows_of_plane(Tap<Value>* to, int y, int first, Value weight) const {
    const auto& height = this->tables.axes[1];
    const int high = height.counts[y];
    REPRO_NO_UNROLL
    for (int k = 0; k < high; ++k) {
      // In a gradient, neighbouring rows share half of their sources. If every other row takes them
      // backward, both load them at the same time, and the L1 cache serves one.
      const Tap<Value> tap = height.taps[(high > 2 && y % 2 ? high - 1 - k : k) * height.size + y];
      to[k] = {first + tap.source, weight * tap.weight};
    }
  }

  REPRO_HD void list_source_rows(const Place& place, int row) const {
    const Tile<T>& t = *this;
    if (row >= place.rows) return;
    const auto &depth = t.tables.axes[0], &height = t.tables.axes[1];
    uint32_t plane = place.first_row + row;
    const int y = t.height.peel(plane), z = t.depth.peel(plane), deep = depth.counts[z],
              high = height.counts[y];
    place.counts[row] = deep * high;
    REPRO_NO_UNROLL
    for (int i = 0; i < deep; ++i) {
      const Tap<Value> outer = depth.taps[i * depth.size + z];
      const int first = static_cast<int>((plane * depth.map.sources() + outer.source) * height.map.sources());
      list_rows_of_plane(place.taps + row * t.row_taps + i * high, y, first, outer.weight);
    }
  }

  REPRO_HD void blend_rows(const Place& place, int thread) const {
    // Unaligned rows mostly come from padding, where a row has one tap.
    constexpr int kItems = 2, kTaps = kKind == RowKind::kUnaligned ? 1 : 2;
    const Tile<T>& t = *this;
    REPRO_NO_UNROLL
    for (int first = thread; first < place.rows * static_cast<int>(t.chunks.value);
         first += kItems * kBlockThreads) {
      Values<T> sums[kItems];
      uint32_t rows[kItems];
      const T* sources[kItems];  // in row 0
      int columns[kItems], counts[kItems], most = 0;
      REPRO_UNROLL
      for (int i = 0; i < kItems; ++i) {
        rows[i] = first + i * kBlockThreads;
        columns[i] = t.chunks.peel(rows[i]) * kCount;
        counts[i] =
            static_cast<int>(rows[i]) < place.rows && columns[i] < place.span ? place.counts[rows[i]] : 0;
        most = greater(most, counts[i]);
        sources[i] = t.src + (place.origin + columns[i]);
        keep_in_place(sources[i]);
        REPRO_UNROLL
        for (int j = 0; j < kCount; ++j) sums[i][j] = t.start;
      }
      REPRO_NO_UNROLL
      for (int k = 0; k < most; k += kTaps) {
        SplitChunk chunks[kItems * kTaps] = {};
        Value weights[kItems * kTaps];
        REPRO_UNROLL
        for (int n = 0; n < kItems * kTaps; ++n) {
          const int i = n / kTaps;
          weights[n] = -Value{0};
          if (k + n % kTaps < counts[i])
            weights[n] = load_tap(chunks[n], sources[i], place.taps[rows[i] * t.row_taps + k + n % kTaps]);
        }
        REPRO_UNROLL
        for (int n = 0; n < kItems * kTaps; ++n) add_chunk(sums[n / kTaps], weights[n], chunks[n]);
      }
      REPRO_UNROLL
      for (int i = 0; i < kItems; ++i) {
        if (static_cast<int>(rows[i]) < place.rows)
          write_blended(place, start_of(rows[i]) + columns[i], sums[i]);
      }
    }
  }

  // The sum over the taps of the result at `column`, of what read(position in a blended row) gives.
  template <int kSize, class Read>
  REPRO_HD Array<Value, kSize> blend(const Place& place, uint32_t column, const Read& read) const {
    const auto& width = this->tables.axes[2];
    const int channels = this->channels.value, offset = this->channels.peel(column) - place.origin;
    const int count = width.counts[column];
    const Tap<Value>* next = width.taps + column;
    Tap<Value> tap = *next;
    if (count == 0) return {};
    Array<Value, kSize> sums = read(tap.source * channels + offset);
    REPRO_UNROLL
    for (int j = 0; j < kSize; ++j) sums[j] *= tap.weight;
    REPRO_NO_UNROLL
    for (int k = 1; k < count; ++k) {
      tap = *(next += width.size);
      const Array<Value, kSize> values = read(tap.source * channels + offset);
      REPRO_UNROLL
      for (int j = 0; j < kSize; ++j) sums[j] += tap.weight * values[j];
    }
    return sums;
  }

  REPRO_HD void blend_columns(const Place& place, int thread) const {
    const Tile<T>& t = *this;
    REPRO_NO_UNROLL
    for (int item = thread; item < ceil_div(place.rows, +kRows) * static_cast<int>(t.columns.value);
         item += kBlockThreads) {
      uint32_t bundle = item;
      const int column = place.begin + t.columns.peel(bundle) * kWidth, row = bundle * kRows,
                start = start_of(row);
      if (column >= place.end) continue;
      T* target = t.dst + (int64_t{place.first_row + row} * t.dst_length + column);
      if constexpr (kKind == RowKind::kChannels) {
        const auto read = [&](int at) { return read_blended(place, start + at); };
        store_chunk(target, pack<T>(blend<kCount>(place, column, read)));
      } else {
        const int size = lesser(place.end - column, +kWidth);
        Array<Value, kWidth> sums[kRows];
        REPRO_UNROLL
        for (int j = 0; j < kWidth; ++j) {
          const auto down = blend<kRows>(place, column + (j > 0 && size > j), [&](int at) {
            Array<Value, kRows> values;
            REPRO_UNROLL
            for (int r = 0; r < kRows; ++r) values[r] = place.blended[start + at + r * kPitch];
            return values;
          });
          REPRO_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r][j] = down[r];
        }
        const auto store_rows = [&](const auto& store) {
          REPRO_UNROLL
          for (int r = 0; r < kRows; ++r) store(r, target + int64_t{r} * t.dst_length, pack<T>(sums[r]));
        };
        if (t.paired && row + kRows <= place.rows) {
          store_rows(
              [](int, T* address, const Chunk& chunk) { store_chunk<kWidth * sizeof(T)>(address, chunk); });
        } else {
          store_rows([&](int r, T* address, const Chunk& chunk) {
            store_elements<T, kWidth>(address, chunk, 0, row + r < place.rows ? size : 0);
          });
        }
      }
    }
  }
};

}  // namespace repro
