// The one staging step of the tensor-core convolutions: a window of a tensor, in any layout, goes to
// shared memory as slots of channels. A tap is then only another first slot, and nothing is copied per tap.
//
//        . . . . . . . . . .      tile    the output positions that one block computes together (T)
//        . T T T T T T T T .      halo    the further input positions that their taps read (.)
//        . T T T T T T T T .      window  a tile and its halo, in one input plane
//        . . . . . . . . . .      tap     one position of the kernel; here a 3 x 3 kernel has nine
//
//   slot    16 bytes of shared memory: a group of 8 channels of one position, or of 4 in TF32
//   piece   one of the bfloat16 parts of a float32 value (common/pieces.h); each has a window of its own
//   strip   8 slots side by side, which are 8 rows of a tensor-core product
//   phase   columns are dealt into phases, so that a strip holds columns that lie 1, 2, 4, ... apart
//   run     neighbouring channels or columns that one thread stores together
//   stage   one window and the weights that meet it; producers fill a ring of stages, consumers multiply
//   work    a tile of one output plane, or of several planes if the kernel rolls along the depth
#pragma once

#include "common/chunks.h"
#include "common/pieces.h"

namespace repro::halo {

constexpr int kWarpgroup = 128;

using Slot = Chunk;

// The unsigned integer that holds the bits of an element of type T.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

// What the slots hold. All but the first are made from float32.
enum class Format { k16Bit, kTf32, kTwoPieces, kThreePieces };

REPRO_HD constexpr int element_bytes(Format format) { return format == Format::k16Bit ? 2 : 4; }
REPRO_HD constexpr int group_channels(Format format) { return format == Format::kTf32 ? 4 : 8; }
REPRO_HD constexpr int pieces_of(Format format) {
  return format < Format::kTwoPieces ? 1 : static_cast<int>(format);
}
REPRO_HD constexpr int products_of(Format format) { return pieces_of(format) * (pieces_of(format) + 1) / 2; }

// What one access reads: a value, two neighbouring columns, or 16 bytes of neighbouring channels. A
// producer's time goes with its instructions, so with kDoublePairs two groups share the arithmetic of their
// place.
enum class Load { kScalars, kPairs, kDoublePairs, kSlots };

// An item is one thread's unit of work: one or two groups, of one or two columns.
REPRO_HD constexpr int columns_per_item(Load load) {
  return load == Load::kPairs || load == Load::kDoublePairs ? 2 : 1;
}

REPRO_HD constexpr int groups_per_item(Format format, Load load) {
  return load == Load::kDoublePairs || (load == Load::kSlots && pieces_of(format) == 1) ? 2 : 1;
}

// The registers that hold an item.
REPRO_HD constexpr int item_words(Load load) { return load == Load::kDoublePairs ? 16 : 8; }

// Strides count bytes.
struct Window {
  Format format;
  Load load;
  // Rows of odd length start at any parity. The pairs of such a row are read one column sooner, where they
  // are aligned, and so the last column of the window may stay unwritten.
  bool shifted;
  int64_t channel_stride;
  int row_stride, column_stride;
  int groups;
  int items;  // in all groups
  // The faster of an item's two indices: its channels for kSlots, else its place in the plane.
  TileDivisor inner;
  TileDivisor row_items;  // places in a row
  int phase_bits;
  int group_step, row_step, phase_step, piece_step;  // in slots

  REPRO_HD int slot(int group, int row, int column) const {
    return group * group_step + row * row_step + (column & ((1 << phase_bits) - 1)) * phase_step +
           (column >> phase_bits);
  }
};

// The indices of a window, along one axis, that hold data. The others are staged as zeros.
struct Range {
  int first, count;

  REPRO_HD bool holds(int index) const {
    return static_cast<unsigned>(index - first) < static_cast<unsigned>(count);
  }
};

// The part of [first, end) that a window at `origin` can meet.
REPRO_HD Range clip(int64_t origin, int64_t first, int64_t end) {
  const auto within = [&](int64_t index) {
    constexpr int64_t kFar = 1 << 20;
    return static_cast<int>(index < origin ? 0 : index - origin > kFar ? kFar : index - origin);
  };
  return {within(first), within(end) - within(first)};
}

// Where a window lies for one stage.
struct Placement {
  const char* origin;  // its corner, which may be outside the tensor
  Range rows, columns;
  int channels;  // that exist, from the corner on
  int skip;      // slots of each phase before the first one that is staged
};

// A tensor that is staged.
struct Input {
  const char* data;
  Window window;
  int64_t extent[3];
  int64_t sample_stride, plane_stride;  // in bytes
  int channels;                         // in a group of the convolution

