#include "conv/halo/emulate.h"

#include <algorithm>
#include <utility>

#include "conv/halo/gradient_plan.h"
#include "conv/halo/stencil_plan.h"

namespace repro::halo {
namespace {

// NaN in both dtypes, so that a slot which was never staged spoils whatever reads it.
constexpr Slot kPoison{{0x7fff7fff, 0x7fff7fff, 0x7fff7fff, 0x7fff7fff}};

const CpuGrid kGrid{{1}};  // so small that a block takes several tiles

// One stage, with room after it in which a stray write shows.
class Stage {
 public:
  Stage(int slots, Slot fill) : size_(slots), slots_(slots + 4096, fill) {
    std::fill(slots_.begin() + size_, slots_.end(), kPoison);
  }

  // Runs stage(thread, slots) for a warpgroup.
  template <class Fill>
  void fill(int first, const Fill& stage) {
    for (int thread = 0; thread < kWarpgroup; ++thread) stage(thread, &slots_[first]);
    for (size_t i = size_; i < slots_.size(); ++i) {
      if (slots_[i].words[0] != kPoison.words[0])
        throw std::logic_error("a window was staged past its stage");
    }
  }

  // What TMA does, without the swizzle that wgmma undoes. It rounds to TF32 by itself.
  void copy_box(const Stencil& p, int first, const int (&corner)[kBoxRank]) {
    const Boxes& b = p.boxes;
    const int groups = p.source.window.groups;
    if (first % 8 || first + p.box_slots() / b.phases > p.window_slots)
      throw std::logic_error("a box is misaligned, or ends past its window");
    for (int i = 0; i < b.rows * b.row_slots * groups; ++i) {
      const int within[kBoxRank] = {i % groups * (p.chunk_channels / groups),
                                    i / groups % b.row_slots * b.phases, i / groups / b.row_slots};
      int64_t offset = 0;
      bool inside = true;
      for (int d = 0; d < kBoxRank; ++d) {
        const int64_t index = int64_t{corner[d]} + within[d];
        inside &= index >= 0 && index < b.size[d];
        offset += inside ? index * b.stride[d] : 0;
      }
      slots_[first + i] = inside ? *reinterpret_cast<const Slot*>(p.source.data + offset) : Slot{};
      for (uint32_t& word : slots_[first + i].words)
        word = p.source.window.format == Format::kTf32 ? round_to_tf32(word) : word;
    }
  }

  Slot* at(int slot) { return &slots_[slot]; }

  // Adds a product of 64 rows by `width` to sums[row][column]. See Tile and Engine in pipeline.cuh.
  template <class T, Format kFormat>
  void multiply(float* sums, int width, bool across, uint32_t a, uint32_t a_step, uint32_t b,
                uint32_t b_step) const {
    constexpr int kGroup = group_channels(kFormat);
    using Operand = std::conditional_t<std::is_same_v<T, Half>, Half, BFloat16>;
    const auto read = [&](uint32_t start, uint32_t step, int outer, int k) {
      const int row_slots = step >> 30 ? 16 >> (step >> 30) : 1;
      const int slot = (start & 0xffff) + outer / 8 * (step & 0x3fff) + k / kGroup * (start >> 16) +
                       (across ? k : outer) % 8 * row_slots;
      if (slot >= size_) throw std::logic_error("a product reads past its stage");
      const int element = (across ? outer : k) % kGroup;
      if (kFormat == Format::kTf32) return bit_cast<float>(slots_[slot].words[element] & 0xffffe000);
      return widen(Operand{static_cast<uint16_t>(slots_[slot].words[element / 2] >> element % 2 * 16)});
    };
    if (std::max<int>((a & 0xffff) + dense_slots(64), (b & 0xffff) + dense_slots(width)) > size_)
      throw std::logic_error("an operand starts too near the end of its stage");
    std::vector<float> right(width);
    for (int k = 0; k < 2 * kGroup; ++k) {
      for (int n = 0; n < width; ++n) right[n] = read(b, b_step, n, k);
      for (int m = 0; m < 64; ++m) {
        const float left = read(a, a_step, m, k);
        for (int n = 0; n < width; ++n) sums[m * width + n] += left * right[n];
      }
    }
  }

