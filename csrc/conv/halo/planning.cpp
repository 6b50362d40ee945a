#include "conv/halo/planning.h"

#include <algorithm>

#include "common/constants.h"

namespace repro::halo {

const char* out_of_range(const ConvParams& params) {
  if (params.dtype == DType::kF64) return "it is in float64";
  int64_t span = 1;
  for (int d = 0; d < 5; ++d) span += (params.w.size[d] - 1) * params.w.stride[d];
  if (span > kMaxIndex) return "the weight spans more than 2^31 elements";
  if (std::max(params.x.size[1], params.y.size[1]) > 1 << 24) return "there are more than 2^24 channels";
  for (int d = 0; d < 3; ++d) {
    if (std::max({params.stride[d], params.dilation[d], params.w.size[d + 2]}) > 1024) {
      return "a stride, a dilation or an extent of the weight is over 1024";
    }
  }
  return nullptr;
}

Input input_of(const View& view, Format format, int64_t groups, bool allow_pairs) {
  const int bytes = element_bytes(format);
  Input input{nullptr,
              {format},
              {view.size[2], view.size[3], view.size[4]},
              view.stride[0] * bytes,
              view.stride[2] * bytes,
              narrow(view.size[1] / groups, "the channels")};
  const bool whole = input.channels % group_channels(format) == 0;
  const bool pairs = allow_pairs && pieces_of(format) == 1 && is_vectorised(view, bytes, 4, 2);
  input.window.channel_stride = view.stride[1] * bytes;
  input.window.load = whole && is_vectorised(view, bytes, 1, 16 / bytes) ? Load::kSlots
                      : pairs                                            ? Load::kPairs
                                                                         : Load::kScalars;
  return input;
}

bool shape_window(Input& input, const View& view, int groups, int64_t columns, int64_t places, int64_t phases,
                  int64_t phase_slots, Producers producers) {
  const int bytes = element_bytes(input.window.format);
  const int64_t row_stride = view.size[3] == 1 ? 0 : view.stride[3] * bytes,
                column_stride = view.size[4] == 1 ? 0 : view.stride[4] * bytes;
  if ((places / columns + 2) * row_stride + columns * column_stride > kMaxIndex) return false;
  if (phases > 16 || (phases & (phases - 1)) || groups * phases * phase_slots > 1 << 14) return false;

  Window& w = input.window;
  const int width = columns_per_item(w.load);
  w.row_stride = static_cast<int>(row_stride);
  w.column_stride = static_cast<int>(column_stride);
  w.groups = groups;
  if (width == 2) {
    const bool whole = groups % 2 == 0 && input.channels % group_channels(w.format) == 0;
    w.load = whole && fits_double_pairs(producers.words) ? Load::kDoublePairs : Load::kPairs;
  }
  const int item_groups = groups_per_item(w.format, w.load), at_a_place = ceil_div(groups, item_groups);
  const int side_by_side = w.load == Load::kSlots ? at_a_place : 1;
  w.items = static_cast<int>(at_a_place * places / width);
  w.inner = TileDivisor(w.load == Load::kSlots ? side_by_side : static_cast<int>(places / width));
  w.row_items = TileDivisor(static_cast<int>(columns / width));
  w.phase_bits = __builtin_ctzll(phases);

  // Eight lanes store together. They hold `across` places, which fall into `hit` phases.
  const int across = std::max(8 / side_by_side, 1);
  const int hit = std::clamp<int>(static_cast<int>(phases) / width, 1, across);
  w.phase_step =
      static_cast<int>(hit == 1 ? phase_slots : pad_to(phase_slots, across / hit / width, 8 / width));
  w.group_step =
      static_cast<int>(across == 8 ? phases * w.phase_step
                                   : pad_to(phases * w.phase_step, across / item_groups, 8 / item_groups));
  return true;
}

std::vector<int64_t> plan_key(const ConvParams& params, const Device& device) {
  std::vector<int64_t> key{static_cast<int>(params.pass),
                           static_cast<int>(format_of(params)),
                           size_of(params.dtype),
                           params.bias != nullptr,
                           params.groups,
                           shortlist_length(params.rank),
                           static_cast<int>(device.tier),
                           device.multiprocessors,
                           device.shared_bytes,
                           constants().changes};
  key.reserve(64);
  for (const View* view : {&params.x, &params.w, &params.y}) {
    key.push_back(reinterpret_cast<uintptr_t>(view->data) % sizeof(Slot));
    key.insert(key.end(), view->size, view->size + 5);
    key.insert(key.end(), view->stride, view->stride + 5);
  }
  for (const int64_t* values : {params.stride, params.padding, params.dilation})
    key.insert(key.end(), values, values + 3);
  return key;
}

}  // namespace repro::halo
