// Idea: a sum of squares is finite only if all its terms are, so a thread looks at single values only where
//   the sum of its few chunks is not.
// Bound: memory, at one read of each element.
#pragma once

#include <cmath>

#include "common/chunks.h"
#include "measure/measure.h"

namespace repro::measure {

struct Kernel : Params {
  static constexpr const char* kName = "measure";
  static constexpr int kResident = 4, kChunks = 4, kRun = 8, kTeams = 16;

  struct Shared {
    Part of_thread[kBlockThreads], of_team[kTeams];
  };

  REPRO_HD void operator()(const Block& block) const {
    Shared& shared = *reinterpret_cast<Shared*>(block.shared);
    int at = 0;
    for (int step = kMaxJobs / 2; step > 0; step /= 2) {
      if (at + step < job_count && jobs[at + step].first_block <= block.index) at += step;
    }
    const Job job = jobs[at];
    const int part = static_cast<int>(block.index) - job.first_block;
    const int parts = (at + 1 < job_count ? jobs[at + 1].first_block : blocks) - job.first_block;
    block.threads_then_sync([&](int thread) {
      shared.of_thread[thread] = scan(job, part, parts, thread);
      float* to = reinterpret_cast<float*>(job.parts + parts);
      REPRO_NO_UNROLL
      for (int n = thread; part == 0 && n < samples; n += kBlockThreads) {
        const int64_t place = place_of_sample(n, samples, job.count);
        const int64_t offset = offset_of(place, job.first_axis + job.scan_rank, job.sample_rank);
        to[n] = static_cast<float>(value_at(job, offset));
      }
    });
    block.threads_then_sync([&](int thread) {
      if (thread < kTeams) shared.of_team[thread] = total(shared.of_thread + thread, kTeams);
    });
    block.threads([&](int thread) {
      if (thread == 0) job.parts[part] = total(shared.of_team, 1);
    });
  }

 private:
  REPRO_HD static Part total(const Part* terms, int stride) {
    static_assert(kTeams * kTeams == kBlockThreads);
    Part sum{};
    REPRO_UNROLL
    for (int i = 0; i < kTeams; ++i)
      sum.squares += terms[i * stride].squares, sum.flaws |= terms[i * stride].flaws;
    return sum;
  }

  template <class Value>
  REPRO_HD static int flaws_of(Value x) {
    return x != x ? kNan : x == INFINITY ? kPlus : x == -INFINITY ? kMinus : 0;
  }

  REPRO_HD static double value_at(const Job& job, int64_t offset) {
    switch (job.element) {
      case Element::kF16:
        return widen(static_cast<const Half*>(job.data)[offset]);
      case Element::kBF16:
        return widen(static_cast<const BFloat16*>(job.data)[offset]);
      case Element::kF32:
        return static_cast<const float*>(job.data)[offset];
      case Element::kF64:
        return static_cast<const double*>(job.data)[offset];
      case Element::kU8:
        return static_cast<const uint8_t*>(job.data)[offset];
      case Element::kI8:
        return static_cast<const int8_t*>(job.data)[offset];
      case Element::kI16:
        return static_cast<const int16_t*>(job.data)[offset];
      case Element::kI32:
        return static_cast<const int32_t*>(job.data)[offset];
      default:
        return static_cast<double>(static_cast<const int64_t*>(job.data)[offset]);
    }
  }

  REPRO_HD static void add_value(Part& sum, double x) { sum.squares += x * x, sum.flaws |= flaws_of(x); }

  REPRO_HD int64_t offset_of(int64_t index, int first_axis, int rank) const {
    if (rank == 0) return index;
    int64_t offset = 0;
    REPRO_NO_UNROLL
    for (int d = first_axis; d < first_axis + rank - 1; ++d) {
      const int64_t outer = index / axes[d].size;
      offset += (index - outer * axes[d].size) * axes[d].stride;
      index = outer;
    }
    return offset + index * axes[first_axis + rank - 1].stride;
  }

