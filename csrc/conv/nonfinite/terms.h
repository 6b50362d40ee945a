// Adds the terms of a convolution that have an infinite or NaN factor: see nonfinite.h.
// Idea: such a term is +inf, -inf or NaN, so a sum of them is two bits: whether it has met +inf, and whether
//   -inf. NaN is both. A thread keeps those bits for 32 channels of one row in two words, and so adds 32
//   terms at once. Its block reads the factors 256 steps at a time, skips the finite ones, and stops when all
//   its sums are NaN.
// Bound: reading the factors once for every 256 rows, which takes a few times as long as the convolution.
#pragma once

#include <cmath>
#include <mutex>
#include <utility>

#include "conv/correlation.h"
#include "conv/halo/gradient.h"
#include "conv/nonfinite/nonfinite.h"

#ifdef __CUDACC__
#include "common/ptx_sm80.cuh"
#endif

namespace repro::nonfinite {

constexpr int kLines = kBlockThreads, kChannels = 32;  // of a tile, whose lines are rows or steps

// sums[row, channel] = the sum over steps of partner(row, step) * factors[step, channel], within a group.
// Of the rows and the steps, one are the positions of correlation.h and the other its terms. The `source` of
// their Points is the outer index itself: a sample, or a channel of the partner.
struct Product {
  Operand sums, factors;
  Source partner;  // its extents are multiplied by the divisors
  int64_t row_stride, step_stride, strides[3];
  Divisor divisors[3];        // of the coordinates; a term exists only if they leave no remainder
  int64_t least[3], most[3];  // of the steps' coordinates
  int64_t groups, channels, row_tiles, channel_tiles, splits, split_steps;

  REPRO_HD int64_t tiles() const { return groups * row_tiles * channel_tiles * splits; }
};

// The product whose partner is x, or else y. It sums into the weight's gradient, or else into the third
// tensor. Only the former is split along the steps, to fill `blocks`.
Product product_of(const ConvParams& params, bool partner_is_x, int64_t blocks);

// What a value is. Zero and NaN have both signs, since they make NaN of an infinity.
enum Kind : uint32_t { kPositive = 1, kNegative = 2, kNotFinite = 4 };

REPRO_HD uint32_t kind_of(float value) {
  return (value < 0 ? 0u : kPositive) | (value > 0 ? 0u : kNegative) |
         (fabsf(value) < INFINITY ? 0u : kNotFinite);
}

// The sums of a forward pass or an input gradient. Each belongs to one block.
template <class T>
struct Results {
  static constexpr int kProducts = 1;
  void* data;
  const void* bias;

  // Returns false, and leaves it, if the result is the opposite infinity: that may be a term too, or only a
  // finite sum that overflowed. With `complete`, the value stands for every term that is not finite.
  REPRO_HD bool add(int64_t offset, int64_t channel, float value, bool complete) const {
    T& result = static_cast<T*>(data)[offset];
    if (!std::isnan(value)) {
      const float rest = !complete ? widen(result) : bias ? widen(static_cast<const T*>(bias)[channel]) : 0;
      if (!complete && rest == -value) return false;
      value += rest;
    }
    result = round_to<T>(value);
    return true;
  }
};

// The sums of a weight gradient, still in float32. Blocks share them, and their order changes nothing.
struct Parts {
  static constexpr int kProducts = 2;
  halo::Gradient gradient;

  REPRO_HD bool add(int64_t offset, int64_t, float value, bool) const {
    float* part = gradient.first_part(gradient.element_at(static_cast<uint32_t>(offset)));
#ifdef __CUDA_ARCH__
    atomicAdd(part, value);
#else
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    *part += value;
#endif
    return true;
  }
};

template <class T, class Sums>
struct AddTerms {
  static constexpr const char* kName = "a convolution's infinite and NaN terms";
  static constexpr int kResident = 4;

  // A bit for each channel.
  struct Signs {
    uint32_t positive, negative;
  };

  struct Shared {
    Point rows[kLines], steps[kLines];
    uint32_t live[kLines];                 // of a row: its channels, or none if it has no terms
    Signs met[kLines];                     // of a row: the infinities among its terms
    uint8_t kinds[kLines][kChannels + 4];  // of the factors; padded against bank conflicts
    Signs signs[kLines];                   // of a step: its kinds again
    uint32_t not_finite[kLines];
  };

  Marks marks;
  int64_t blocks;
  Sums sums;
  Product products[Sums::kProducts];

