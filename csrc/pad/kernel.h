// Padding, as a copy of rows whose two ends are special.
// Idea: a block takes a run of the output, and first notes where each of the run's rows starts in the source.
//   A thread then writes aligned 16-byte chunks, each cut from two aligned chunks of the source, so that odd
//   row lengths cost no narrow access. Chunks that touch a row's ends are gathered by element, afterwards.
// Bound: memory; index arithmetic if rows have fewer than about 100 elements.
#pragma once

#include <algorithm>

#include "common/chunks.h"
#include "pad/pad.h"

namespace repro {

// The input position that `i` stands for, or -1 for the constant.
template <class Index>
REPRO_HD Index pad_source(PadMode mode, Index i, Index size) {
  if (i >= 0 && i < size) return i;
  if (mode == PadMode::kConstant) return -1;
  const Index edge = i < 0 ? 0 : size - 1;
  return mode == PadMode::kReflect ? 2 * edge - i : edge;
}

// A row is the innermost padded axis, together with the unpadded elements inside it, its pixel.
// Index is int if positions in a row fit it and the source is contiguous along the row; else int64_t.
template <class E, class Index>
struct Pad {
  static constexpr const char* kName = "pad";
  static constexpr int kResident = 4, kCount = kPerChunk<E>, kMaxOuter = 8;
  static constexpr int kInFlight = 4, kRounds = 2, kMaxRows = 2048;
  static constexpr bool kNarrow = sizeof(Index) == 4;
  using IndexDivision = std::conditional_t<kNarrow, IndexDivisor, Divisor>;

  const E *src, *src_end;
  E* dst;
  PadMode mode;
  E fill;
  int64_t count, rows, stride;
  int run;  // elements of a block
  Index in, before;
  IndexDivision pixel, length;
  Divisor long_length;
  int outer_rank = 0;
  PadAxis outer[kMaxOuter];
  Divisor outer_sizes[kMaxOuter];

  Pad(const PadParams& p, const std::vector<PadAxis>& axes, int64_t pixel_size)
      : src(static_cast<const E*>(p.src)),
        src_end(src + 1),
        dst(static_cast<E*>(p.dst)),
        mode(p.mode),
        fill(static_cast<E>(p.fill)),
        rows(1),
        stride(axes[0].stride),
        in(axes[0].in),
        before(axes[0].before),
        pixel(pixel_size),
        length(axes[0].out * pixel_size),
        long_length(length.value) {
    if (axes.size() > kMaxOuter + 1)
      throw std::length_error("padding takes at most 9 axes that do not merge");
    for (const PadAxis& axis : p.axes) src_end += greater<int64_t>(axis.in - 1, 0) * axis.stride;
    for (; outer_rank + 1 < static_cast<int>(axes.size()); ++outer_rank) {
      outer[outer_rank] = axes[outer_rank + 1];
      outer_sizes[outer_rank] = Divisor(outer[outer_rank].out);
      rows *= outer[outer_rank].out;
    }
    count = rows * long_length.value;
    run = kCount *
          std::min<int64_t>(kBlockThreads * kInFlight * kRounds, kMaxRows / kCount * long_length.value);
  }

  int shared_bytes() const { return (run / long_length.value + 2) * sizeof(int64_t); }

  REPRO_HD void operator()(const Block& block) const {
    const int64_t first = block.index * run;
    const int size = static_cast<int>(lesser<int64_t>(run, count - first));
    const Division<int64_t> start = long_length.divide(first);
    const Index column = static_cast<Index>(start.remainder);
    int64_t* origins = reinterpret_cast<int64_t*>(block.shared);
    block.threads_then_sync([&](int thread) {
      const int last = static_cast<int>(divide(length, column + size - 1).quotient);
      REPRO_NO_UNROLL
      for (int row = thread; row <= last; row += kBlockThreads)
        origins[row] = origin_of(start.quotient + row);
    });
    block.threads([&](int thread) {
      unsigned edges = 0;
      REPRO_NO_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const int at = (round * kInFlight * kBlockThreads + thread) * kCount;
        edges |= copy_inner(origins, column + at, dst + first + at, size - at) << round * kInFlight;
      }
      while (edges) {
        int at = thread * kCount;
        for (unsigned bit = 1; !(edges & bit); bit *= 2) at += kBlockThreads * kCount;
        edges &= edges - 1;
        gather_edge(origins, column + at, dst + first + at, lesser(size - at, +kCount));
      }
    });
  }

 private:
  REPRO_HD static Division<Index> divide(const IndexDivision& divisor, Index dividend) {
    if constexpr (kNarrow) {
      const Index quotient = divisor.quotient(dividend);
      return {quotient, dividend - quotient * static_cast<Index>(divisor.value)};
    } else {
      return divisor.divide(dividend);
    }
  }

