// A forward pass or an input gradient from at most four channels, as in the first layer of a network.
// Tiling: a block stages a window in three dimensions, and each warp then multiplies 64 positions by 32
//   channels at a time, with mma.sync. The terms of the product are all taps of all channels, without the
//   empty channels that a slot of conv/halo would hold.
// Bound: writing the result, 16 aligned bytes from each lane; from about 50 terms on, the data path of L1.
// Limits: see plan_stem().
//
//   word   4 bytes of the window: two channels of one position, or one in TF32
//   term   a word at one tap; a step of the product takes 8, and a lane two of those
//   item   some rows of one column of the window, which one thread stages
//   run    the neighbouring columns, or channels, that fill 16 bytes of the result
#pragma once

#include "common/chunks.h"
#include "conv/halo/window.h"
#include "conv/nonfinite/nonfinite.h"
#include "conv/params.h"

#ifdef __CUDACC__
#include "conv/mma_type.cuh"
#endif

namespace repro::stem {

using halo::Bits;

constexpr int kMaxWords = 2, kMaxTerms = 256;  // at a place of the window; in all
constexpr int kWarps = kBlockThreads / 32, kWarpColumns = 64, kWarpChannels = 32;
constexpr int kItemRows = 6, kItemsInFlight = 3;

// Where in a window the two terms of a lane lie, in bytes; negative for none.
struct alignas(8) LaneTerms {
  int offset[2];
};

// In the workspace.
struct Packed {
  Chunk* weights;    // [channel tile][step][2][lane]
  Chunk* bias;       // [channel tile][channel / 2][lane % 4], as floats and twice over
  LaneTerms* terms;  // [step][lane % 4]
  nonfinite::Marks marks;
};

// The channel, within its tile, of the i-th of the 8 that a lane holds.
template <class T>
REPRO_HD constexpr int channel_of(int lane, int i) {
  return (i / kPerChunk<T> * 4 + lane % 4) * kPerChunk<T> + i % kPerChunk<T>;
}

// The word that starts with values[0].
template <class T>
REPRO_HD uint32_t word_from(const uint32_t* values) {
  return sizeof(T) == 2 ? values[0] | values[1] << 16 : round_to_tf32(values[0]);
}

struct Packing {
  const void *weight, *bias;
  Packed packed;
  int64_t result_stride, source_stride;  // of the weight
  int source_channels, result_channels, steps;
  struct Term {
    int weight_offset;
    int16_t window_offset, channel;  // the first of its word
  } terms[kMaxTerms];
};

// One block packs one channel tile. It runs on every call, as a cache would miss weights that change in
// place.
template <class T>
struct Pack : Packing {
  static constexpr const char* kName = "packing a stem's weights";
  static constexpr int kResident = 1;

  // Sets `found` if the word holds a stand-in.
  REPRO_HD uint32_t word(const Term& term, int64_t channel, bool& found) const {
    uint32_t values[2] = {};
    for (int c = 0; c < 4 / int{sizeof(T)}; ++c) {
      if (term.window_offset < 0 || channel >= result_channels || term.channel + c >= source_channels) break;
      values[c] = static_cast<const Bits<T>*>(
          weight)[channel * result_stride + (term.channel + c) * source_stride + term.weight_offset];
    }
    for (uint32_t& value : values) found |= packed.marks.data && nonfinite::stand_in<T>(value);
    return word_from<T>(values);
  }

  REPRO_HD void operator()(const Block& block) const {
#ifdef __CUDA_ARCH__
    ptx::let_next_kernel_start();
#endif
    const bool any = block.any_thread([&](int thread) {
      bool found = false;
      const int lane = thread % 32;
      const int64_t first = block.index * kWarpChannels;
      for (int half = thread / 32; half < 2 * steps; half += kWarps) {
        Chunk chunk;
        REPRO_UNROLL
        for (int i = 0; i < 4; ++i) {
          // A lane gives mma() column lane / 4, whose sums go to the lanes that equal lane / 8 modulo 4.
          chunk.words[i] =
              word(terms[half / 2 * 8 + i % 2 * 4 + lane % 4],
                   first + channel_of<T>(lane / 8, half % 2 * 4 + i / 2 * 2 + lane / 4 % 2), found);
        }
        packed.weights[(block.index * 2 * steps + half) * 32 + lane] = chunk;
      }
      if (thread < 64) {
        const int64_t channel = first + channel_of<T>(thread / 4, thread / 16 * 2 + thread % 2);
        packed.bias[block.index * 16 + thread / 4].words[thread % 4] =
            bias && channel < result_channels
                ? bit_cast<uint32_t>(widen(static_cast<const T*>(bias)[channel]))
                : 0;
      }
      if (block.index == 0 && thread < 8 * steps)
        packed.terms[thread / 8 * 4 + thread % 4].offset[thread / 4 % 2] = 4 * terms[thread].window_offset;
      return found;
    });
    block.threads([&](int thread) {
      if (thread == 0 && packed.marks.data) packed.marks.set(block.index, any);
    });
  }
};

// Axes are depth, rows and columns.
struct Geometry {
  View source, result;
  Packed packed;
  int64_t origin[3];  // the source coordinates of the first result's first tap
  int stride[3];
  int source_channels, steps;
  int channel_tiles, block_channel_tiles;  // in all, and in a block

