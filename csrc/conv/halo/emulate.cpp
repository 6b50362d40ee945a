#include "conv/halo/emulate.h"

#include <algorithm>
#include <utility>

#include "conv/halo/gradient_plan.h"
#include "conv/halo/stencil_plan.h"

namespace repro::halo {
namespace {

// NaN in both dtypes, so that a slot which was never staged spoils whatever reads it.
constexpr Slot kPoison{{0x7fff7fff, 0x7fff7fff, 0x7fff7fff, 0x7fff7fff}};

// One stage, with room after it in which a stray write shows.
class Stage {
 public:
  Stage(int slots, Slot fill) : size_(slots), slots_(slots + 4096, fill) {
    std::fill(slots_.begin() + size_, slots_.end(), kPoison);
  }

  void copy(const Window& window, const Placement& at, int first) {
    for (int thread = 0; thread < kWarpgroup; ++thread) stage<48>(window, at, thread, &slots_[first], [] {});
    for (size_t i = size_; i < slots_.size(); ++i) {
      if (slots_[i].word[0] != kPoison.word[0]) throw std::logic_error("a window was staged past its stage");
    }
  }

  // What TMA does, without the swizzle that wgmma undoes.
  void copy_box(const Stencil& p, int first, const int (&corner)[kBoxRank]) {
    const Boxes& b = p.boxes;
    const int groups = p.source.window.groups;
    if (first % 8 || first + p.box_slots() / b.phases > p.window_slots)
      throw std::logic_error("a box is misaligned, or ends past its window");
    for (int i = 0; i < b.rows * b.row_slots * groups; ++i) {
      const int within[kBoxRank] = {i % groups * 8, i / groups % b.row_slots * b.phases,
                                    i / groups / b.row_slots};
      int64_t offset = 0;
      bool inside = true;
      for (int d = 0; d < kBoxRank; ++d) {
        const int64_t index = int64_t{corner[d]} + within[d];
        inside &= index >= 0 && index < b.size[d];
        offset += inside ? index * b.stride[d] : 0;
      }
      slots_[first + i] = inside ? *reinterpret_cast<const Slot*>(p.source.data + offset) : Slot{};
    }
  }

  Slot* at(int slot) { return &slots_[slot]; }

