// A forward pass or an input gradient on tensor cores: its parameters, and all of its index arithmetic.
//
// Positions are the rows of the matrix product, and output channels its columns. Each of two warpgroups keeps
// `tiles` products of 64 rows, and product j holds the output columns that leave j modulo `tiles`. A thread
// so ends with a run of neighbouring columns, and of neighbouring channels, and stores either layout
// directly. A stage holds one plane's window for a chunk of channels, and the weights that meet it.
#pragma once

#include "common/chunks.h"
#include "conv/halo/boxes.h"
#include "conv/halo/window.h"
#include "conv/nonfinite/nonfinite.h"

namespace repro::halo {

constexpr int kMaxSteps = 64, kMaxTiles = 4, kStencilConsumers = 2;

// What a kernel is compiled for. A rolling one walks along the depth and keeps three output planes, so it
// stages a plane once for its three depth taps, and multiplies three times as wide.
//
// With 4 channels, reading the window would take far longer than multiplying it. That kernel folds: the three
// taps along a row are further columns of the product. Product j then reads source column j once for the
// results j, j - 1 and j - 2, and a thread adds the three parts of each result as it stores.
struct StencilShape {
  int channels, tiles;
  bool rolling;

  REPRO_HD constexpr int parts() const { return channels == 4 ? 3 : 1; }  // of a result
  REPRO_HD constexpr int planes() const { return rolling ? 3 : 1; }
  REPRO_HD constexpr int products() const { return tiles + parts() - 1; }
  REPRO_HD constexpr int width() const { return round_up(planes() * parts() * channels, 8); }
  REPRO_HD constexpr int sums() const { return products() * width() / 2; }         // in a thread
  REPRO_HD constexpr int run() const { return channels < 32 ? channels / 4 : 8; }  // channels side by side
  // The widest kernels have no registers to spare for another way to store.
  REPRO_HD constexpr bool has_half_runs() const { return run() > 2 && sums() <= 128; }

  // A thread's sums of one position are [plane][part][channel]. Its channels, counted from its first one, are
  // offset(0), offset(1), ...
  REPRO_HD constexpr int offset(int i) const { return i / run() * 4 * run() + i % run(); }

  struct Column {
    int plane, part, channel;  // the plane is planes() in a column that only rounds up the width
  };

  // A thread has the columns 2 * (lane % 4) and the next, of each 8.
  REPRO_HD constexpr Column column(int index) const {
    const int sum = index / 8 * 2 + index % 2, block = sum / (channels / 4);
    return {block / parts(), block % parts(), index % 8 / 2 * run() + offset(sum % (channels / 4))};
  }
};

// What one access writes: a value, 2 or 4 neighbouring columns, or a run of channels or half of one.
enum class Store { kScalars, kPairs, kQuads, kHalfRuns, kRuns };

// One block's unit of work: a tile of one output plane, or of several if it rolls.
struct StencilWork {
  int64_t sample, first_plane, row;
  int planes;  // of the source, that it walks through
  int column_tile, channel_tile, group, skip;
};

struct Stencil {
  StencilShape shape;
  Input source;
  Boxes boxes;
  void* result;
  const Slot* weights;  // [channel tile][depth tap][chunk][piece][step][2][width]
  const float* bias;    // [channel tile][channels], or null

  int64_t result_extent[3], result_stride[5];
  int result_channels;           // in a group
  int64_t origin[3];             // the source coordinates of the first tile's corner
  int64_t plane_step, tap_step;  // source planes between output planes, and between depth taps
  int depth_taps, chunks, chunk_channels;
  int row_step;  // source rows between output rows
  Store store;
  bool some_quads;  // with kPairs: a row that is aligned in one channel is so in all
  bool followed;    // by nonfinite::add_to_results(), which may be launched meanwhile
  uint32_t zero;    // which the compiler cannot know