  REPRO_HD bool has_plane(int64_t plane) const {
    return static_cast<uint64_t>(plane) < static_cast<uint64_t>(extent[0]);
  }

  REPRO_HD Placement place(int64_t sample, int group, int channel, int64_t plane, int64_t row,
                           int64_t column) const {
    return {data + sample * sample_stride + (int64_t{group} * channels + channel) * window.channel_stride +
                plane * plane_stride + row * window.row_stride + column * window.column_stride,
            clip(row, 0, extent[1]), clip(column, 0, extent[2]), has_plane(plane) ? channels - channel : 0,
            0};
  }
};

struct Item {
  int group, row, column;
};

REPRO_HD Item item_at(const Window& window, Format format, Load load, int index, int skip) {
  const int columns = columns_per_item(load);
  const auto [slow, fast] = window.inner.divide(index);
  const auto [row, within] = window.row_items.divide((load == Load::kSlots ? slow : fast) +
                                                     ((skip << window.phase_bits) >> (columns - 1)));
  return {groups_per_item(format, load) * (load == Load::kSlots ? fast : slow), row, within * columns};
}

template <class T>
REPRO_HD T read_only(const void* address) {
#ifdef __CUDA_ARCH__
  return __ldg(static_cast<const T*>(address));
#else
  return *static_cast<const T*>(address);
#endif
}

// The rest of the line holds channels for the next stages, so L2 fetches it too.
REPRO_HD void read_slot(uint32_t* to, const char* address) {
#ifdef __CUDA_ARCH__
  asm("ld.global.nc.L2::128B.v4.b32 {%0,%1,%2,%3}, [%4];"
      : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
      : "l"(address));
#else
  for (int i = 0; i < 4; ++i) to[i] = reinterpret_cast<const Slot*>(address)->words[i];
#endif
}

// Neighbouring tiles soon want the rest of the row, so L2 fetches more of it.
REPRO_HD uint32_t read_pair(const char* address) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  asm("ld.global.nc.L2::256B.b32 %0, [%1];" : "=r"(pair) : "l"(address));
  return pair;
#else
  return read_only<uint32_t>(address);
#endif
}

// The low or the high halves of 8 words.
REPRO_HD Slot halves(const uint32_t (&words)[8], bool high) {
  Slot slot;
  for (int i = 0; i < 4; ++i) {
    const uint32_t a = words[2 * i], b = words[2 * i + 1];
#ifdef __CUDA_ARCH__
    slot.words[i] = __byte_perm(a, b, high ? 0x7632 : 0x5410);
#else
    slot.words[i] = high ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16;
#endif
  }
  return slot;
}

// The words `first`, `first + every`, ... as TF32, or else as they are.
template <Format kFormat>
REPRO_HD Slot slot_from(const uint32_t (&words)[8], int first, int every) {
  Slot slot;
  REPRO_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t word = words[first + i * every];
    slot.words[i] = kFormat == Format::kTf32 ? round_to_tf32(word) : word;
  }
  return slot;
}

// Writes each piece of 8 float32 values as a slot.
template <int kPieces>
REPRO_HD void write_pieces(const uint32_t (&words)[8], Slot* to, int64_t step) {
  uint32_t cut[4][kPieces];
  REPRO_UNROLL
  for (int i = 0; i < 4; ++i)
    cut_into_pieces(bit_cast<float>(words[2 * i]), bit_cast<float>(words[2 * i + 1]), cut[i]);
  REPRO_UNROLL
  for (int piece = 0; piece < kPieces; ++piece)
    to[piece * step] = {{cut[0][piece], cut[1][piece], cut[2][piece], cut[3][piece]}};
}