 private:
  int size_;
  std::vector<Slot> slots_;
};

// Where a thread's sum i lies in its warpgroup's product.
int product_index(int thread, int i, int width) {
  return (thread / 32 % 4 * 16 + thread % 32 / 4 + i / 2 % 2 * 8) * width + i / 4 * 8 + thread % 4 * 2 +
         i % 2;
}

template <class T, Format kFormat, class Sums>
void multiply_stage(const Stencil& p, const StencilWork& work, const Stage& stage,
                    std::vector<Sums>& threads) {
  constexpr int kWidth = Sums::kWidth;
  for (int half = 0; half < kStencilConsumers; ++half) {
    for (int j = 0; j < p.shape.products(); ++j) {
      std::vector<float> product(64 * kWidth);
      for_each_product<pieces_of(kFormat)>([&](int a, int b) {
        const int window = p.corner_slot(work, half) + a * p.source.window.piece_step;
        const int weights = p.window_slots + b * (p.weight_slots / pieces_of(kFormat));
        for (int step = 0; step < p.ends[2]; ++step) {
          if (step >= p.ends[0] && (step >= p.ends[1]) != j % 2) continue;
          stage.multiply<T, kFormat>(product.data(), kWidth, false, window + p.step_of(step, j), p.strips,
                                     weights + step * 2 * kWidth + (kWidth << 16), 8);
        }
      });
      for (int thread = half * kWarpgroup; thread < (half + 1) * kWarpgroup; ++thread) {
        for (int i = 0; i < kWidth / 2; ++i)
          threads[thread].sum[j][i] += product[product_index(thread, i, kWidth)];
      }
    }
  }
}

template <class T, Format kFormat, int kChannels, int kTiles, bool kRolling>
void run_stencil(const Stencil& p) {
  Stage stage(p.stage_slots(), p.source.window.groups == 1 ? Slot{} : kPoison);
  std::vector<StencilSums<T, kChannels, kTiles, kRolling>> threads(kStencilConsumers * kWarpgroup);
  const int count = static_cast<int>(threads.size());
  for (int index = 0; index < p.works; ++index) {
    const StencilWork work = p.work(p.in_order(index));
    for (int t = 0; t < count; ++t) threads[t].template start<0>(p, work, t);
    for (int i = 0; i < work.planes; ++i) {
      for (int chunk = 0; chunk < p.chunks_of(work, i); ++chunk) {
        if (!p.boxes.phases)
          stage.fill(0, [&](int thread, Slot* slots) {
            p.fill<T, kFormat, 32>(work, i, chunk, thread, slots, [] {});
          });
        p.for_each_box(work, i, chunk,
                       [&](int slot, const auto& corner) { stage.copy_box(p, slot, corner); });
        std::copy_n(p.weights + int64_t{p.weight_block(work, i, chunk)} * p.weight_slots, p.weight_slots,
                    stage.at(p.window_slots));
        multiply_stage<T, kFormat>(p, work, stage, threads);
      }
      for (int t = 0; t < count && kRolling; ++t) threads[t].finish_plane(p, work, i, t);
    }
    for (int t = 0; t < count && !kRolling; ++t) threads[t].store(p, work, work.first_plane, t);
  }
}

template <Tier kTier, class T, Format kFormat, size_t... kIndex>
void run_piece(const StencilPiece& piece, std::index_sequence<kIndex...>) {
  if (piece.repacked_bytes()) copy_cpu(piece.repacking);
  // Earlier pieces have used the same memory.
  std::fill_n(piece.packing.packed, pieces_of(kFormat) * int64_t{piece.packing.slots}, kPoison);
  for (int i = 0; i < piece.packing.blocks(); ++i) piece.packing.run<T, kFormat>(Block{i, nullptr});
  constexpr auto& kShapes = StencilShapes<kTier, kFormat>::kAll;
  void (*const kernels[])(const Stencil&) = {
      run_stencil<T, kFormat, kShapes[kIndex].channels, kShapes[kIndex].tiles, kShapes[kIndex].rolling>...};
  kernels[piece.kernel](piece.stencil);
}

// The sums of one work. With `again` they are of stand-ins, and it returns whether a tensor needed one.
template <class T, Format kFormat>
bool multiply_work(const Gradient& p, const GradientWork& work, bool again, Stage& stage,
                   std::vector<float>& sums) {
  bool found = false;
  sums.assign(p.part_size(), 0);
  for (int tile = work.first_tile; tile < work.end_tile; tile += p.lanes.value) {
    if (p.prestaged.pillars) {
      p.for_each_prestaged(work, tile, [&](const Slot* from, int first, int slots) {
        std::copy_n(from, slots, stage.at(first));
      });
    } else {
      p.for_each_window(work, tile, [&](const Window& window, const Placement& at, int first) {
        stage.fill(first, [&](int thread, Slot* slots) {
          halo::stage<kFormat, 48>(window, at, thread, slots, [] {});
        });
      });
    }
    for (int i = 0; again && i < p.stage_slots(); ++i)
      found |= memcmp(stage.at(i), &kPoison, sizeof(Slot)) && stand_in<T>(*stage.at(i));
    for (int warpgroup = 0; warpgroup < kGradientConsumers; ++warpgroup) {
      const int tap = p.tap_slot(work, warpgroup);
      for_each_product<pieces_of(kFormat)>([&](int a, int b) {
        for (int row = 0; row < p.row_steps && tap >= 0; ++row) {
          for (int column = 0; column < 16 * p.column_steps; column += 16) {
            stage.multiply<T, kFormat>(
                &sums[warpgroup * 64 * p.width], p.width, true,
                (p.apart[0] << 16) + a * p.y.window.piece_step + row * p.row_advance[0] + column,
                p.y.window.group_step,
                (p.apart[1] << 16) + b * p.x.window.piece_step + tap + row * p.row_advance[1] + column,
                p.x.window.group_step);
          }
        }
      });
    }
  }
  return found;
}

bool is_spoiled(const Gradient& p, const std::vector<float>& sums) {
  for (int i = 0; i < p.part_size(); ++i) {
    if (i / p.width % 64 < p.staged_rows && i % p.width < p.staged_columns && !std::isfinite(sums[i]))
      return true;
  }
  return false;
}

template <class T, Format kFormat>
void run_gradient(const Gradient& p, int blocks) {
  Stage stage(p.stage_slots(), kPoison);
  std::vector<float> sums;
  for (int block = 0; block < blocks && p.tiles; ++block) {
    bool spoiled = false;
    for (int index = block; index < p.works; index += blocks) {
      multiply_work<T, kFormat>(p, p.work(index), false, stage, sums);
      if (p.marks.data && is_spoiled(p, sums)) {
        spoiled = true;
        // On a GPU this would only be slow. Sums of float16 products cannot overflow.
        if (!multiply_work<T, kFormat>(p, p.work(index), true, stage, sums) && std::is_same_v<T, Half>)
          throw std::logic_error("a slot that was never staged spoils a sum");
      }
      float* part = p.part(index, 0);
      for (int i = 0; i < p.part_size(); ++i) part[i] = sums[i] + (p.prestaged.current.first ? part[i] : 0);
    }
    if (p.marks.data) p.marks.set(block, spoiled);
  }
  for (int lane = 0; lane < 32 * p.prestaged.next.count * p.prestaged.windows; ++lane)
    p.prestage<kFormat, 32>(lane / 32, lane % 32);
}

class Workspace {
 public:
  void* of(int64_t bytes) { return slots_.assign(bytes / sizeof(Slot) + 1, kPoison), slots_.data(); }