  // A tile, in slots: 8 rows of a product are 8 slots in a row, a strip.
  IndexDivisor pitch;  // between output rows
  int strip_step;      // between strips
  int half_step;       // between the two warpgroups
  int advance;         // between row tiles
  int tile_slots;      // along a row, that hold results
  // Those count places, of one slot each. In boxes a place has all its groups, and whole rows are staged.
  int half_slots, skip_slots;
  uint32_t strips;  // Tile::step

  int works, segment;  // output planes in a work
  IndexDivisor group_tiles, channel_tiles, column_tiles, row_tiles, segments;
  // Up to `in_runs`, a block takes 2^run_bits neighbouring works in a row, and so completes its own cache
  // lines.
  int run_bits, in_runs;
  // Up to there too, each turn moves the blocks on by so many works. Planes beside the padding have fewer
  // stages, and a block that met the same plane in every turn would end early or late.
  int rotation;
  IndexDivisor blocks;
  bool planes_first;  // neighbouring planes run together, since they share their source through L2

  int stages, window_slots, weight_slots;  // of all pieces
  // Steps up to ends[0] serve all products. For an input gradient at stride 2, those up to ends[1] serve the
  // even ones, and the rest the odd ones.
  int ends[3];
  // For each product, the first slot of a step's first group; in the high half, how far on its second lies.
  // Aligned, so that one load fetches a step.
  alignas(16) uint32_t steps[kMaxSteps][kMaxTiles];

  REPRO_HD int stage_slots() const { return window_slots + weight_slots; }

  // The further products of a kernel that folds read one place on from the first ones.
  REPRO_HD uint32_t step_of(int step, int product) const {
    return steps[step][product % kMaxTiles] + product / kMaxTiles * (boxes.phases ? source.window.groups : 1);
  }

  // The work that has this place in the order of the blocks.
  REPRO_HD uint32_t in_order(uint32_t index) const {
    const uint32_t turn = blocks.quotient(index), within = turn & ((1 << run_bits) - 1);
    uint32_t moved = index + turn * rotation;
    const uint32_t block = blocks.peel(moved);
    return index < static_cast<uint32_t>(in_runs)
               ? (turn - within) * blocks.value + (block << run_bits) + within
               : index;
  }

  REPRO_HD StencilWork work(uint32_t index) const {
    StencilWork w;
    w.channel_tile = channel_tiles.peel(index);
    w.column_tile = column_tiles.peel(index);
    uint32_t part = planes_first ? segments.peel(index) : 0;
    const uint32_t slots = row_tiles.peel(index) * advance;
    if (!planes_first) part = segments.peel(index);
    w.sample = index;
    w.group = group_tiles.quotient(w.channel_tile);
    const uint32_t row = pitch.quotient(slots);
    w.row = row;
    w.skip = slots - row * pitch.value;
    w.first_plane = int64_t{part} * segment;
    const int64_t left = result_extent[0] - w.first_plane;
    w.planes = static_cast<int>(left < segment ? left : segment) + depth_taps - 1;
    return w;
  }

  REPRO_HD int64_t source_plane(const StencilWork& w, int i) const {
    return origin[0] + w.first_plane * plane_step + i * tap_step;
  }

  // Planes of padding are skipped.
  REPRO_HD int chunks_of(const StencilWork& w, int i) const {
    return source.has_plane(source_plane(w, i)) ? chunks : 0;
  }

  REPRO_HD int64_t source_row(const StencilWork& w) const { return origin[1] + w.row * row_step; }

  REPRO_HD int64_t source_column(const StencilWork& w) const {
    return origin[2] + int64_t{w.column_tile} * (tile_slots << source.window.phase_bits);
  }

  REPRO_HD Placement place(const StencilWork& w, int i, int chunk) const {
    Placement at = source.place(w.sample, w.group, chunk_channels * chunk, source_plane(w, i), source_row(w),
                                source_column(w));
    at.skip = w.skip;
    return at;
  }

  // A producer thread's share of a stage's window. See stage() for `ready`.
  template <class T, Format kFormat, int kWords, class Ready>
  REPRO_HD void fill(const StencilWork& w, int i, int chunk, int thread, Slot* slots, Ready&& ready) const {
    stage<kFormat, kWords, kWarpgroup, true>(source.window, place(w, i, chunk), thread, slots, ready);
  }