// A group's channels, one at a time, after which `from` is at the next group. In TF32 each takes two words,
// for its two columns.
template <Format kFormat, Load kLoad>
REPRO_HD void read_channels(uint32_t (&words)[8], const char*& from, int64_t stride, bool exists,
                            int channels) {
  struct alignas(8) Two {
    uint32_t first, second;
  };
  REPRO_UNROLL
  for (int c = 0; c < group_channels(kFormat); ++c, from += stride) {
    if (!exists || (kLoad == Load::kDoublePairs ? 0 : c) >= channels) continue;
    if constexpr (kLoad == Load::kScalars) {
      using Element = std::conditional_t<kFormat == Format::k16Bit, Half, float>;
      words[c * 8 / group_channels(kFormat)] = read_only<Bits<Element>>(from);
    } else if constexpr (kFormat == Format::kTf32) {
      const Two two = bit_cast<Two>(read_only<unsigned long long>(from));
      words[2 * c] = two.first, words[2 * c + 1] = two.second;
    } else {
      words[c] = read_pair(from);
    }
  }
}

// Items of one thread that are in flight together, given room for `words` registers of data.
REPRO_HD constexpr int batch_items(int words, Load load) { return words / item_words(load); }

// With less room, too much of it would be left over.
REPRO_HD constexpr bool fits_double_pairs(int words) { return words >= 32; }

// The slots of a shifted pair's two columns, and which of them hold data, in one register.
struct ShiftedPair {
  static constexpr int kSlotBits = 14;
  uint32_t bits;

  // A column before the window's first goes to the slot of the next one, which then overwrites it.
  REPRO_HD static ShiftedPair at(const Window& window, const Placement& at, Item item) {
    const bool is_before = item.column < (item.row ? 0 : at.skip << window.phase_bits);
    const uint32_t second = window.slot(item.group, item.row, item.column + 1) - at.skip;
    const uint32_t first = is_before ? second : window.slot(item.group, item.row, item.column) - at.skip;
    const uint32_t held = at.columns.holds(item.column) | at.columns.holds(item.column + 1) << 1;
    return {first | second << kSlotBits | held << 2 * kSlotBits};
  }

  REPRO_HD bool holds_data() const { return bits >> 2 * kSlotBits; }

  // The other half of a word at a row's end belongs to the neighbouring row.
  REPRO_HD void write(const uint32_t (&words)[8], Slot* slots) const {
    REPRO_UNROLL
    for (int half = 0; half < 2; ++half) {
      Slot slot = halves(words, half);
      REPRO_UNROLL
      for (uint32_t& word : slot.words) word = bits >> (2 * kSlotBits + half) & 1 ? word : 0;
      slots[bits >> half * kSlotBits & ((1 << kSlotBits) - 1)] = slot;
    }
  }
};