  // Where a row starts in the source, or -1 if it is all constant.
  REPRO_HD int64_t origin_of(int64_t row) const {
    int64_t origin = 0;
    REPRO_NO_UNROLL
    for (int d = 0; d < outer_rank; ++d) {
      const Division<int64_t> step = outer_sizes[d].divide(row);
      const int64_t source = pad_source(mode, step.remainder - outer[d].before, outer[d].in);
      if (source < 0) return -1;
      origin += source * outer[d].stride;
      row = step.quotient;
    }
    return origin;
  }

  // Writes those of kInFlight chunks that are a plain copy or all constant. Returns a bit for each other one.
  REPRO_HD unsigned copy_inner(const int64_t* origins, Index position, E* target, int left) const {
    constexpr int kStep = kBlockThreads * kCount;
    const Index size = in * static_cast<Index>(pixel.value);
    Chunk constant{};
    REPRO_UNROLL
    for (int j = 0; j < kCount; ++j) set_element(constant, j, fill);
    SplitChunk chunks[kInFlight];
    unsigned done = 0, edges = 0;
    REPRO_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      chunks[i] = {constant};
      if (i * kStep >= left) continue;
      const Division<Index> at = divide(length, position + i * kStep);
      const int64_t origin = origins[at.quotient];
      const Index from = at.remainder - before * static_cast<Index>(pixel.value);
      const E* source = src + (origin + from);
      const bool in_row = at.remainder + kCount <= static_cast<Index>(length.value);
      const bool copies = in_row && origin >= 0 && from >= 0 && from + kCount <= size &&
                          (kNarrow || stride == 1) && source + 2 * kCount <= src_end;
      const bool fills =
          in_row && mode == PadMode::kConstant && (origin < 0 || from <= -kCount || from >= size);
      if (copies) chunks[i].load(source);
      (copies || fills ? done : edges) |= 1u << i;
    }
    REPRO_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (done >> i & 1) store_chunk(target + i * kStep, chunks[i].joined());
    }
    return edges;
  }

  REPRO_HD void gather_edge(const int64_t* origins, Index position, E* target, int size) const {
    Division<Index> at = divide(length, position);
    E elements[kCount];
    REPRO_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const int64_t origin = j < size ? origins[at.quotient] : -1;
      const Division<Index> place = divide(pixel, at.remainder);
      const Index source = pad_source<Index>(mode, place.quotient - before, in);
      const Index offset = source * static_cast<Index>(pixel.value) + place.remainder;
      elements[j] = origin >= 0 && source >= 0 ? src[origin + (kNarrow ? offset : offset * stride)] : fill;
      if (++at.remainder == static_cast<Index>(length.value)) at = {at.quotient + 1, 0};
    }
    Chunk chunk{};
    REPRO_UNROLL
    for (int j = 0; j < kCount; ++j) set_element(chunk, j, elements[j]);
    size == kCount ? store_chunk(target, chunk) : store_elements(target, chunk, 0, size);
  }
};

template <class AnyGrid>
void run_pad(const PadParams& params, const AnyGrid& grid) {
  // An unpadded axis merges into the next, if the source allows. Inside the row's axis, it is the pixel.
  std::vector<PadAxis> axes;
  axes.reserve(params.axes.size() + 1);
  int64_t pixel = 1;
  for (const PadAxis& axis : params.axes) {
    if (axis.out == 1 && !axis.padded()) continue;
    PadAxis* inner = axes.empty() ? nullptr : &axes.back();
    const bool adjoins = inner && !inner->padded() && axis.stride == inner->in * inner->stride;
    if (adjoins && (!axis.padded() || params.mode == PadMode::kConstant)) {
      *inner = {axis.in * inner->in, axis.out * inner->in, axis.before * inner->in, inner->stride};
    } else if (adjoins && axes.size() == 1) {
      pixel = inner->in;
      *inner = {axis.in, axis.out, axis.before, inner->stride};
    } else {
      axes.push_back(axis);
    }
  }
  if (axes.empty()) axes.push_back({1, 1, 0, 1});
  const PadAxis& row = axes[0];
  const bool narrow = row.stride == 1 && (row.in + row.out + std::abs(row.before)) * pixel < 1 << 30;
  const auto run = [&](const auto& kernel) {
    launch(grid, kernel, ceil_div(kernel.count, kernel.run), kernel.shared_bytes());
  };
  const auto run_width = [&](auto zero) {
    using E = decltype(zero);
    narrow ? run(Pad<E, int>(params, axes, pixel)) : run(Pad<E, int64_t>(params, axes, pixel));
  };
  params.element_bytes == 2   ? run_width(uint16_t{})
  : params.element_bytes == 4 ? run_width(uint32_t{})
                              : run_width(uint64_t{});
}

}  // namespace repro