  // Calls copy(first slot, corner) for each box of a window. The plan has checked that they fit 32 bits.
  template <class Copy>
  REPRO_HD void for_each_box(const StencilWork& w, int i, int chunk, Copy copy) const {
    int corner[kBoxRank] = {w.group * source.channels + chunk_channels * chunk,
                            static_cast<int>(source_column(w)), static_cast<int>(source_row(w)),
                            static_cast<int>(source_plane(w, i)), static_cast<int>(w.sample)};
    for (int phase = 0; phase < boxes.phases; ++phase, ++corner[1])
      copy(phase * source.window.phase_step * source.window.groups, corner);
  }

  REPRO_HD int box_slots() const {
    return boxes.phases * boxes.rows * boxes.row_slots * source.window.groups;
  }

  // Where in a window a consumer's tile starts.
  REPRO_HD int corner_slot(const StencilWork& w, int half) const {
    return half * half_slots + w.skip * skip_slots;
  }

  REPRO_HD int weight_block(const StencilWork& w, int i, int chunk) const {
    return (shape.rolling ? w.channel_tile : w.channel_tile * depth_taps + i) * chunks + chunk;
  }
};

// Rounds value(0), ..., value(kCount - 1) and writes them with one access, or with one for each 16 bytes.
template <int kCount, class T, class Value>
REPRO_HD void write_run(T* to, Value value) {
  constexpr int kEach = lesser(kCount, kPerChunk<T>);
  if constexpr (kCount == 1) {
    *to = round_to<T>(value(0));
  } else {
    REPRO_UNROLL
    for (int first = 0; first < kCount; first += kEach) {
      Chunk chunk{};
      REPRO_UNROLL
      for (int i = 0; i < kEach * int{sizeof(T)} / 4; ++i) {
        if constexpr (sizeof(T) == 2) {
          chunk.words[i] = round_pair<T>(value(2 * i), value(2 * i + 1));
        } else {
          // The addition makes a copy. Without it ptxas moves the sums themselves to adjacent registers, and
          // spills.
          chunk.words[i] = bit_cast<uint32_t>(value(first + i) + 0.f);
        }
      }
      if constexpr (kEach * sizeof(T) == 4) {
        *reinterpret_cast<uint32_t*>(to + first) = chunk.words[0];
      } else {
        store_chunk<kEach * sizeof(T)>(to + first, chunk);
      }
    }
  }
}

// A consumer thread's sums.
template <class T, int kChannels, int kTiles, bool kRolling>
struct StencilSums {
  static REPRO_HD constexpr StencilShape shape() { return {kChannels, kTiles, kRolling}; }
  static constexpr int kWidth = shape().width(), kRun = shape().run(), kParts = shape().parts();
  static constexpr bool kHalves = shape().has_half_runs();
  float sum[shape().products()][kWidth / 2] = {};

  REPRO_HD static constexpr int offset(int i) { return shape().offset(i); }

  // One part of the result for this thread's channel i.
  REPRO_HD float& at(int tile, int strip, int plane, int part, int i) {
    const int index = (plane * kParts + part) * kChannels / 4 + i;
    return sum[tile + part][index / 2 * 4 + 2 * strip + index % 2];
  }

  // A result of the first plane.
  REPRO_HD float total(int tile, int strip, int i) {
    if constexpr (kParts == 1)
      return at(tile, strip, 0, 0, i);
    else
      return at(tile, strip, 0, 0, i) + at(tile, strip, 0, 1, i) + at(tile, strip, 0, 2, i);
  }

  // ptxas would turn a plain assignment into a renaming of registers, and then run the products one by one.
  static REPRO_HD void overwrite(const Stencil& p, float& sum, float value) {
    sum = bit_cast<float>((bit_cast<uint32_t>(sum) & p.zero) | bit_cast<uint32_t>(value));
  }

