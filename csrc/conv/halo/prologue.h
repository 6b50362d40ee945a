// Applies a call's Prologue to a window that has been staged. Each thread changes only the slots that it
// wrote, so no barrier is needed. Padding stays zero.
#pragma once

#include "common/chunks.h"
#include "conv/halo/window.h"
#include "conv/params.h"

namespace repro::halo {

template <int kCount>
REPRO_HD void activate(const Prologue& prologue, Array<float, kCount>& values) {
  if (prologue.activation == Activation::kSilu) {
    REPRO_UNROLL
    for (int j = 0; j < kCount; ++j) values[j] *= sigmoid(values[j]);
  } else if (prologue.activation != Activation::kNone) {
    const bool leaks = prologue.activation == Activation::kLeakyRelu;
    REPRO_UNROLL
    for (int j = 0; j < kCount; ++j)
      values[j] = values[j] < 0 ? (leaks ? values[j] * prologue.negative_slope : 0) : values[j];
  }
}

// `first` is the index of the window's first channel among those of all samples.
template <class T>
REPRO_HD void apply_prologue(const Prologue& prologue, const Window& window, const Placement& at,
                             int64_t first, int thread, Slot* slots) {
  const int groups = groups_per_item(Format::k16Bit, window.load), columns = columns_per_item(window.load);
  REPRO_NO_UNROLL
  for (int index = thread; index < window.items; index += kWarpgroup) {
    const Item item = item_at(window, Format::k16Bit, window.load, index, at.skip);
    if (!at.rows.holds(item.row) || !at.columns.holds(item.column)) continue;
    REPRO_NO_UNROLL
    for (int i = 0; i < groups * columns; ++i) {
      const int group = item.group + (i >> (columns - 1));
      if (group == window.groups || 8 * group >= at.channels) break;
      Chunk& slot = reinterpret_cast<Chunk&>(
          slots[window.slot(group, item.row, item.column + (i & (columns - 1))) - at.skip]);
      Values<T> values = unpack<T>(Chunk(slot));
      REPRO_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Values<float> scale = unpack<float>(load_chunk(prologue.scale + first + 8 * group + 4 * half));
        const Values<float> shift = unpack<float>(load_chunk(prologue.shift + first + 8 * group + 4 * half));
        REPRO_UNROLL
        for (int j = 0; j < 4; ++j) values[4 * half + j] = values[4 * half + j] * scale[j] + shift[j];
      }
      activate(prologue, values);
      slot = pack<T>(values);
    }
  }
}

}  // namespace repro::halo