  IndexDivisor channel_blocks, tiles[3];
  int tile[3];
  TileDivisor tile_rows, row_runs;
  int runs;  // in a tile
  // Where rows of the result are not aligned, each moves left by up to this many columns, so that they are.
  int most_shift;

  // A window is [word][plane][row][phase][column / stride], so that a tap meets neighbouring words.
  TileDivisor window_columns, column_items, phases;
  int window_rows, items;
  int source_row_stride;  // in elements
  int word_step, plane_step, row_step, phase_step;
};

template <class T>
struct Convolve : Geometry {
  static constexpr const char* kName = "a stem convolution";
  static constexpr int kResident = 2;
  static constexpr int kRun = kPerChunk<T>, kLaneRuns = 8 / kRun, kWordChannels = 4 / sizeof(T),
                       kMaxChannels = kMaxWords * kWordChannels;

  // Of the result.
  struct Corner {
    int64_t sample, at[3];
    int channel_tile;
  };

  // A lane's 8 columns are two fours: the halves of one run, or two runs.
  struct Columns {
    const char* window[2];  // at the first tap
    T* to[kLaneRuns];
    int begin[kLaneRuns], end[kLaneRuns];  // of those in a run that exist
  };

  // [column / 2][channel / 2][column % 2 * 2 + channel % 2], as mma() keeps them.
  using Sums = float[4][4][4];

  struct Item {
    uint32_t values[kItemRows][kMaxChannels];
    int first_word, rows;
  };

  // `from` is the window's corner, and `inside` its part that lies in the source.
  REPRO_HD void read_item(int index, const Bits<T>* from, const halo::Range (&inside)[3], Item& item) const {
    const auto [line, column] = window_columns.divide(index);
    const auto [plane, part] = column_items.divide(line);
    const auto [within, phase] = phases.divide(column);
    const int row = part * kItemRows;
    item = {{}, plane * plane_step + row * row_step + phase * phase_step + within, window_rows - row};
    const int first = greater(inside[1].first - row, 0),
              end = lesser(inside[1].first + inside[1].count - row, item.rows);
    const halo::Range held{first,
                           inside[0].holds(plane) & inside[2].holds(column) ? greater(end - first, 0) : 0};
    from += plane * source.stride[2] + int64_t{row} * source_row_stride + column * source.stride[4];
    REPRO_UNROLL
    for (int c = 0; c < kMaxChannels && c < source_channels; ++c, from += source.stride[1]) {
      REPRO_UNROLL
      for (int i = 0; i < kItemRows; ++i) {
        if (held.holds(i))
          item.values[i][c] = halo::read_only<Bits<T>>(from + int64_t{i} * source_row_stride);
      }
    }
  }

  REPRO_HD void write_item(const Item& item, uint32_t* window) const {
    window += item.first_word;
    REPRO_UNROLL
    for (int c = 0; c < kMaxChannels && c < source_channels; c += kWordChannels, window += word_step) {
      REPRO_UNROLL
      for (int i = 0; i < kItemRows; ++i) {
        if (i < item.rows) window[i * row_step] = word_from<T>(item.values[i] + c);
      }
    }
  }

  REPRO_HD void stage(const Corner& corner, int thread, uint32_t* window) const {
    const Bits<T>* from = static_cast<const Bits<T>*>(source.data) + corner.sample * source.stride[0];
    halo::Range inside[3];
    REPRO_UNROLL
    for (int d = 0; d < 3; ++d) {
      const int64_t first = origin[d] + (corner.at[d] - (d == 2 ? most_shift : 0)) * stride[d];
      inside[d] = halo::clip(first, 0, source.size[d + 2]);
      from += first * source.stride[d + 2];
    }
    REPRO_NO_UNROLL
    for (int first = thread; first < items; first += kItemsInFlight * kBlockThreads) {
      Item batch[kItemsInFlight];
      REPRO_UNROLL
      for (int i = 0; i < kItemsInFlight && first + i * kBlockThreads < items; ++i)
        read_item(first + i * kBlockThreads, from, inside, batch[i]);
      REPRO_UNROLL
      for (int i = 0; i < kItemsInFlight && first + i * kBlockThreads < items; ++i)
        write_item(batch[i], window);
    }
  }