  // Sets the planes from kFirst on to the bias.
  template <int kFirst>
  REPRO_HD void start(const Stencil& p, const StencilWork& w, int thread) {
    REPRO_UNROLL
    for (int i = 0; i < kChannels / 4; ++i) {
      const float bias =
          p.bias ? read_only<float>(p.bias + w.channel_tile * kChannels + thread % 4 * kRun + offset(i)) : 0;
      REPRO_UNROLL
      for (int plane = kFirst; plane < shape().planes(); ++plane) {
        REPRO_UNROLL
        for (int j = 0; j < 2 * kTiles * kParts; ++j) {
          const int part = j / (2 * kTiles);
          float& to = at(j / 2 % kTiles, j % 2, plane, part, i);
          kRolling || kParts > 1 ? overwrite(p, to, part ? 0 : bias) : void(to = bias);
        }
      }
    }
  }

  // After source plane i: stores the output plane that it completes, and makes room for the next.
  REPRO_HD void finish_plane(const Stencil& p, const StencilWork& w, int i, int thread) {
    if (i >= p.depth_taps - 1) store(p, w, w.first_plane + i - (p.depth_taps - 1), thread);
    if constexpr (kRolling) {
      REPRO_UNROLL
      for (int j = 0; j < 2 * kTiles * kParts; ++j) {
        const int tile = j / 2 % kTiles, strip = j % 2, part = j / (2 * kTiles);
        REPRO_UNROLL
        for (int k = 0; k < kChannels / 2; ++k) {
          const int plane = k / (kChannels / 4), channel = k % (kChannels / 4);
          overwrite(p, at(tile, strip, plane, part, channel), at(tile, strip, plane + 1, part, channel));
        }
      }
      start<2>(p, w, thread);
    }
  }

  template <int kColumns>
  REPRO_HD void store_columns(const Stencil& p, T* to, int strip, int channels, int columns) {
    const int64_t column_stride = kColumns == 1 ? p.result_stride[4] : 1;
    REPRO_UNROLL
    for (int i = 0; i < kChannels / 4; ++i) {
      REPRO_UNROLL
      for (int j = 0; j < kTiles; j += kColumns) {
        if (offset(i) < channels && (j == 0 || j < columns)) {
          write_run<kColumns>(to + j * column_stride, [&](int k) { return total(j + k, strip, i); });
        }
      }
      to += (offset(i + 1) - offset(i)) * p.result_stride[1];
    }
  }

  template <int kCount>
  REPRO_HD void store_runs(const Stencil& p, T* to, int strip, int channels, int columns) {
    REPRO_UNROLL
    for (int j = 0; j < kTiles; ++j, to += p.result_stride[4]) {
      REPRO_UNROLL
      for (int i = 0; i < kChannels / 4; i += kCount) {
        if (offset(i) < channels && j < columns) {
          write_run<kCount>(to + offset(i), [&](int k) { return total(j, strip, i + k); });
        }
      }
    }
  }

