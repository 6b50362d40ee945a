#include "conv/halo/stencil_plan.h"

#include <sstream>
#include <utility>

#include "conv/correlation.h"
#include "conv/halo/cost.h"

namespace repro::halo {
namespace {

constexpr int kTileSlots = 128;  // rows of the two warpgroups' products
// The workspace starts with room for the marks of the largest packing, which all pieces of a call share.
constexpr int64_t kMarkBytes = round_up(kMaxWorkspace / int64_t{sizeof(Slot)} / kBlockThreads + 1, 1024);

// A tile is `rows` by `slots`, or with no rows a run of slots that wraps round a band `slots` wide. The
// latter wastes the halo's columns, but nothing at the edges of a small plane.
struct Tiling {
  int rows, slots;
  bool boxed = false;
};

// TMA takes nested strides below 2^40 bytes, and 32-bit coordinates.
bool suits_boxes(const Lowered& l, const Device& device) {
  constexpr int64_t kFar = 1 << 29;
  if (device.tier != Tier::kSm90 || pieces_of(l.format) > 1) return false;
  if (input_of(l.source, l.format, l.groups).window.load != Load::kSlots) return false;
  int64_t inner = l.source.size[1];
  for (const int d : {4, 3, 2, 0}) {
    if (l.source.size[d] == 1) continue;
    if (l.source.size[d] > kFar || l.source.stride[d] < inner || l.source.stride[d] >> 38) return false;
    inner = l.source.size[d] * l.source.stride[d];
  }
  const auto is_near = [&](const Taps& taps, int d) {
    return std::abs(taps.origin) < kFar && l.result.size[d] < kFar / taps.step;
  };
  return is_near(l.depth, 2) && is_near(l.rows, 3) && is_near(l.columns.front(), 4) &&
         is_near(l.columns.back(), 4);
}

std::vector<Tiling> tilings(const Lowered& l, int tiles, bool boxes) {
  std::vector<Tiling> all{{8, 16}, {16, 8}, {1, kTileSlots}};
  const int64_t slots = ceil_div(l.result.size[4], tiles);
  for (const int widest : {20, 32, 48, 96}) {
    const int band = even_part(slots, widest);
    if (l.rows.step == 1 && (all.back().rows || all.back().slots != band)) all.push_back({0, band});
  }
  for (size_t i = 0, count = boxes ? all.size() : 0; i < count; ++i)
    all.push_back({all[i].rows, all[i].slots, true});
  return all;
}

// The column of the source that product j meets with this tap, at the start of a row.
int64_t source_column(const Lowered& l, int j, int64_t tap) {
  const Taps& taps = l.columns[j % l.columns.size()];
  return taps.origin + j / static_cast<int>(l.columns.size()) * taps.step + tap * taps.tap_step;
}

// Turns a window that threads would stage into boxes of `rows` whole rows.
bool lay_out_boxes(const Lowered& l, int rows, Stencil& p) {
  Window& window = p.source.window;
  const int groups = window.groups, phases = 1 << window.phase_bits;
  // Past the last channel of all, TMA gives zeros. Past a group's, it would give the next group's.
  if (l.groups > 1 && p.source.channels % p.chunk_channels) return false;
  if ((groups != 2 && groups != 4 && groups != 8) || phases > 8 ||
      std::max(window.row_step * phases, rows) > 256)
    return false;
  p.boxes = {phases, rows, window.row_step};
  const int axes[] = {1, 4, 3, 2, 0};
  for (int i = 0; i < kBoxRank; ++i) {
    p.boxes.size[i] = l.source.size[axes[i]];
    p.boxes.stride[i] = p.boxes.size[i] == 1 ? 16 : l.source.stride[axes[i]] * element_bytes(l.format);
  }
  window.phase_step = round_up(rows * window.row_step, 4);  // a box starts at a multiple of 128 bytes
  p.window_slots = phases * window.phase_step * groups;
  p.half_slots = p.half_step * groups;
  p.skip_slots = groups;
  p.strips = p.strip_step * groups | swizzle_bits(groups);
  return true;
}

// Whether a row's address has the same parity in all channels, and no aligned pair ends past the tensor.
bool suits_shifted_pairs(const View& source) {
  int64_t last = reinterpret_cast<uintptr_t>(source.data) / 2;
  for (int d = 0; d < 5; ++d) last += (source.size[d] - 1) * source.stride[d];
  return source.stride[4] == 1 && source.size[4] > 1 && (source.size[1] == 1 || source.stride[1] % 2 == 0) &&
         last % 2;
}

bool lay_out_tile(const Lowered& l, const Device& device, int groups, Tiling tiling, Stencil& p) {
  p.source = input_of(l.source, l.format, l.groups);
  p.chunk_channels = groups * group_channels(l.format);
  const Producers producers = stencil_producers(device.tier, p.shape);
  const bool shifted = p.source.window.load == Load::kScalars && l.format == Format::k16Bit &&
                       fits_double_pairs(producers.words) && suits_shifted_pairs(l.source);
  if (shifted) p.source.window.load = Load::kPairs, p.source.window.shifted = true;
  const int width = columns_per_item(p.source.window.load);
  std::optional<int64_t> low, high;
  for (int j = 0; j < p.shape.tiles; ++j) {
    const int64_t taps = l.columns[j % l.columns.size()].count;
    if (taps == 0) continue;
    low = std::min(source_column(l, j, 0), low.value_or(INT64_MAX));
    high = std::max(source_column(l, j, taps - 1), high.value_or(INT64_MIN));
  }
  p.origin[2] = low.value_or(0) & (shifted ? -1 : -width);
  const int64_t reach = high.value_or(0) - p.origin[2] + shifted;  // with a column that is not read
  const int64_t phases = p.shape.tiles / static_cast<int>(l.columns.size()) * l.columns[0].step;

  int64_t columns = round_up((tiling.slots - 1) * phases + reach + 1, width);
  const int64_t row_slots = ceil_div(columns, phases), pitch = row_slots * l.rows.step;
  int64_t phase_slots, places;
  if (tiling.rows) {
    const int64_t rows = (tiling.rows - 1) * l.rows.step + l.rows.reach() + 1;
    phase_slots = rows * row_slots;
    places = rows * columns;
  } else {
    if (phases % width) return false;
    columns = row_slots * phases;
    phase_slots = kTileSlots + l.rows.reach() * row_slots + reach / phases;
    places = phase_slots * phases;
  }
  if (pitch > 1 << 13 ||
      !shape_window(p.source, l.source, groups, columns, places, phases, phase_slots, producers))
    return false;
  p.source.window.row_step = static_cast<int>(row_slots);
  p.source.window.piece_step = round_up(std::max(groups, 2) * p.source.window.group_step, 8);
  p.window_slots = pieces_of(l.format) * p.source.window.piece_step;

  p.pitch = pitch;
  p.tile_slots = tiling.slots;
  p.strip_step = tiling.rows > 1 ? p.pitch.value : 8;
  p.half_step = tiling.rows == 8 ? 8 : 8 * p.strip_step;
  p.advance = tiling.rows ? tiling.rows * p.pitch.value : kTileSlots;
  p.half_slots = p.half_step;
  p.strips = p.strip_step;
  const int64_t most_skipped = tiling.rows ? 0 : row_slots - 1;
  return !tiling.boxed ||
         lay_out_boxes(l, static_cast<int>(ceil_div(most_skipped + phase_slots, row_slots)), p);
}

// A step is two groups of channels at one tap, or with one group the same column of two rows.
bool list_steps(const Lowered& l, Stencil& p, Packing& packing) {
  const Window& window = p.source.window;
  const int phases = static_cast<int>(l.columns.size());
  const int channels = group_channels(l.format);
  int count = 0;
  for (int phase = 0; phase < phases; ++phase) {
    const Taps& columns = l.columns[phase];
    for (int64_t row = 0; row < l.rows.count; row += window.groups == 1 ? 2 : 1) {
      const bool two_rows = window.groups == 1 && row + 1 < l.rows.count;
      const int apart = two_rows ? static_cast<int>(l.rows.tap_step) * window.row_step : window.group_step;
      for (int64_t tap = 0; tap < columns.count; tap += p.shape.parts()) {
        const int offset =
            static_cast<int>(l.depth.weight_offset + l.rows.weight_offset + columns.weight_offset +
                             row * l.rows.weight_stride + tap * columns.weight_stride);
        for (int group = 0; group < window.groups; group += 2, ++count) {
          if (count == kMaxSteps) return false;
          packing.table[2 * count] = {offset, channels * group};
          packing.table[2 * count + 1] =
              two_rows ? Packing::Half{offset + static_cast<int>(l.rows.weight_stride), 0}
                       : Packing::Half{offset, window.groups == 1 ? -1 : channels * (group + 1)};
          for (int j = phase; j < p.shape.tiles; j += phases) {
            const int place = window.slot(0, static_cast<int>(row * l.rows.tap_step),
                                          static_cast<int>(source_column(l, j, tap) - p.origin[2]));
            p.steps[count][j] = p.boxes.phases ? 1 << 16 | (place * window.groups + group)
                                               : apart << 16 | (place + group * window.group_step);
          }
        }
      }
    }
    std::fill(p.ends + phases - 1 + phase, p.ends + 3, count);
  }
  p.weight_slots = pieces_of(l.format) * count * 2 * p.shape.width();
  p.chunks = count && l.depth.count ? ceil_div(p.source.channels, p.chunk_channels) : 0;
  return true;
}

void describe_result(const Lowered& l, Stencil& p) {
  std::copy_n(l.result.size + 2, 3, p.result_extent);
  std::copy_n(l.result.stride, 5, p.result_stride);
  p.result_channels = narrow(l.result.size[1] / l.groups, "the channels");
  const int run = p.shape.run();
  const auto in_runs_of = [&](int count) {
    return p.result_channels % count == 0 && is_vectorised(l.result, element_bytes(l.format), 1, count);
  };
  p.store = in_runs_of(run)                                          ? Store::kRuns
            : p.shape.has_half_runs() && in_runs_of(run / 2)         ? Store::kHalfRuns
            : is_vectorised(l.result, element_bytes(l.format), 4, 4) ? Store::kQuads
            : is_vectorised(l.result, element_bytes(l.format), 4, 2) ? Store::kPairs
                                                                     : Store::kScalars;
  p.some_quads = l.result.stride[1] % 4 == 0;
}

// Rolling costs two more planes for each segment of the depth, and more segments fill more multiprocessors.
int64_t best_segment(int64_t depth, int64_t works, const Device& device) {
  const auto planes = [&](int64_t segment) {
    return ceil_div(works * ceil_div(depth, segment), device.multiprocessors) * (segment + 2);
  };
  int64_t best = 1;
  for (int64_t parts = 1, least = planes(1), last = 0; parts <= std::min<int64_t>(depth, 256); ++parts) {
    const int64_t segment = std::min<int64_t>(ceil_div(depth, parts), 1 << 20);
    if (std::exchange(last, segment) != segment && planes(segment) < least) least = planes(best = segment);
  }
  return best;
}

bool divide_work(const Lowered& l, const Device& device, Stencil& p) {
  const int64_t group_tiles = ceil_div(p.result_channels, p.shape.channels);
  const int64_t column_tiles = ceil_div(p.result_extent[2], p.tile_slots * p.shape.tiles);
  const int64_t row_tiles = ceil_div((p.result_extent[1] - 1) * p.pitch.value + p.tile_slots, p.advance);
  const int64_t in_a_plane = l.result.size[0] * l.groups * group_tiles * column_tiles * row_tiles;
  p.segment = p.shape.rolling ? static_cast<int>(best_segment(p.result_extent[0], in_a_plane, device)) : 1;
  const int64_t segments = ceil_div(p.result_extent[0], p.segment);
  if (std::max(in_a_plane * segments, row_tiles * p.advance) > kMaxIndex) return false;
  p.works = static_cast<int>(in_a_plane * segments);
  p.group_tiles = group_tiles;
  p.channel_tiles = l.groups * group_tiles;
  p.column_tiles = column_tiles;
  p.row_tiles = row_tiles;
  p.segments = segments;
  p.planes_first = !p.shape.rolling && p.depth_taps > 1;
  p.blocks = device.multiprocessors;
  const bool ragged = p.store == Store::kPairs || p.store == Store::kScalars;
  // Runs would take neighbouring planes apart.
  p.run_bits = ragged && p.depth_taps == 1 && stencil_producers(device.tier, p.shape).warpgroups > 1 ? 7 : 0;
  while (p.run_bits > 0 && p.works >> p.run_bits < 2 * device.multiprocessors) --p.run_bits;
  p.in_runs = p.works - p.works % (device.multiprocessors << p.run_bits);
  return true;
}

bool describe_packing(const Lowered& l, const Stencil& p, Packing& packing) {
  const int depth_blocks = p.shape.rolling ? 1 : p.depth_taps;
  const int64_t slots = int64_t{p.channel_tiles.value} * depth_blocks * p.chunks * p.weight_slots;
  const int64_t biases = l.has_bias ? int64_t{p.channel_tiles.value} * p.shape.channels : 0;
  if (slots * sizeof(Slot) + biases * sizeof(float) + 512 > kMaxWorkspace) return false;
  packing.shape = p.shape;
  packing.group_stride = l.weight_group_stride;
  packing.result_stride = l.weight_result_stride;
  packing.source_stride = l.weight_source_stride;
  packing.depth_stride = l.depth.weight_stride;
  packing.column_stride = l.columns.front().weight_stride;
  packing.source_channels = p.source.channels;
  packing.result_channels = p.result_channels;
  packing.chunk_channels = p.chunk_channels;
  packing.slots = static_cast<int>(slots / pieces_of(l.format));
  packing.biases = static_cast<int>(biases);
  packing.halves = 2 * p.ends[2];
  packing.columns = p.shape.width();
  packing.chunks = p.chunks;
  packing.depth_blocks = depth_blocks;
  packing.group_tiles = p.group_tiles;
  return true;
}

std::optional<StencilPiece> build(const Lowered& l, const Device& device, StencilShape shape, int groups,
                                  Tiling tiling) {
  StencilPiece piece{};
  Stencil& p = piece.stencil;
  p.shape = shape;
  p.origin[0] = l.depth.origin;
  p.origin[1] = l.rows.origin;
  p.plane_step = l.depth.step;
  p.tap_step = l.depth.tap_step;
  p.depth_taps = std::max(static_cast<int>(l.depth.count), 1);
  p.row_step = static_cast<int>(l.rows.step);
  describe_result(l, p);
  if (!lay_out_tile(l, device, groups, tiling, p) || !list_steps(l, p, piece.packing)) return {};
  if (stages_that_fit(p.stage_slots(), device) < 1 || !divide_work(l, device, p) ||
      !describe_packing(l, p, piece.packing))
    return {};
  piece.result_offset = l.result_offset;
  return piece;
}

template <Tier kTier>
std::vector<StencilShape> shapes_of(Format format) {
  const auto listed = [](const auto& all) { return std::vector(std::begin(all), std::end(all)); };
  return format == Format::k16Bit  ? listed(StencilShapes<kTier, Format::k16Bit>::kAll)
         : format == Format::kTf32 ? listed(StencilShapes<kTier, Format::kTf32>::kAll)
                                   : listed(StencilShapes<kTier, Format::kThreePieces>::kAll);
}

void add_candidates(const Lowered& l, const Device& device, const CopyParams& repacking, Cutoff& cutoff,
                    std::vector<StencilPiece>& all) {
  const auto shapes =
      device.tier == Tier::kSm90 ? shapes_of<Tier::kSm90>(l.format) : shapes_of<Tier::kSm80>(l.format);
  const bool can_roll =
      l.depth.count == 3 && l.depth.step == 1 && l.depth.tap_step == 1 && l.columns.size() == 1;
  const Taps& columns = l.columns.front();
  const bool can_fold = l.columns.size() == 1 && columns.count == 3 && columns.step == 1 &&
                        columns.tap_step == 1 && l.result.size[1] <= 8 * l.groups;
  const int64_t needed = ceil_div(l.source.size[1] / l.groups, group_channels(l.format));
  const bool boxes = suits_boxes(l, device);
  for (int kernel = 0; kernel < static_cast<int>(shapes.size()); ++kernel) {
    if ((shapes[kernel].rolling && !can_roll) || (shapes[kernel].parts() > 1 && !can_fold)) continue;
    for (const int groups : {1, 2, 4, 6, 8}) {
      if ((groups == 1) != (needed == 1) || groups > needed + 1) continue;
      for (const Tiling tiling : tilings(l, shapes[kernel].tiles, boxes)) {
        if (!repacking.axes.empty() && !tiling.boxed) continue;
        auto piece = build(l, device, shapes[kernel], groups, tiling);
        if (!piece) continue;
        Stencil& p = piece->stencil;
        piece->kernel = kernel;
        piece->repacking = repacking;
        if (piece->workspace() > kMaxWorkspace) continue;
        const int most = std::min(stages_that_fit(p.stage_slots(), device), tiling.boxed ? 6 : 4);
        // A single stage, which cannot be filled while it is read, is for windows too large for two.
        for (p.stages = std::min(most, 2); p.stages <= most; ++p.stages) {
          if (tiling.boxed ? p.stages == 1 : !stencil_producers(device.tier, p.shape).can_fill(p.stages))
            continue;
          piece->cycles = estimate(*piece, device);
          if (cutoff.admits(piece->cycles)) all.push_back(*piece);
        }
      }
    }
  }
}

// Makes `view` dense and channels-last, and gives the copy that does so. It has no axes if no workspace could
// hold the result.
CopyParams repack(View& view, int element_bytes) {
  CopyParams copy{nullptr, nullptr, element_bytes, {}};
  int64_t stride = 1;
  for (const int d : {1, 4, 3, 2, 0}) {
    if (view.size[d] > kMaxWorkspace / element_bytes / stride) return {};
    copy.axes.push_back({view.size[d], view.stride[d], stride});
    view.stride[d] = stride;
    stride *= view.size[d];
  }
  view.data = nullptr;
  return copy;
}

int64_t bias_bytes(const Packing& packing) { return round_up(packing.biases * int64_t{sizeof(float)}, 256); }

}  // namespace

int64_t StencilPiece::repacked_bytes() const {
  int64_t bytes = repacking.element_bytes;
  for (const CopyAxis& axis : repacking.axes) bytes *= axis.size;
  return round_up(bytes, 256);
}

int64_t StencilPiece::workspace() const {
  return kMarkBytes + repacked_bytes() + bias_bytes(packing) +
         round_up(pieces_of(stencil.source.window.format) * int64_t{sizeof(Slot)} * packing.slots, 256);
}

std::string StencilPiece::name() const {
  const Stencil& p = stencil;
  std::ostringstream text;
  text << "n" << p.shape.channels << "x" << p.shape.tiles << (p.shape.rolling ? " rolling" : "")
       << (repacked_bytes() ? " repacked" : "") << (p.boxes.phases ? " tma" : "") << " c" << p.chunk_channels
       << " w" << p.tile_slots << " a" << p.advance << " s" << p.stages;
  return text.str();
}

nonfinite::Marks run_pieces(const std::vector<StencilPiece>& pieces, const ConvParams& params,
                            void* workspace, const std::function<void(const StencilPiece&)>& launch) {
  const bool forward = params.pass == ConvPass::kForward;
  nonfinite::Marks marks{nonfinite::meets_padding(params) ? static_cast<uint8_t*>(workspace) : nullptr, 0};
  char* const repacked = static_cast<char*>(workspace) + kMarkBytes;
  for (StencilPiece piece : pieces) {
    Stencil& p = piece.stencil;
    char* const bias = repacked + piece.repacked_bytes();
    piece.repacking.src = (forward ? params.x : params.y).data;
    piece.repacking.dst = repacked;
    p.source.data = piece.repacked_bytes() ? repacked : static_cast<const char*>(piece.repacking.src);
    p.result = static_cast<char*>((forward ? params.y : params.x).data) +
               piece.result_offset * size_of(params.dtype);
    p.bias = piece.packing.wide_bias = params.bias ? reinterpret_cast<float*>(bias) : nullptr;
    p.weights = piece.packing.packed = reinterpret_cast<Slot*>(bias + bias_bytes(piece.packing));
    p.followed = marks.data != nullptr;
    piece.packing.weight = params.w.data;
    piece.packing.bias = params.bias;
    piece.packing.marks = marks;
    launch(piece);
    marks.note_launch(piece.packing.marking_blocks());
  }
  return marks;
}

std::vector<StencilPiece> stencil_candidates(const Lowered& l, const Device& device, Cutoff cutoff) {
  std::vector<StencilPiece> all;
  all.reserve(256);  // they are large, and growing would take longer than planning
  add_candidates(l, device, {}, cutoff, all);
  Lowered repacked = l;
  const CopyParams repacking = repack(repacked.source, element_bytes(l.format));
  if (!repacking.axes.empty() && !suits_boxes(l, device) && suits_boxes(repacked, device))
    add_candidates(repacked, device, repacking, cutoff, all);
  return all;
}

void balance_blocks(Stencil& p, const Device& device) {
  constexpr int kMostPlanes = 64, kTurns = 32;
  const int planes = p.segments.value, blocks = p.blocks.value;
  const bool lone = stencil_producers(device.tier, p.shape).warpgroups == 1 && !p.boxes.phases;
  if (!p.planes_first || lone || planes > kMostPlanes || p.works > kMaxIndex / 2) return;
  std::vector<int> stages(planes);
  for (int i = 0; i < planes * p.depth_taps; ++i)
    stages[i % planes] +=
        p.source.has_plane(p.origin[0] + i % planes * p.plane_step + i / planes * p.tap_step);
  if (std::count(stages.begin(), stages.end(), stages[0]) == planes) return;
  const uint32_t in_a_plane = p.channel_tiles.value * p.column_tiles.value;
  std::pair best{INT32_MAX, 0};
  for (const uint32_t rotation : {0u, 1u, in_a_plane, 2 * in_a_plane}) {
    p.rotation = static_cast<int>(rotation % blocks);
    std::vector<int> of_block(blocks);
    for (int index = 0; index < std::min(p.works, kTurns * blocks); ++index)
      of_block[index % blocks] += stages[p.work(p.in_order(index)).first_plane];
    best = std::min(best, {*std::max_element(of_block.begin(), of_block.end()), p.rotation});
    if (best.first * blocks < 1.03 * std::accumulate(of_block.begin(), of_block.end(), 0)) break;
  }
  p.rotation = best.second;
}

StencilPlans plan_stencil(const ConvParams& params, const Device& device) {
  if (params.pass == ConvPass::kGradWeight) return {"it is a weight gradient", {}};
  if (const char* reason = out_of_range(params)) return {reason, {}};
  if (correlation_count(params) > 64) return {"the stride has more than 64 phases", {}};
  StencilPlans plans{};
  for (const Lowered& lowered : lower(params)) {
    auto best = shortlist(stencil_candidates(lowered, device, Cutoff(params.rank)), params.rank);
    if (best.empty()) return {"no tile holds these taps and strides", {}};
    for (StencilPiece& piece : best) balance_blocks(piece.stencil, device);
    if (plans.ranked.empty()) plans.ranked.resize(best.size());
    for (size_t rank = 0; rank < plans.ranked.size(); ++rank)
      plans.ranked[rank].push_back(best[rank % best.size()]);
  }
  return plans;
}

}  // namespace repro::halo