  // Runs of 8 columns that lie 4 lanes apart would be read from the same banks, so half of the lanes take
  // their second four first.
  static REPRO_HD bool is_swapped(int lane) { return kLaneRuns == 1 && lane >= 16; }

  REPRO_HD Columns columns_of(const Corner& corner, int first_run, int lane, const uint32_t* window) const {
    Columns c;
    REPRO_UNROLL
    for (int r = 0; r < kLaneRuns; ++r) {
      const int run = first_run + 8 * r + lane / 4;
      const auto [line, within] = row_runs.divide(lesser(run, runs - 1));
      const auto [plane, row] = tile_rows.divide(line);
      const int64_t at[2] = {corner.at[0] + plane, corner.at[1] + row};
      T* start = static_cast<T*>(result.data) + corner.sample * result.stride[0] + at[0] * result.stride[2] +
                 at[1] * result.stride[3];
      const int column =
          within * kRun - static_cast<int>(reinterpret_cast<uintptr_t>(start) / sizeof(T) & most_shift);
      const int64_t first = corner.at[2] + column;
      const bool exists = (run < runs) & (at[0] < result.size[2]) & (at[1] < result.size[3]);
      c.to[r] = start + first * result.stride[4];
      c.begin[r] = static_cast<int>(greater<int64_t>(-first, 0));
      c.end[r] = exists ? static_cast<int>(lesser<int64_t>(result.size[4] - first, kRun)) : 0;
      c.window[r] = reinterpret_cast<const char*>(window + plane * stride[0] * plane_step +
                                                  row * stride[1] * row_step + column + most_shift);
    }
    if constexpr (kLaneRuns == 1) {
      c.window[1] = c.window[0] + (is_swapped(lane) ? 0 : 16);
      c.window[0] += is_swapped(lane) ? 16 : 0;
    }
    return c;
  }

  REPRO_HD LaneTerms terms_of(int step, int lane) const {
    return bit_cast<LaneTerms>(
        halo::read_only<unsigned long long>(packed.terms + static_cast<uint32_t>(step * 4 + lane % 4)));
  }

  // [column / 2][term * 2 + column % 2], as mma() takes them. Only the first step may lack terms.
  template <bool kFirst>
  static REPRO_HD void read_window(uint32_t (&words)[4][4], const Columns& c, LaneTerms terms) {
    REPRO_UNROLL
    for (int term = 0; term < 2; ++term) {
      REPRO_UNROLL
      for (int j = 0; j < 8; ++j) {
        const auto* four = reinterpret_cast<const uint32_t*>(c.window[j / 4] + terms.offset[term]);
        words[j / 2][2 * term + j % 2] = kFirst && terms.offset[term] < 0 ? 0 : four[j % 4];
      }
    }
  }

  // Adds one step to a warp's sums. Each argument gives the words of any lane, since the CPU needs them all.
  template <class Left, class Right>
  static REPRO_HD void multiply(Sums& sums, int lane, const Left& left, const Right& right) {
    uint32_t a[4][4];
#ifdef __CUDA_ARCH__
    const Chunk b[2] = {right(lane, 0), right(lane, 1)};
    left(a, lane);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      ptx::mma<MmaTypeOf<T>>(sums[i / 4][i % 4], a[i / 4], b[i % 4 / 2].words[i % 2 * 2],
                             b[i % 4 / 2].words[i % 2 * 2 + 1]);
#else
    for (int t = 0; t < 4; ++t) {
      left(a, lane / 4 * 4 + t);
      for (int i = 0; i < 8; ++i) {
        const Values<T> b = unpack<T>(right((lane % 4 * 2 + i % 2) * 4 + t, i / 4));
        for (int j = 0; j < 8; ++j) {
          const Values<T> terms = unpack<T>({{a[j / 2][j % 2], a[j / 2][2 + j % 2]}});
          for (int k = 0; k < kRun / 2; ++k) at(sums, j, i) += terms[k] * b[i / 2 % 2 * kRun / 2 + k];
        }
      }
    }
#endif
  }

  static REPRO_HD float& at(Sums& sums, int column, int channel) {
    return sums[column / 2][channel / 2][column % 2 * 2 + channel % 2];
  }

  template <class Value>
  static REPRO_HD Chunk run_of(const Value& value) {
    Values<T> values;
    REPRO_UNROLL
    for (int k = 0; k < kRun; ++k) values[k] = value(k);
    return pack<T>(values);
  }