template <Format kFormat, Load kLoad, int kWords, int kThreads, bool kShifted = false, class Ready>
REPRO_HD void stage_as(const Window& window, const Placement& at, int thread, Slot* slots, Ready& ready) {
  constexpr int kBatch = batch_items(kWords, kLoad), kSets = item_words(kLoad) / 8;
  constexpr int kGroup = group_channels(kFormat), kPieces = pieces_of(kFormat);
  const int next_column = window.slot(0, 0, 1);
  // With one phase, lanes 4 apart would write to the same banks, so every other four go in reverse.
  const bool swapped =
      kFormat == Format::k16Bit && columns_per_item(kLoad) == 2 && window.phase_bits == 0 && (thread & 4);
  for (int first = 0; first < window.items; first += kBatch * kThreads) {
    uint32_t words[kBatch][kSets][8] = {};
    int targets[kBatch] = {};
    REPRO_UNROLL
    for (int b = 0; b < kBatch; ++b) {
      // Hidden, or this becomes a `break`, before each of which the compiler clears all later items again.
      int index = first + b * kThreads + thread;
      keep_in_place(index);
      if (index >= window.items) continue;
      const Item item = item_at(window, kFormat, kLoad, index, at.skip);
      targets[b] = window.slot(item.group, item.row, item.column) - at.skip;
      const uint32_t channel = kGroup * item.group;
      const int channels = at.channels - static_cast<int>(channel);
      bool exists = at.rows.holds(item.row) & at.columns.holds(item.column) & (channels > 0);
      const int64_t channel_stride = kLoad == Load::kSlots ? element_bytes(kFormat) : window.channel_stride;
      const char* from =
          at.origin + channel * channel_stride +
          static_cast<uint32_t>(item.row * window.row_stride + item.column * window.column_stride);
      if constexpr (kShifted) {
        const int odd = misalignment(from, 4);
        const ShiftedPair pair = ShiftedPair::at(window, at, {item.group, item.row, item.column - odd / 2});
        from -= odd, targets[b] = pair.bits;
        exists = at.rows.holds(item.row) & pair.holds_data() & (channels > 0);
      }
      if constexpr (kLoad == Load::kSlots) {
        if (exists) read_slot(words[b][0], from);
        if (exists & (kPieces > 1 || (channels > kGroup) & (item.group + 1 < window.groups)))
          read_slot(words[b][0] + 4, from + 16);
        // With an odd number of groups the last item is one slot, which its sign tells.
        if (kPieces == 1 && item.group + 1 == window.groups) targets[b] = ~targets[b];
      } else {
        REPRO_UNROLL
        for (int set = 0; set < kSets; ++set)
          read_channels<kFormat, kLoad>(words[b][set], from, channel_stride, exists, channels - set * kGroup);
      }
    }
    if (first == 0) ready();
    REPRO_UNROLL
    for (int i = 0; i < kBatch * kSets; ++i) {
      if (first + i / kSets * kThreads + thread >= window.items) break;
      const auto& values = words[i / kSets][i % kSets];
      const int target = targets[i / kSets] + i % kSets * window.group_step;
      if constexpr (kShifted) {
        ShiftedPair{static_cast<uint32_t>(targets[i / kSets])}.write(values,
                                                                     slots + i % kSets * window.group_step);
      } else if constexpr (kPieces > 1) {
        write_pieces<kPieces>(values, slots + target, window.piece_step);
      } else if constexpr (kLoad == Load::kSlots) {
        slots[target < 0 ? ~target : target] = slot_from<kFormat>(values, 0, 1);
        if (target >= 0) slots[target + window.group_step] = slot_from<kFormat>(values, 4, 1);
      } else if constexpr (kFormat == Format::kTf32) {
        slots[target] = slot_from<kFormat>(values, 0, 2);
        if (kLoad != Load::kScalars) slots[target + next_column] = slot_from<kFormat>(values, 1, 2);
      } else {
        slots[target + (swapped ? next_column : 0)] = halves(values, swapped);
        if (kLoad != Load::kScalars) slots[target + (swapped ? 0 : next_column)] = halves(values, !swapped);
      }
    }
  }
}

// One thread's share of the copy that kThreads make together. It calls ready() once, when its first loads are
// in flight and before it writes a slot.
template <Format kFormat, int kWords, int kThreads = kWarpgroup, bool kMayShift = false, class Ready>
REPRO_HD void stage(const Window& window, const Placement& at, int thread, Slot* slots, Ready&& ready) {
  keep_in_place(thread);
  if constexpr (kMayShift && kFormat == Format::k16Bit && fits_double_pairs(kWords)) {
    if (window.shifted && window.load == Load::kDoublePairs)
      return stage_as<kFormat, Load::kDoublePairs, kWords, kThreads, true>(window, at, thread, slots, ready);
    if (window.shifted)
      return stage_as<kFormat, Load::kPairs, kWords, kThreads, true>(window, at, thread, slots, ready);
  }
  if constexpr (pieces_of(kFormat) == 1 && fits_double_pairs(kWords)) {
    if (window.load == Load::kDoublePairs)
      return stage_as<kFormat, Load::kDoublePairs, kWords, kThreads>(window, at, thread, slots, ready);
  }
  if constexpr (pieces_of(kFormat) == 1) {
    if (window.load == Load::kPairs)
      return stage_as<kFormat, Load::kPairs, kWords, kThreads>(window, at, thread, slots, ready);
  }
  if (window.load == Load::kSlots)
    return stage_as<kFormat, Load::kSlots, kWords, kThreads>(window, at, thread, slots, ready);
  stage_as<kFormat, Load::kScalars, kWords, kThreads>(window, at, thread, slots, ready);
}

}  // namespace repro::halo