  REPRO_HD void store(const Stencil& p, const StencilWork& w, int64_t plane, int thread) {
    const int channel = (w.channel_tile - w.group * p.group_tiles.value) * kChannels + thread % 4 * kRun;
    const int channels = p.result_channels - channel;
    REPRO_UNROLL
    for (int strip = 0; strip < 2; ++strip) {
      uint32_t rows = w.skip + thread / kWarpgroup * p.half_step +
                      (thread / 32 % 4 * 2 + strip) * p.strip_step + thread % 32 / 4;
      const int slot = p.pitch.peel(rows);
      const int64_t row = w.row + rows, column = (int64_t{w.column_tile} * p.tile_slots + slot) * kTiles;
      const int64_t left = p.result_extent[2] - column;
      if (slot >= p.tile_slots || row >= p.result_extent[1] || left <= 0) continue;
      const int columns = left < kTiles ? static_cast<int>(left) : kTiles;
      T* to = static_cast<T*>(p.result) + w.sample * p.result_stride[0] +
              (int64_t{w.group} * p.result_channels + channel) * p.result_stride[1] +
              plane * p.result_stride[2] + row * p.result_stride[3] + column * p.result_stride[4];
      if (p.store == Store::kRuns) {
        store_runs<kRun>(p, to, strip, channels, columns);
      } else if (kHalves && p.store == Store::kHalfRuns) {
        store_runs<ceil_div(kRun, 2)>(p, to, strip, channels, columns);
      } else if (p.store == Store::kScalars) {
        store_columns<1>(p, to, strip, channels, columns);
      } else if (kTiles == 2 ||
                 (p.store == Store::kPairs && !(p.some_quads && columns == 4 &&
                                                reinterpret_cast<uintptr_t>(to) % (4 * sizeof(T)) == 0))) {
        store_columns<2>(p, to, strip, channels, columns);
      } else {
        store_columns<kTiles>(p, to, strip, channels, columns);
      }
    }
  }
};

// Lays the weights out as the stages want them, and widens the bias. It runs on every call, as a cache would
// miss weights that change in place.
struct Packing {
  StencilShape shape;
  const void *weight, *bias;
  Slot* packed;
  float* wide_bias;
  nonfinite::Marks marks;
  int64_t group_stride, result_stride, source_stride, depth_stride, column_stride;  // of the weight
  int source_channels, result_channels, chunk_channels;
  int slots, biases;  // of one piece
  IndexDivisor halves, columns, chunks, depth_blocks, group_tiles;
  // The two halves of each step: a group of source channels of one tap.
  struct Half {
    int offset;   // of the tap in the weight
    int channel;  // in the chunk, or -1 for zeros
  } table[2 * kMaxSteps];

  int blocks() const { return ceil_div(greater(slots, biases), kBlockThreads); }
  REPRO_HD int marking_blocks() const { return ceil_div(slots, kBlockThreads); }

  template <class T, Format kFormat>
  REPRO_HD void run(const Block& block) const {
    const bool found = block.any_thread([&](int thread) {
      return pack<T, kFormat>(static_cast<uint32_t>(block.index) * kBlockThreads + thread);
    });
    block.threads([&](int thread) {
      if (thread == 0 && marks.data && block.index < marking_blocks()) marks.set(block.index, found);
    });
  }

  // Returns whether it packed a stand-in.
  template <class T, Format kFormat>
  REPRO_HD bool pack(uint32_t index) const {
    if (index < static_cast<uint32_t>(biases)) {
      uint32_t group = index / shape.channels;
      const int channel = group_tiles.peel(group) * shape.channels + index % shape.channels;
      wide_bias[index] = channel < result_channels
                             ? widen(static_cast<const T*>(bias)[int64_t{group} * result_channels + channel])
                             : 0;
    }
    if (index >= static_cast<uint32_t>(slots)) return false;
    const int half = halves.peel(index), column = columns.peel(index);
    Slot* to = packed + (index * pieces_of(kFormat) * halves.value + half) * columns.value + column;
    const int chunk = chunks.peel(index), block = depth_blocks.peel(index);
    const auto [plane, part, channel] = shape.column(column);
    const int result = group_tiles.peel(index) * shape.channels + channel;
    const int depth_tap = shape.rolling ? 2 - plane : block;
    const int first = chunk * chunk_channels + table[half].channel;
    const auto* from = static_cast<const Bits<T>*>(weight) + index * group_stride + result * result_stride +
                       depth_tap * depth_stride + part * column_stride + table[half].offset;
    uint32_t values[8] = {};
    for (int c = 0; c < group_channels(kFormat); ++c) {
      const bool exists = table[half].channel >= 0 && plane < shape.planes() && result < result_channels &&
                          first + c < source_channels;
      values[c] = exists ? from[(first + c) * source_stride] : 0;
    }
    bool found = false;
    for (int c = 0; c < group_channels(kFormat); ++c)
      found |= marks.data && nonfinite::stand_in<T>(values[c]);
    if constexpr (pieces_of(kFormat) > 1) {
      write_pieces<pieces_of(kFormat)>(values, to, halves.value * columns.value);
    } else {
      *to = sizeof(T) == 2 ? halo::halves(values, false) : slot_from<kFormat>(values, 0, 1);
    }
    return found;
  }
};

}  // namespace repro::halo