  REPRO_HD void store_columns(Sums& sums, const Columns& c, int first_channel, int lane) const {
    const int channel = first_channel + channel_of<T>(lane, 0),
              left = static_cast<int>(result.size[1]) - channel;
    REPRO_UNROLL
    for (int r = 0; r < kLaneRuns; ++r) {
      const auto for_each_run = [&](const auto& store) {
        T* to = c.to[r] + channel * result.stride[1];
        REPRO_UNROLL
        for (int i = 0; i < 8;
             to += (channel_of<T>(0, i + 1) - channel_of<T>(0, i)) * result.stride[1], ++i) {
          const Chunk run = run_of([&](int k) { return at(sums, r * kRun + k, i); });
          Chunk ordered;
          REPRO_UNROLL
          for (int k = 0; k < 4; ++k) ordered.words[k] = is_swapped(lane) ? run.words[k ^ 2] : run.words[k];
          if (channel_of<T>(0, i) < left) store(to, ordered);
        }
      };
      if (c.begin[r] == 0 && c.end[r] == kRun) {
        for_each_run([&](T* to, const Chunk& run) { store_chunk(to, run); });
      } else if (c.begin[r] < c.end[r]) {
        int begin = c.begin[r], end = c.end[r];
        keep_in_place(begin), keep_in_place(end);
        for_each_run([&](T* to, const Chunk& run) { store_elements(to, run, begin, end); });
      }
    }
  }

  REPRO_HD void store_channels(Sums& sums, const Columns& c, int first_channel, int lane) const {
    REPRO_UNROLL
    for (int j = 0; j < 8; ++j) {
      const int column = (is_swapped(lane) ? j ^ 4 : j) % kRun;
      REPRO_UNROLL
      for (int i = 0; i < 8; i += kRun) {
        const int channel = first_channel + channel_of<T>(lane, i);
        if (column < c.end[j / kRun] && channel < result.size[1]) {
          store_chunk(c.to[j / kRun] + column * result.stride[4] + channel,
                      run_of([&](int k) { return at(sums, j, i + k); }));
        }
      }
    }
  }

  // The block's channels of a warp's 64 columns.
  REPRO_HD void compute(const Corner& corner, int first_run, int lane, const uint32_t* window) const {
    const Columns own = columns_of(corner, first_run, lane, window);
    const Chunk* weights = packed.weights + corner.channel_tile * steps * 64 + lane;
    const Chunk* bias = packed.bias + corner.channel_tile * 16 + lane % 4;
    const int end = lesser(corner.channel_tile + block_channel_tiles, channel_tiles);
    LaneTerms next = terms_of(0, lane);  // fetched a step ahead, since the window's loads wait for them
    REPRO_NO_UNROLL
    for (int channel_tile = corner.channel_tile; channel_tile < end; ++channel_tile, bias += 16) {
      Sums sums;
      REPRO_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const Values<float> start = unpack<float>(load_chunk(bias + 4 * pair));
        REPRO_UNROLL
        for (int k = 0; k < 16; ++k) sums[k / 4][pair][k % 4] = start[k % 4];
      }
      const auto add_step = [&](int step, auto first) {
        const LaneTerms terms = next;
        next = terms_of(step + 1 < steps ? step + 1 : 0, lane);
        multiply(
            sums, lane,
            [&](auto& words, int of) {
              of == lane
                  ? read_window<first>(words, own, terms)
                  : read_window<first>(words, columns_of(corner, first_run, of, window), terms_of(step, of));
            },
            [&](int of, int half) { return load_chunk(weights + half * 32 + (of - lane)); });
        weights += 64;
      };
      add_step(0, std::true_type{});
      REPRO_NO_UNROLL
      for (int step = 1; step < steps; ++step) add_step(step, std::false_type{});
      result.stride[4] == 1 ? store_columns(sums, own, channel_tile * kWarpChannels, lane)
                            : store_channels(sums, own, channel_tile * kWarpChannels, lane);
    }
  }

  REPRO_HD void operator()(const Block& block) const {
    auto index = static_cast<uint32_t>(block.index);
    Corner corner;
    corner.channel_tile = channel_blocks.peel(index) * block_channel_tiles;
    REPRO_UNROLL
    for (int d = 2; d >= 0; --d) corner.at[d] = int64_t{tiles[d].peel(index)} * tile[d];
    corner.sample = index;
    auto* window = reinterpret_cast<uint32_t*>(block.shared);
    block.threads_then_sync([&](int thread) {
      stage(corner, thread, window);
#ifdef __CUDA_ARCH__
      ptx::wait_for_previous_kernel();                      // Pack
      if (packed.marks.data) ptx::let_next_kernel_start();  // nonfinite::add_to_results()
#endif
    });
    block.threads([&](int thread) {
      constexpr int kWarpRuns = kWarpColumns / kRun;
      for (int run = thread / 32 * kWarpRuns; run < runs; run += kWarps * kWarpRuns)
        compute(corner, run, thread % 32, window);
    });
  }
};

}  // namespace repro::stem