  // Adds a product of 64 x width x 16 to sums[row][column]. See Tile and Engine in pipeline.cuh.
  template <class T>
  void multiply(float* sums, int width, bool across, uint32_t a, uint32_t a_step, uint32_t b,
                uint32_t b_step) const {
    const auto read = [&](uint32_t start, uint32_t step, int outer, int k) {
      const int row_slots = step >> 30 ? 16 >> (step >> 30) : 1;
      const int slot = (start & 0xffff) + outer / 8 * (step & 0x3fff) + k / 8 * (start >> 16) +
                       (across ? k : outer) % 8 * row_slots;
      if (slot >= size_) throw std::logic_error("a product reads past its stage");
      const int element = (across ? outer : k) % 8;
      return widen(T{static_cast<uint16_t>(slots_[slot].word[element / 2] >> element % 2 * 16)});
    };
    if (std::max<int>((a & 0xffff) + dense_slots(64), (b & 0xffff) + dense_slots(width)) > size_)
      throw std::logic_error("an operand starts too near the end of its stage");
    std::vector<float> right(width);
    for (int k = 0; k < 16; ++k) {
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

template <class T, class Sums>
void multiply_stage(const Stencil& p, const StencilWork& work, const Stage& stage,
                    std::vector<Sums>& threads) {
  constexpr int kWidth = Sums::kWidth;
  for (int half = 0; half < kStencilConsumers; ++half) {
    for (int j = 0; j < p.shape.tiles; ++j) {
      std::vector<float> product(64 * kWidth);
      for (int step = 0; step < p.ends[2]; ++step) {
        if (step >= p.ends[0] && (step >= p.ends[1]) != j % 2) continue;
        stage.multiply<T>(product.data(), kWidth, false, p.corner_slot(work, half) + p.steps[step][j],
                          p.strips, p.window_slots + step * 2 * kWidth + (kWidth << 16), 8);
      }
      for (int thread = half * kWarpgroup; thread < (half + 1) * kWarpgroup; ++thread) {
        for (int i = 0; i < kWidth / 2; ++i)
          threads[thread].sum[j][i] += product[product_index(thread, i, kWidth)];
      }
    }
  }
}

template <class T, int kChannels, int kTiles, bool kRolling>
void run_stencil(const Stencil& p) {
  Stage stage(p.stage_slots(), p.source.window.groups == 1 ? Slot{} : kPoison);
  std::vector<StencilSums<T, kChannels, kTiles, kRolling>> threads(kStencilConsumers * kWarpgroup);
  const int count = static_cast<int>(threads.size());
  for (int index = 0; index < p.works; ++index) {
    const StencilWork work = p.work(p.in_order(index));
    for (int t = 0; t < count; ++t) threads[t].template start<0>(p, work, t);
    for (int i = 0; i < work.planes; ++i) {
      for (int chunk = 0; chunk < p.chunks_of(work, i); ++chunk) {
        if (!p.boxes.phases) stage.copy(p.source.window, p.place(work, i, chunk), 0);
        p.for_each_box(work, i, chunk,
                       [&](int slot, const auto& corner) { stage.copy_box(p, slot, corner); });
        std::copy_n(p.weights + int64_t{p.weight_block(work, i, chunk)} * p.weight_slots, p.weight_slots,
                    stage.at(p.window_slots));
        multiply_stage<T>(p, work, stage, threads);
      }
      for (int t = 0; t < count && kRolling; ++t) threads[t].finish_plane(p, work, i, t);
    }
    for (int t = 0; t < count && !kRolling; ++t) threads[t].store(p, work, work.first_plane, t);
  }
}

template <class T, size_t... kIndex>
void run_piece(const StencilPiece& piece, std::index_sequence<kIndex...>) {
  for (int i = 0; i < std::max(piece.packing.slots, piece.packing.biases); ++i) piece.packing.pack<T>(i);
  constexpr auto& kShapes = StencilShapes<Tier::kSm90>::kAll;  // which include the other tier's
  const StencilShape shape = piece.stencil.shape;
  const auto run_if = [&](StencilShape other, void (*run)(const Stencil&)) {
    if (shape.channels == other.channels && shape.tiles == other.tiles && shape.rolling == other.rolling)
      run(piece.stencil);
  };
  (run_if(kShapes[kIndex],
          run_stencil<T, kShapes[kIndex].channels, kShapes[kIndex].tiles, kShapes[kIndex].rolling>),
   ...);
}

template <class T>
void run_gradient(const Gradient& p, const View& w) {
  Stage stage(p.stage_slots(), kPoison);
  for (int index = 0; index < p.works; ++index) {
    const GradientWork work = p.work(index);
    float* sums = p.part(index, 0);
    std::fill_n(sums, p.part_size(), 0.f);
    for (int tile = work.first_tile; tile < work.end_tile; tile += p.lanes.value) {
      p.for_each_window(work, tile, [&](const Window& window, const Placement& at, int slot) {
        stage.copy(window, at, slot);
      });
      for (int warpgroup = 0; warpgroup < kGradientConsumers; ++warpgroup) {
        const int tap = p.tap_slot(work, warpgroup);
        for (int row = 0; row < p.row_steps && tap >= 0; ++row) {
          for (int column = 0; column < 16 * p.column_steps; column += 16) {
            stage.multiply<T>(sums + warpgroup * 64 * p.width, p.width, true,
                              (p.apart[0] << 16) + row * p.row_advance[0] + column, p.y.window.group_step,
                              (p.apart[1] << 16) + tap + row * p.row_advance[1] + column,
                              p.x.window.group_step);
          }
        }
      }
    }
  }
  for (int64_t index = 0; index < w.size[0] * w.size[1] * w.size[2] * w.size[3] * w.size[4]; ++index) {
    int64_t offset;
    const float sum = p.reduce(static_cast<uint32_t>(index), 0, 1, w.stride, offset);
    static_cast<T*>(w.data)[offset] = round_to<T>(sum);
  }
}

template <class T>
bool emulate_as(const ConvParams& params, const Device& device, int64_t choice) {
  std::vector<Slot> workspace;
  const auto scratch = [&](int64_t bytes) {
    workspace.assign(bytes / sizeof(Slot) + 1, kPoison);
    return workspace.data();
  };
  if (params.pass == ConvPass::kGradWeight) {
    if (plan_gradient(params, device).fit.refusal) return false;
    const auto all = gradient_candidates(params, device);
    const GradientPlan& plan = all[choice % all.size()];
    run_gradient<T>(plan.bind(params, scratch(plan.fit.workspace)).gradient, params.w);
    return true;
  }
  if (plan_stencil(params, device).fit.refusal) return false;
  for (const Lowered& lowered : lower(params)) {
    const auto all = stencil_candidates(lowered, device);
    const StencilPiece& piece = all[choice % all.size()];
    run_piece<T>(piece.bind(params, scratch(piece.workspace())),
                 std::make_index_sequence<std::size(StencilShapes<Tier::kSm90>::kAll)>());
  }
  return true;
}

}  // namespace

bool emulate(const ConvParams& params, const Device& device, int64_t choice) {
  return (params.dtype == DType::kF16 ? emulate_as<Half> : emulate_as<BFloat16>)(params, device, choice);
}

}  // namespace repro::halo
