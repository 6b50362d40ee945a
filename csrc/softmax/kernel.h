// Idea: a block keeps one row of scores in shared memory, so it reads them once for their maximum and their
//   exponentials. The weights stay unscaled, at most 1, so that float16 holds small ones too.
// Bound: memory, at 6 bytes for a score.
#pragma once

#include <cmath>

#include "common/chunks.h"
#include "softmax/softmax.h"

namespace repro {

template <class T>
struct Softmax : SoftmaxParams {
  static constexpr const char* kName = "softmax";
  static constexpr int kResident = 4, kGroup = 8, kGroups = kMaxSoftmaxColumns / kGroup / kBlockThreads;
  static constexpr int kTeams = 16;

  struct Shared {
    Chunk scores[kGroups][2][kBlockThreads];  // a thread reads back only what it wrote
    float of_thread[kBlockThreads], of_team[kTeams], earlier_peak;
  };

  REPRO_HD void operator()(const Block& block) const {
    Shared& shared = *reinterpret_cast<Shared*>(block.shared);
    const int64_t row = block.index;
    const auto reduce_teams = [&](const auto& combine) {
      block.threads_then_sync([&](int thread) {
        if (thread < kTeams) shared.of_team[thread] = fold(shared.of_thread + thread, kTeams, combine);
      });
    };
    const auto largest = [](float a, float b) { return fmaxf(a, b); };
    const auto add = [](float a, float b) { return a + b; };
    block.threads_then_sync([&](int thread) { shared.of_thread[thread] = load(shared, row, thread); });
    reduce_teams(largest);
    block.threads_then_sync([&](int thread) {
      const float peak = fold(shared.of_team, 1, largest);
      const float top = peak == -INFINITY ? 0 : peak;  // a row that is all masked so far has weights of 0
      const float decay = exponential(shared.earlier_peak - top);
      shared.of_thread[thread] = store(shared, row, thread, top) + (thread == 0 ? totals[row] * decay : 0);
      if (thread == 0) peaks[row] = peak;
      if (decay == 1) return;
      REPRO_NO_UNROLL
      for (int64_t i = thread; i < width; i += kBlockThreads) sums[row * width + i] *= decay;
    });
    reduce_teams(add);
    block.threads([&](int thread) {
      if (thread == 0) totals[row] = fold(shared.of_team, 1, add);
    });
  }

 private:
  REPRO_HD static float exponential(float value) {
#ifdef __CUDA_ARCH__
    return __expf(value);
#else
    return expf(value);
#endif
  }

  template <class Combine>
  REPRO_HD static float fold(const float* values, int stride, const Combine& combine) {
    static_assert(kTeams * kTeams == kBlockThreads);
    float result = values[0];
    REPRO_UNROLL
    for (int i = 1; i < kTeams; ++i) result = combine(result, values[i * stride]);
    return result;
  }

  // Returns the largest of this thread's scores.
  REPRO_HD float load(Shared& shared, int64_t row, int thread) const {
    Chunk halves[kGroups][2], masks[kGroups] = {};
    float peak = thread == 0 ? peaks[row] : -INFINITY;
    REPRO_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      // A thread past the row's end reads its last group again, so that no branch parts the loads.
      const int column = lesser((i * kBlockThreads + thread) * kGroup, (columns - 1) & -kGroup);
      const float* from = scores + row * pitch + column;
      halves[i][0] = load_chunk(from), halves[i][1] = load_chunk(from + kGroup / 2);
      if (!mask) continue;
      const T* addends = static_cast<const T*>(mask) + row * mask_pitch + column;
      masks[i] =
          column + kGroup <= columns ? load_chunk(addends) : load_elements(addends, 0, columns - column);
    }
    if (thread == 0) shared.earlier_peak = peak;
    REPRO_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      const int left = columns - (i * kBlockThreads + thread) * kGroup;
      const Values<T> addends = unpack<T>(masks[i]);
      REPRO_UNROLL
      for (int half = 0; half < 2; ++half) {
        Values<float> values = unpack<float>(halves[i][half]);
        REPRO_UNROLL
        for (int j = 0; j < 4; ++j) {
          values[j] = 4 * half + j < left ? values[j] + addends[4 * half + j] : -INFINITY;
          peak = fmaxf(peak, values[j]);
        }
        shared.scores[i][half][thread] = pack<float>(values);
      }
    }
    return peak;
  }

  // Returns the sum of this thread's weights.
  REPRO_HD float store(const Shared& shared, int64_t row, int thread, float top) const {
    float total = 0;
    REPRO_UNROLL
    for (int i = 0; i < kGroups; ++i) {
      const int column = (i * kBlockThreads + thread) * kGroup;
      if (column >= columns) break;
      const Chunk halves[2] = {shared.scores[i][0][thread], shared.scores[i][1][thread]};
      Values<T> values;
      REPRO_UNROLL
      for (int j = 0; j < kGroup; ++j)
        total += values[j] = exponential(element_of<float>(halves[j / 4], j % 4) - top);
      store_chunk(static_cast<T*>(weights) + row * pitch + column, pack<T>(values));
    }
    return total;
  }
};

template <class AnyGrid>
void run_softmax(const SoftmaxParams& params, const AnyGrid& grid) {
  const auto run = [&](auto zero) {
    using Kernel = Softmax<decltype(zero)>;
    launch(grid, Kernel{params}, params.rows, sizeof(typename Kernel::Shared));
  };
  params.dtype == DType::kF16 ? run(Half{}) : run(BFloat16{});
}

}  // namespace repro