  REPRO_HD void operator()(const Block& block) const {
#ifdef __CUDA_ARCH__
    if (std::is_same_v<Sums, Parts>) ptx::let_next_kernel_start();  // which adds up the parts
    ptx::wait_for_previous_kernel();
#endif
    if (!block.any_thread([&](int thread) { return marks.any(thread); })) return;
    Shared& shared = *reinterpret_cast<Shared*>(block.shared);
    REPRO_NO_UNROLL
    for (const Product& p : products) {
      for (int64_t index = block.index; index < p.tiles(); index += blocks) {
        const Tile tile(p, index);
        block.threads_then_sync([&](int thread) { start_row(p, tile, shared, thread); });
        // A second round also looks for infinite partners of finite factors.
        for (bool complete = false;; complete = true) {
          add_steps(block, p, tile, shared, complete);
          if (!block.any_thread([&](int thread) { return !store(p, tile, shared, thread, complete); })) break;
        }
      }
    }
  }

 private:
  struct Tile {
    int64_t group, first_channel, first_row, first_step;
    int channels;

    REPRO_HD Tile(const Product& p, int64_t index) {
      first_channel = index % p.channel_tiles * kChannels;
      index /= p.channel_tiles;
      first_row = index % p.row_tiles * kLines;
      index /= p.row_tiles;
      group = index % p.groups;
      first_step = index / p.groups * p.split_steps;
      channels = static_cast<int>(lesser<int64_t>(p.channels - first_channel, kChannels));
    }
  };

  // The i-th of a thread's elements of a tile. Neighbouring threads take neighbours in memory.
  struct Cell {
    int line, channel;

    REPRO_HD Cell(const Operand& operand, int thread, int i)
        : line(operand.channel_stride == 1 ? (i * kLines + thread) / kChannels : thread),
          channel(operand.channel_stride == 1 ? thread % kChannels : i) {}
  };

  static REPRO_HD void start_row(const Product& p, const Tile& tile, Shared& shared, int row) {
    bool live = tile.first_row + row < p.sums.axis.count();
    const Point point = shared.rows[row] = p.sums.axis[live ? tile.first_row + row : 0];
    REPRO_UNROLL
    for (int d = 0; d < 3; ++d)
      live &= point.coordinate[d] + p.most[d] >= 0 && point.coordinate[d] + p.least[d] < p.partner.extent[d];
    shared.live[row] = live ? ~0u >> (kChannels - tile.channels) : 0;
    shared.met[row] = {};
  }

  // Ends with a barrier.
  static REPRO_HD void add_steps(const Block& block, const Product& p, const Tile& tile, Shared& shared,
                                 bool complete) {
    const int64_t end = lesser(tile.first_step + p.split_steps, p.factors.axis.count());
    for (int64_t first = tile.first_step; first < end; first += kLines) {
      const int steps = static_cast<int>(lesser<int64_t>(end - first, kLines));
      block.threads_then_sync([&](int step) {
        if (step < steps) shared.steps[step] = p.factors.axis[first + step];
      });
      const bool found = block.any_thread([&](int thread) { return read(p, tile, shared, steps, thread); });
      if (!found && !complete) continue;
      block.threads_then_sync([&](int step) { gather_kinds(shared, step); });
      if (!block.any_thread([&](int row) { return add_to_row(p, tile, shared, steps, row, complete); }))
        break;
    }
  }

