// Idea: a block takes a few whole lines, and reads them once for each statistic and once for the result. Only
// the first of those reads goes to memory, since the lines stay in the caches. Tiling: a team of `lanes`
// threads shares a line. If lines are not contiguous, the threads of `columns` neighbouring teams alternate,
// so that they read side by side. Bound: memory, at one read of each input and one write.
#pragma once

#include <cmath>

#include "common/chunks.h"
#include "lines/lines.h"

namespace repro {

// What one access holds: a value, a chunk of one line, or one value each of a chunk of lines.
enum class LineAccess { kValue, kAlong, kAcross };

template <class T, LineAccess kAccess, bool kBackward>
struct LineKernel : LineParams {
  static constexpr const char* kName = "a norm or softmax of lines";
  static constexpr int kResident = kAccess == LineAccess::kAcross || kBackward ? 2 : 4,
                       kInFlight = kBackward ? 2 : 4;
  static constexpr int kCount = kAccess == LineAccess::kValue ? 1 : kPerChunk<T>;
  static constexpr int kLines = kAccess == LineAccess::kAcross ? kCount : 1;  // of a thread
  using Shared = float[2][kLines][kBlockThreads];
  using Vector = Array<float, kCount>;
  using PerLine = Array<float, kLines>;

  int column_bits, lane_bits;
  Divisor widths;  // teams that cover `inner`
  int64_t teams;

  REPRO_HD void operator()(const Block& block) const {
    Shared& shared = *reinterpret_cast<Shared*>(block.shared);
    const auto for_members = [&](const auto& body) {
      block.threads_then_sync([&](int thread) {
        if (const Member me = member(block.index, thread); me.active) body(me, thread);
      });
    };
    if constexpr (kBackward) {
      for_members([&](const Member& me, int thread) { add_gradients(me, shared, thread); });
      fold(block, shared, 0, 2, false);
      for_members([&](const Member& me, int) { write_gradient(me, shared); });
    } else {
      if (is_centred()) {
        for_members([&](const Member& me, int thread) { find_centre(me, shared, thread); });
        fold(block, shared, 0, 1, is_softmax());
      }
      for_members([&](const Member& me, int thread) { find_spread(me, shared, thread); });
      fold(block, shared, 1, 2, false);
      for_members([&](const Member& me, int) { write_result(me, shared); });
    }
  }

 private:
  struct Member {
    bool active;
    int lane, leader;      // the leader is the thread of its team's first lane
    int64_t line, origin;  // its first line, and where that starts
  };

  REPRO_HD bool is_softmax() const { return kind <= LineKind::kLogSoftmax; }
  REPRO_HD bool is_centred() const { return kind <= LineKind::kLayerNorm; }

  REPRO_HD static float exponential(float value) {
#ifdef __CUDA_ARCH__
    if (sizeof(T) == 2) return __expf(value);
#endif
    return expf(value);
  }

  REPRO_HD Member member(int64_t block, int thread) const {
    const int column = thread & ((1 << column_bits) - 1),
              lane = thread >> column_bits & ((1 << lane_bits) - 1);
    const int64_t team =
        block * (kBlockThreads >> lane_bits) + (thread >> (column_bits + lane_bits) << column_bits) + column;
    const auto at = widths.divide(team);
    return {team < teams, lane, thread - (lane << column_bits), team * kLines,
            at.quotient * length * inner + at.remainder * kLines};
  }

  REPRO_HD static Chunk load(const void* data, int64_t offset) {
    const T* from = static_cast<const T*>(data) + offset;
    return kCount > 1 ? load_chunk(from) : load_elements<T, 1>(from, 0, 1);
  }

  REPRO_HD static Vector widened(const Chunk& chunk) {
    const Values<T> all = unpack<T>(chunk);
    Vector values;
    each([&](int j, int) { values[j] = all[j]; });
    return values;
  }

  REPRO_HD void store(int64_t offset, const Vector& values) const {
    if constexpr (kCount > 1) {
      store_chunk(static_cast<T*>(out) + offset, pack<T>(values));
    } else {
      static_cast<T*>(out)[offset] = round_to<T>(values[0]);
    }
  }

  // Calls body(element, its line) for the elements of an access.
  template <class Body>
  REPRO_HD static void each(const Body& body) {
    REPRO_UNROLL
    for (int j = 0; j < kCount; ++j) body(j, j % kLines);
  }