 private:
  std::vector<Slot> slots_;
};

bool emulate_gradient(const ConvParams& params, const Device& device, int64_t choice, int64_t slab_bytes) {
  if (plan_gradient(params, device).refusal) return false;
  const auto all = gradient_candidates(params, device, slab_bytes);
  const GradientPlan plan = choice ? all[choice % all.size()] : shortlist(all, 0).front();
  Workspace workspace;
  dispatch_format<Format::kTwoPieces>(params, [&](auto zero, auto format) {
    using T = decltype(zero);
    const int blocks = persistent_blocks(plan.gradient, device);
    const Gradient last =
        plan.for_each_launch(params, blocks, workspace.of(plan.workspace()),
                             [&](const Gradient& p) { run_gradient<T, format>(p, blocks); });
    nonfinite::add_to_parts(params, last, kGrid, false);
    const View& w = params.w;
    for (int64_t index = 0; index < w.size[0] * w.size[1] * w.size[2] * w.size[3] * w.size[4]; ++index) {
      int64_t offset;
      const float sum = last.reduce(static_cast<uint32_t>(index), 0, 1, w.stride, offset);
      static_cast<T*>(w.data)[offset] = round_to<T>(sum);
    }
  });
  return true;
}

template <Tier kTier>
bool emulate_stencil(const ConvParams& params, const Device& device, int64_t choice) {
  if (plan_stencil(params, device).refusal) return false;
  std::vector<StencilPiece> pieces;
  int64_t bytes = 0;
  for (const Lowered& lowered : lower(params)) {
    const auto all = stencil_candidates(lowered, device);
    StencilPiece piece = choice ? all[choice % all.size()] : shortlist(all, 0).front();
    balance_blocks(piece.stencil, device);
    pieces.push_back(piece);
    bytes = std::max(bytes, piece.workspace());
  }
  Workspace workspace;
  const nonfinite::Marks marks =
      run_pieces(pieces, params, workspace.of(bytes), [&](const StencilPiece& piece) {
        dispatch_format<Format::kTf32>(params, [&](auto zero, auto format) {
          run_piece<kTier, decltype(zero), format>(
              piece, std::make_index_sequence<std::size(StencilShapes<kTier, format>::kAll)>());
        });
      });
  nonfinite::add_to_results(params, marks, kGrid, false);
  return true;
}

}  // namespace

bool emulate(const ConvParams& params, const Device& device, int64_t choice) {
  // Small slabs, so that small tensors take several.
  if (params.pass == ConvPass::kGradWeight) return emulate_gradient(params, device, choice, 300'000);
  return (device.tier == Tier::kSm90 ? emulate_stencil<Tier::kSm90>
                                     : emulate_stencil<Tier::kSm80>)(params, device, choice);
}

}  // namespace repro::halo