  // Notes the kinds of a thread's factors, and returns whether one is not finite.
  static REPRO_HD bool read(const Product& p, const Tile& tile, Shared& shared, int steps, int thread) {
    constexpr int kInFlight = 8;
    const T* factors = p.factors.channel<const T>(tile.group, tile.first_channel);
    uint32_t all = 0;
    REPRO_NO_UNROLL
    for (int first = 0; first < kChannels; first += kInFlight) {
      T values[kInFlight];
      REPRO_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        // Past the tile's edge it reads the last element again, which no row will want.
        const Cell cell(p.factors, thread, first + i);
        values[i] = factors[shared.steps[lesser(cell.line, steps - 1)].offset +
                            lesser(cell.channel, tile.channels - 1) * p.factors.channel_stride];
      }
      REPRO_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Cell cell(p.factors, thread, first + i);
        all |= shared.kinds[cell.line][cell.channel] = kind_of(widen(values[i]));
      }
    }
    return all & kNotFinite;
  }

  static REPRO_HD void gather_kinds(Shared& shared, int step) {
    Signs signs{};
    uint32_t not_finite = 0;
    REPRO_UNROLL
    for (int channel = 0; channel < kChannels; ++channel) {
      const uint32_t kind = shared.kinds[step][channel], bit = 1u << channel;
      signs.positive |= kind & kPositive ? bit : 0;
      signs.negative |= kind & kNegative ? bit : 0;
      not_finite |= kind & kNotFinite ? bit : 0;
    }
    shared.signs[step] = signs, shared.not_finite[step] = not_finite;
  }

  // The kind of the partner, or 0 if this term does not exist.
  static REPRO_HD uint32_t partner_kind(const Product& p, int64_t group, const Point& row,
                                        const Point& step) {
    if (!p.partner.holds(row, step)) return 0;
    int64_t offset = group * p.partner.group_stride + row.source * p.row_stride + step.source * p.step_stride;
    REPRO_UNROLL
    for (int d = 0; d < 3; ++d) {
      Division<int64_t> at{row.coordinate[d] + step.coordinate[d], 0};
      if (p.divisors[d].value > 1) at = p.divisors[d].divide(at.quotient);
      if (at.remainder) return 0;
      offset += at.quotient * p.strides[d];
    }
    return kind_of(widen(static_cast<const T*>(p.partner.data)[offset]));
  }

  // Returns whether the row still has a sum that is not NaN.
  static REPRO_HD bool add_to_row(const Product& p, const Tile& tile, Shared& shared, int steps, int row,
                                  bool complete) {
    const Point point = shared.rows[row];
    const uint32_t live = shared.live[row];
    Signs met = shared.met[row];
    const auto open = [&] { return live & ~(met.positive & met.negative); };
    REPRO_NO_UNROLL
    for (int step = 0; step < steps && open(); ++step) {
      if (!complete && !(shared.not_finite[step] & open())) continue;
      const uint32_t kind = partner_kind(p, tile.group, point, shared.steps[step]);
      const uint32_t reached = kind & kNotFinite ? live : live & shared.not_finite[step];
      const Signs signs{shared.signs[step].positive & reached, shared.signs[step].negative & reached};
      if (kind & kPositive) met.positive |= signs.positive, met.negative |= signs.negative;
      if (kind & kNegative) met.positive |= signs.negative, met.negative |= signs.positive;
    }
    shared.met[row] = met;
    return open();
  }

  // Returns false if a sum wants the second round.
  REPRO_HD bool store(const Product& p, const Tile& tile, const Shared& shared, int thread,
                      bool complete) const {
    bool done = true;
    REPRO_NO_UNROLL
    for (int i = 0; i < kChannels; ++i) {
      const Cell cell(p.sums, thread, i);
      const bool positive = shared.met[cell.line].positive >> cell.channel & 1,
                 negative = shared.met[cell.line].negative >> cell.channel & 1;
      if (!positive && !negative) continue;
      const int64_t channel = tile.first_channel + cell.channel;
      done &= sums.add(p.sums.offset(tile.group, channel) + shared.rows[cell.line].offset,
                       tile.group * p.channels + channel,
                       !negative   ? INFINITY
                       : !positive ? -INFINITY
                                   : NAN,
                       complete);
    }
    return done;
  }
};

template <class T, class Sums, class AnyGrid>
void launch_terms(const ConvParams& params, Marks marks, const Sums& sums, const AnyGrid& grid,
                  bool overlapped) {
  using Kernel = AddTerms<T, Sums>;
  const int64_t resident = Kernel::kResident * grid.multiprocessors;
  Kernel kernel{marks, 0, sums};
  for (int i = 0; i < Sums::kProducts; ++i) {
    kernel.products[i] = product_of(params, i == 0 && params.pass != ConvPass::kGradInput, resident);
    kernel.blocks = lesser(greater(kernel.blocks, kernel.products[i].tiles()), resident);
  }
  launch(grid, kernel, kernel.blocks, sizeof(typename Kernel::Shared), overlapped);
}

template <class AnyGrid>
void add_to_results(const ConvParams& params, Marks marks, const AnyGrid& grid, bool overlapped) {
  if (!marks.data) return;
  void* written = (params.pass == ConvPass::kForward ? params.y : params.x).data;
  dispatch(params.dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) <= 4)
      launch_terms<T>(params, marks, Results<T>{written, params.bias}, grid, overlapped);
  });
}

template <class AnyGrid>
void add_to_parts(const ConvParams& params, const halo::Gradient& gradient, const AnyGrid& grid,
                  bool overlapped) {
  if (!gradient.marks.data) return;
  // With these strides, an offset in the weight is an index for Gradient::element_at().
  ConvParams dense = params;
  int64_t stride = 1;
  for (const int d : {1, 4, 3, 2, 0}) dense.w.stride[d] = std::exchange(stride, stride * dense.w.size[d]);
  dispatch(params.dtype, [&](auto zero) {
    if constexpr (sizeof(zero) <= 4)
      launch_terms<decltype(zero)>(dense, gradient.marks, Parts{gradient}, grid, overlapped);
  });
}

}  // namespace repro::nonfinite