  // Calls body(place in the line, x, grad) for each of a thread's accesses.
  template <class Body>
  REPRO_HD void walk(const Member& me, const Body& body) const {
    const int width = kCount / kLines, step = width << lane_bits, end = static_cast<int>(length);
    REPRO_NO_UNROLL
    for (int first = me.lane * width; first < end; first += kInFlight * step) {
      Chunk xs[kInFlight], grads[kInFlight] = {};
      REPRO_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        // Past the end it reads the last place again, so that no branch parts the loads.
        const int64_t offset = me.origin + lesser(first + i * step, end - width) * inner;
        xs[i] = load(x, offset);
        if (kBackward) grads[i] = load(grad, offset);
      }
      REPRO_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (i == 0 || first + i * step < end) body(first + i * step, widened(xs[i]), widened(grads[i]));
      }
    }
  }

  REPRO_HD Vector weighted(int at, Vector values) const {
    if (kAccess == LineAccess::kAcross || !weight) return values;
    const Vector weights = widened(load(weight, at));
    each([&](int j, int) { values[j] *= weights[j]; });
    return values;
  }

  // Leaves each team's sum, or its largest value, with its leader: for the statistics from `first` to `end`.
  REPRO_HD void fold(const Block& block, Shared& shared, int first, int end, bool largest) const {
    for (int bits = lane_bits; bits > 0; bits -= 4) {
      const int kept = 1 << greater(bits - 4, 0), team_bits = 8 - lane_bits,
                count = (end - first) * kLines * kept << team_bits;
      block.threads_then_sync([&](int thread) {
        REPRO_NO_UNROLL
        for (int i = thread; i < count; i += kBlockThreads) {
          const int place_bits = column_bits + greater(bits - 4, 0);
          const int offset = (i >> place_bits << (column_bits + lane_bits)) + (i & ((1 << place_bits) - 1));
          float* values = reinterpret_cast<float*>(shared[first]) + offset;
          float result = values[0];
          for (int k = kept; k < 1 << bits; k += kept)
            result = largest ? fmaxf(result, values[k << column_bits]) : result + values[k << column_bits];
          values[0] = result;
        }
      });
    }
  }

  REPRO_HD static void put(Shared& shared, int statistic, int thread, const PerLine& values) {
    REPRO_UNROLL
    for (int i = 0; i < kLines; ++i) shared[statistic][i][thread] = values[i];
  }

  template <class Function>
  REPRO_HD static PerLine per_line(const Function& function) {
    PerLine values;
    REPRO_UNROLL
    for (int i = 0; i < kLines; ++i) values[i] = function(i);
    return values;
  }

  // What is taken from each value: the largest one, the mean, or nothing.
  REPRO_HD PerLine centres(const Member& me, const Shared& shared) const {
    return per_line([&](int i) {
      return !is_centred() ? 0 : shared[0][i][me.leader] / (is_softmax() ? 1 : static_cast<int>(length));
    });
  }

  REPRO_HD void find_centre(const Member& me, Shared& shared, int thread) const {
    PerLine found = per_line([&](int) { return is_softmax() ? -INFINITY : 0; });
    walk(me, [&](int, const Vector& xs, const Vector&) {
      each([&](int j, int i) { found[i] = is_softmax() ? fmaxf(found[i], xs[j]) : found[i] + xs[j]; });
    });
    put(shared, 0, thread, found);
  }

  REPRO_HD void find_spread(const Member& me, Shared& shared, int thread) const {
    const PerLine centre = centres(me, shared);
    PerLine sums{};
    walk(me, [&](int, const Vector& xs, const Vector&) {
      is_softmax() ? each([&](int j, int i) { sums[i] += exponential(xs[j] - centre[i]); })
                   : each([&](int j, int i) { sums[i] += (xs[j] - centre[i]) * (xs[j] - centre[i]); });
    });
    put(shared, 1, thread, sums);
  }

  REPRO_HD void write_result(const Member& me, const Shared& shared) const {
    const PerLine centre = centres(me, shared);
    const PerLine factor = per_line([&](int i) {
      const float sum = shared[1][i][me.leader];
      if (is_softmax()) return kind == LineKind::kSoftmax ? 1 / sum : logf(sum);
      const float rstd = 1 / sqrtf(sum / static_cast<int>(length) + eps);
      if (me.lane == 0 && mean) mean[me.line + i] = centre[i];
      if (me.lane == 0 && scale) scale[me.line + i] = rstd;
      return rstd;
    });
    walk(me, [&](int at, Vector values, const Vector&) {
      if (kind == LineKind::kSoftmax) {
        each([&](int j, int i) { values[j] = exponential(values[j] - centre[i]) * factor[i]; });
      } else if (kind == LineKind::kLogSoftmax) {
        each([&](int j, int i) { values[j] = values[j] - centre[i] - factor[i]; });
      } else {
        each([&](int j, int i) { values[j] = (values[j] - centre[i]) * factor[i]; });
        values = weighted(at, values);
        if (kAccess != LineAccess::kAcross && bias) {
          const Vector biases = widened(load(bias, at));
          each([&](int j, int) { values[j] += biases[j]; });
        }
      }
      store(me.origin + at * inner, values);
    });
  }

  // Calls body(place, the forward result before its weight, the gradient of that, the factors).
  template <class Body>
  REPRO_HD void walk_back(const Member& me, const Body& body) const {
    const PerLine centre = per_line([&](int i) { return mean ? mean[me.line + i] : 0; });
    const PerLine factor = per_line([&](int i) { return scale ? scale[me.line + i] : 1; });
    walk(me, [&](int at, Vector values, const Vector& grads) {
      kind == LineKind::kLogSoftmax
          ? each([&](int j, int) { values[j] = exponential(values[j]); })
          : each([&](int j, int i) { values[j] = (values[j] - centre[i]) * factor[i]; });
      body(at, values, weighted(at, grads), factor);
    });
  }

  REPRO_HD void add_gradients(const Member& me, Shared& shared, int thread) const {
    PerLine sums{}, products{};
    walk_back(me, [&](int, const Vector& ys, const Vector& grads, const PerLine&) {
      each([&](int j, int i) { sums[i] += grads[j], products[i] += grads[j] * ys[j]; });
    });
    put(shared, 0, thread, sums);
    put(shared, 1, thread, products);
  }

  // All but softmax are (grad - offset - y * slope) * factor.
  REPRO_HD void write_gradient(const Member& me, const Shared& shared) const {
    const float count =
        kind == LineKind::kLayerNorm || kind == LineKind::kRmsNorm ? static_cast<int>(length) : 1;
    const PerLine offset =
        per_line([&](int i) { return kind == LineKind::kLayerNorm ? shared[0][i][me.leader] / count : 0; });
    const PerLine slope =
        per_line([&](int i) { return shared[kind != LineKind::kLogSoftmax][i][me.leader] / count; });
    walk_back(me, [&](int at, const Vector& ys, Vector grads, const PerLine& factor) {
      kind == LineKind::kSoftmax
          ? each([&](int j, int i) { grads[j] = ys[j] * (grads[j] - slope[i]); })
          : each([&](int j, int i) { grads[j] = (grads[j] - offset[i] - ys[j] * slope[i]) * factor[i]; });
      store(me.origin + at * inner, grads);
    });
  }
};

