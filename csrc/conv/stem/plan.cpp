#include "conv/stem/plan.h"

#include "common/constants.h"
#include "conv/halo/lowering.h"

namespace repro::stem {
namespace {

constexpr size_t kPlans = 3;  // tiles differ too little to time more

// A call, with the three axes alike.
struct Layer {
  halo::Lowered lowered;
  halo::Taps taps[3];
  int run, words;  // elements in a run of the result; words at a place of the source
  int steps, channel_tiles, most_shift;
};

// Lanes read runs 4 words apart, so the four terms that a warp reads together should differ modulo 4. The
// window's steps are padded so that each remainder is about as common as the others.
std::optional<Geometry> lay_out(const Layer& layer, const int (&tile)[3], int channel_tiles) {
  const halo::Lowered& l = layer.lowered;
  Geometry g{l.source, l.result};
  g.block_channel_tiles = channel_tiles;
  g.channel_blocks = ceil_div(layer.channel_tiles, channel_tiles);
  int64_t window[3], blocks = l.result.size[0] * g.channel_blocks.value;
  for (int d = 0; d < 3; ++d) {
    const int shift = d == 2 ? layer.most_shift : 0;
    const int64_t tiles = ceil_div(l.result.size[d + 2] + shift, tile[d]);
    if ((blocks *= tiles) > halo::kMaxIndex) return {};
    window[d] = (tile[d] + shift - 1) * layer.taps[d].step + layer.taps[d].reach() + 1;
    g.origin[d] = layer.taps[d].origin;
    g.stride[d] = static_cast<int>(layer.taps[d].step);
    g.tile[d] = tile[d];
    g.tiles[d] = tiles;
  }
  const int64_t in_a_row = layer.taps[2].count, in_a_plane = layer.taps[1].count * in_a_row;
  const int64_t phase_step =
      halo::pad_to(ceil_div(window[2], g.stride[2]), ceil_div(in_a_row, g.stride[2]), 4);
  const int64_t row_step = halo::pad_to(g.stride[2] * phase_step, in_a_row, 4);
  const int64_t plane_step = halo::pad_to(window[1] * row_step, in_a_plane, 4);
  const int64_t word_step = halo::pad_to(window[0] * plane_step, layer.taps[0].count * in_a_plane, 4);
  if (4 * layer.words * word_step > kMaxSharedBytes) return {};
  g.source_channels = static_cast<int>(l.source.size[1]);
  g.steps = layer.steps;
  g.channel_tiles = layer.channel_tiles;
  g.tile_rows = TileDivisor(tile[1]);
  g.row_runs = TileDivisor(tile[2] / layer.run);
  g.runs = tile[0] * tile[1] * g.row_runs.value;
  g.most_shift = layer.most_shift;
  g.window_rows = static_cast<int>(window[1]);
  g.column_items = TileDivisor(ceil_div(g.window_rows, kItemRows));
  if (l.source.size[3] == 1) g.source.stride[3] = 0;  // which may have been anything
  g.source_row_stride = static_cast<int>(g.source.stride[3]);
  g.window_columns = TileDivisor(static_cast<int>(window[2]));
  g.phases = TileDivisor(g.stride[2]);
  g.items = static_cast<int>(window[0] * g.column_items.value * window[2]);
  g.word_step = static_cast<int>(word_step);
  g.plane_step = static_cast<int>(plane_step);
  g.row_step = static_cast<int>(row_step);
  g.phase_step = static_cast<int>(phase_step);
  return g;
}

int64_t blocks_of(const Geometry& g) {
  return g.result.size[0] * g.channel_blocks.value * g.tiles[0].value * g.tiles[1].value * g.tiles[2].value;
}

// The instructions of one thread in every wave of blocks.
double instructions(const Geometry& g, const Device& device) {
  const Constants& c = constants();
  const int turns =
      ceil_div(g.tile[0] * g.tile[1] * g.tile[2], kWarps * kWarpColumns) * g.block_channel_tiles;
  // Tiles that meet inside a row share cache lines.
  const double seams = g.result.stride[4] == 1 && g.tiles[2].value > 1 ? 1 + c.stem_seam / g.tile[2] : 1;
  return seams * ceil_div(blocks_of(g), Convolve<Half>::kResident * device.multiprocessors) *
         (c.stem_start + ceil_div(g.items, kBlockThreads) * c.stem_item +
          turns * (c.stem_store + g.steps * c.stem_step));
}

// The lengths that cut `extent` most evenly into parts of at most each limit.
std::vector<int> lengths(int64_t extent, std::initializer_list<int> limits, int multiple = 1) {
  std::vector<int> all;
  for (const int limit : limits) all.push_back(round_up(halo::even_part(extent, limit), multiple));
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

Packing packing_for(const Layer& layer, const Geometry& g) {
  const halo::Lowered& l = layer.lowered;
  const auto& [depth, rows, columns] = layer.taps;
  std::vector<Packing::Term> by_remainder[4];
  for (int word = 0; word < layer.words; ++word) {
    for (int64_t tap = 0; tap < depth.count * rows.count * columns.count; ++tap) {
      const int64_t t = tap / (rows.count * columns.count), r = tap / columns.count % rows.count,
                    s = tap % columns.count;
      const auto [within, phase] = g.phases.divide(static_cast<int>(s * columns.tap_step));
      const int64_t offset = word * g.word_step + t * depth.tap_step * g.plane_step +
                             r * rows.tap_step * g.row_step + phase * g.phase_step + within;
      const int64_t weight = depth.weight_offset + rows.weight_offset + columns.weight_offset +
                             t * depth.weight_stride + r * rows.weight_stride + s * columns.weight_stride;
      by_remainder[offset % 4].push_back({static_cast<int>(weight), static_cast<int16_t>(offset),
                                          static_cast<int16_t>(word * layer.run / 4)});
    }
  }
  Packing packing{};
  packing.result_stride = l.weight_result_stride;
  packing.source_stride = l.weight_source_stride;
  packing.source_channels = static_cast<int>(l.source.size[1]);
  packing.result_channels = static_cast<int>(l.result.size[1]);
  packing.steps = g.steps;
  std::fill_n(packing.terms, kMaxTerms, Packing::Term{0, -1, 0});
  for (size_t i = 0, left = 8 * g.steps; i < 4 * kMaxTerms; ++i) {
    if (i / 4 < by_remainder[i % 4].size()) packing.terms[--left] = by_remainder[i % 4][i / 4];
  }
  return packing;
}

const char* refusal_of(const ConvParams& params) {
  const bool forward = params.pass == ConvPass::kForward;
  if (params.pass == ConvPass::kGradWeight) return "it is a weight gradient";
  if (params.groups > 1 || (forward ? params.x : params.y).size[1] * size_of(params.dtype) > 4 * kMaxWords)
    return "it has too many channels";
  if ((forward ? params.y : params.x).size[1] < kWarpChannels / 2) return "its result has too few channels";
  if (!forward && params.stride[0] * params.stride[1] * params.stride[2] > 1)
    return "it is a strided input gradient";
  if (*std::max_element(params.stride, params.stride + 3) > 3) return "its windows would be too large";
  if (params.dtype == DType::kF32 && !params.tf32) return "it needs full float32";
  return halo::out_of_range(params);
}

}  // namespace

Plans plan_stem(const ConvParams& params, const Device& device) {
  if (const char* reason = refusal_of(params)) return {reason, {}};
  const halo::Lowered l = halo::lower(params).front();
  Layer layer{l, {l.depth, l.rows, l.columns.front()}, 16 / halo::element_bytes(l.format)};
  layer.words = static_cast<int>(ceil_div(l.source.size[1], layer.run / 4));
  const int64_t terms = layer.words * l.depth.count * l.rows.count * l.columns.front().count;
  if (terms > kMaxTerms) return {"it has too many taps", {}};
  layer.steps = static_cast<int>(ceil_div(terms, 8));
  layer.channel_tiles = static_cast<int>(ceil_div(l.result.size[1], kWarpChannels));
  if (layer.channel_tiles > 1 << 10) return {"its result has too many channels", {}};
  if (l.source.size[3] > 1 && l.source.stride[3] > halo::kMaxIndex)
    return {"its rows lie 2^31 elements apart", {}};

  const bool along_columns = l.result.stride[4] == 1;
  if (along_columns ? l.result.stride[1] % layer.run
                    : !is_vectorised(l.result, halo::element_bytes(l.format), 1, layer.run))
    return {"its result has no aligned runs", {}};
  // Tiles meet between sectors of 32 bytes, but in a short row the greater shift would cost more than that
  // gains.
  const int boundary = l.result.size[4] < 256 ? layer.run : 2 * layer.run;
  if (along_columns) {
    int aligned = layer.run;
    while (aligned > 1 && !is_vectorised(l.result, halo::element_bytes(l.format), 4, aligned)) aligned /= 2;
    if (aligned < layer.run) layer.most_shift = boundary - aligned;
    // Every warp would meet the end of a row, and store it value by value.
    if (layer.most_shift && l.result.size[4] < kWarpColumns)
      return {"its rows are short and not aligned", {}};
  }

  std::vector<Geometry> all;
  for (const int columns :
       lengths(l.result.size[4] + layer.most_shift, {2048, 512, 256, 128, 64}, boundary)) {
    for (const int rows : lengths(l.result.size[3], {64, 32, 22, 16, 10, 8, 4, 2, 1})) {
      for (const int planes : lengths(l.result.size[2], {8, 6, 5, 4, 3, 2, 1})) {
        for (const int channel_tiles : lengths(layer.channel_tiles, {8, 4, 2, 1})) {
          if (const auto g = lay_out(layer, {planes, rows, columns}, channel_tiles)) all.push_back(*g);
        }
      }
    }
  }
  std::stable_sort(all.begin(), all.end(), [&](const Geometry& a, const Geometry& b) {
    return instructions(a, device) < instructions(b, device);
  });
  Plans plans{all.empty() ? "no tile holds these taps and strides" : nullptr, {}};
  all.resize(std::min(all.size(), kPlans));
  for (const Geometry& g : all)
    plans.ranked.push_back({g, packing_for(layer, g), blocks_of(g), 4 * layer.words * g.word_step});
  return plans;
}

}  // namespace repro::stem

repro::Fit repro::fit_stem(const ConvParams& params, const Device& device) {
  // Most calls end here, before their key is made.
  if (const char* reason = stem::refusal_of(params)) return {reason};
  const auto& [refusal, ranked] = halo::cached(stem::plan_stem, params, device);
  if (refusal) return {refusal};
  return {nullptr, round_up(stem::PackedSizes(ranked.front().geometry).all * int64_t{sizeof(Chunk)}, 256),
          static_cast<int>(ranked.size())};
}