  REPRO_HD Part scan(const Job& job, int part, int parts, int thread) const {
    if (job.scan_rank == 0) {
      // Weights that are mapped from a file may begin at any byte, and then no chunk of them is aligned.
      const bool by_2 = !misalignment(job.data, 2), by_4 = !misalignment(job.data, 4);
      if (job.element == Element::kF16 && by_2) return scan_dense<Half>(job, part, parts, thread);
      if (job.element == Element::kBF16 && by_2) return scan_dense<BFloat16>(job, part, parts, thread);
      if (job.element == Element::kF32 && by_4) return scan_dense<float>(job, part, parts, thread);
    }
    // A thread takes runs of a few elements along the innermost axis.
    const Axis inner = job.scan_rank ? axes[job.first_axis] : Axis{job.count, 1};
    const int64_t runs_in_row = ceil_div(inner.size, kRun), runs = job.count / inner.size * runs_in_row;
    Part sum{};
    REPRO_NO_UNROLL
    for (int64_t run = part * kBlockThreads + thread; run < runs; run += parts * kBlockThreads) {
      const int64_t row = job.scan_rank > 1 ? run / runs_in_row : 0, first = (run - row * runs_in_row) * kRun;
      const int64_t start = job.scan_rank > 1 ? offset_of(row, job.first_axis + 1, job.scan_rank - 1) : 0;
      double values[kRun];
      REPRO_UNROLL
      for (int j = 0; j < kRun; ++j)
        values[j] = first + j < inner.size ? value_at(job, start + (first + j) * inner.stride) : 0;
      REPRO_UNROLL
      for (int j = 0; j < kRun; ++j) add_value(sum, values[j]);
    }
    return sum;
  }

  template <class T>
  REPRO_HD static Part scan_dense(const Job& job, int part, int parts, int thread) {
    constexpr int kPer = kPerChunk<T>, kTile = kChunks * kBlockThreads;
    const int64_t head =
        lesser<int64_t>(job.count, (sizeof(Chunk) - misalignment(job.data)) / sizeof(T) % kPer);
    const int64_t chunks = (job.count - head) / kPer, tail = head + chunks * kPer;
    const T* data = static_cast<const T*>(job.data);
    Part sum{};
    if (part == 0 && thread < head) add_value(sum, widen(data[thread]));
    if (part == 0 && tail + thread < job.count) add_value(sum, widen(data[tail + thread]));
    REPRO_NO_UNROLL
    for (int64_t first = int64_t{part} * kTile + thread; first < chunks; first += int64_t{parts} * kTile) {
      Chunk loaded[kChunks] = {};
      REPRO_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        if (const int64_t at = first + i * kBlockThreads; at < chunks)
          loaded[i] = load_chunk(data + head + at * kPer);
      }
      float squares = 0;
      REPRO_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        const Values<T> values = unpack<T>(loaded[i]);
        float own = 0;
        REPRO_UNROLL
        for (int j = 0; j < kPer; ++j) own += values[j] * values[j];
        squares += own;
      }
      // Squares that leave float32's range at either end are summed again as doubles.
      if ((squares > 1e-30f && squares < INFINITY) || are_zeros(loaded)) {
        sum.squares += squares;
        continue;
      }
      REPRO_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        const Values<T> values = unpack<T>(loaded[i]);
        REPRO_UNROLL
        for (int j = 0; j < kPer; ++j) add_value(sum, values[j]);
      }
    }
    return sum;
  }

  REPRO_HD static bool are_zeros(const Chunk (&chunks)[kChunks]) {
    uint32_t bits = 0;
    REPRO_UNROLL
    for (int i = 0; i < kChunks; ++i)
      bits |= chunks[i].words[0] | chunks[i].words[1] | chunks[i].words[2] | chunks[i].words[3];
    return bits == 0;
  }
};

template <class AnyGrid>
void run(const Params& params, const AnyGrid& grid) {
  static_assert(sizeof(Kernel) + sizeof(int64_t) <= 4096);
  launch(grid, Kernel{params}, params.blocks, sizeof(Kernel::Shared));
}

}  // namespace repro::measure