template <class T, LineAccess kAccess, bool kBackward, class AnyGrid>
void launch_lines(const LineParams& p, const AnyGrid& grid) {
  using Kernel = LineKernel<T, kAccess, kBackward>;
  const int64_t width = p.inner / Kernel::kLines, accesses = p.length * Kernel::kLines / Kernel::kCount;
  // Teams read 256 bytes side by side where they can, and whole sectors in any case. A thread makes up to 8
  // accesses.
  int column_bits = 0, lane_bits = 0;
  while (column_bits < (Kernel::kLines > 1 ? 4 : 6) && 1 << column_bits < width) ++column_bits;
  while (column_bits + lane_bits < 8 &&
         (8 << lane_bits < accesses ||
          (column_bits + lane_bits < (Kernel::kCount > 1 ? 1 : 3) && 1 << lane_bits < accesses)))
    ++lane_bits;
  if (width > 1 << column_bits) column_bits = 8 - lane_bits;
  const int64_t teams = p.outer * width;
  launch(grid, Kernel{p, column_bits, lane_bits, Divisor(width), teams},
         ceil_div(teams, kBlockThreads >> lane_bits), sizeof(typename Kernel::Shared));
}

template <class AnyGrid>
void run_lines(const LineParams& p, const AnyGrid& grid) {
  dispatch(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) < 8) {
      bool chunks = (p.inner > 1 ? p.inner : p.length) % kPerChunk<T> == 0;
      for (const void* data : {p.x, p.grad, static_cast<const void*>(p.out), p.weight, p.bias})
        chunks &= !misalignment(data);
      const auto run = [&](auto backward) {
        if (!chunks) return launch_lines<T, LineAccess::kValue, backward>(p, grid);
        p.inner > 1 ? launch_lines<T, LineAccess::kAcross, backward>(p, grid)
                    : launch_lines<T, LineAccess::kAlong, backward>(p, grid);
      };
      p.grad ? run(std::true_type{}) : run(std::false_type{});
    }
  });
}

}  // namespace repro
