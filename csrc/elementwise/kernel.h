// Casts and broadcast arithmetic.
// Idea: a group is as many neighbours along out's innermost axis, the row, as make 16 bytes of the widest
//   dtype. A thread works out addresses once, for four groups a constant step apart. It moves an operand's
//   group in one access where that is aligned, and loads one element where it is broadcast. Dtypes are
//   switched on at run time, so there are only three kernels.
// Bound: memory, if every operand is contiguous or broadcast along the row.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/chunks.h"
#include "elementwise/elementwise.h"

namespace repro {

template <int kGroup>
struct Elementwise {
  static constexpr const char* kName = "elementwise";
  static constexpr int kResident = kGroup == 8 ? 3 : 4, kGroups = kGroup == 2 ? 2 : 4, kMaxOuter = 11;
  static constexpr int kWidest = sizeof(Chunk) / kGroup;
  using Value = std::conditional_t<kWidest == 8, double, float>;
  using Group = Array<Value, kGroup>;

  Arithmetic arithmetic;
  Value alpha;
  char* data[3];
  DType dtypes[3];
  int origin;  // of out, in elements past a whole group
  ElementwiseAxis row;
  // A thread's number counts groups within a piece of a row, then the outer axes, then the pieces.
  int64_t threads;
  IndexDivisor piece;
  int rank;
  IndexDivisor sizes[kMaxOuter];
  int64_t strides[kMaxOuter][3];
  // A thread's groups are `step` apart along an outer axis, or along the row if that is -1.
  int stepped = -1;
  int64_t step, stepped_size, step_strides[3];

  explicit Elementwise(const ElementwiseParams& p)
      : arithmetic(p.arithmetic),
        alpha(static_cast<Value>(p.alpha)),
        row(p.axes[0]),
        rank(static_cast<int>(p.axes.size()) - 1) {
    if (rank > kMaxOuter)
      throw std::length_error("the native arithmetic takes at most 12 axes that do not merge");
    for (int k = 0; k < 3; ++k) data[k] = static_cast<char*>(p.data[k]), dtypes[k] = p.dtypes[k];
    origin = reinterpret_cast<uintptr_t>(data[0]) / size_of(dtypes[0]) % kGroup;
    int64_t alignment = origin;
    bool shares_rows = false;
    for (int d = 0; d < rank; ++d) {
      const ElementwiseAxis& axis = p.axes[d + 1];
      alignment |= axis.strides[0];
      for (int k = 1; k < 3; ++k) shares_rows |= axis.strides[k] == 0 && row.strides[k] != 0;
      if (row.size < kBlockThreads * kGroup && (stepped < 0 || axis.size > p.axes[stepped + 1].size))
        stepped = d;
    }
    const int64_t groups = ceil_div(row.size + (alignment % kGroup ? kGroup - 1 : 0), kGroup);
    // Rows that read the same long row of an operand go through it side by side, while it is in the cache.
    const int64_t pieces = ceil_div(groups, shares_rows ? 4096 : 1 << 28);
    piece = stepped < 0 ? round_up(ceil_div(groups, pieces * kGroups), 8) : groups;
    const ElementwiseAxis& along = p.axes[stepped + 1];
    // All of a thread's groups are aligned alike in out.
    step = stepped < 0 ? int64_t{piece.value} * kGroup
                       : round_up(ceil_div(along.size, kGroups), along.strides[0] % kGroup ? kGroup : 1);
    stepped_size = along.size;
    for (int k = 0; k < 3; ++k) step_strides[k] = step * along.strides[k];
    threads = pieces * piece.value;
    for (int d = 0; d < rank; ++d) {
      const int64_t size = d == stepped ? std::min(step, stepped_size) : p.axes[d + 1].size;
      sizes[d] = std::min<int64_t>(size, INT32_MAX);  // if it is larger, so is `threads`
      std::copy_n(p.axes[d + 1].strides, 3, strides[d]);
      threads *= size;
    }
  }

  REPRO_HD void operator()(const Block& block) const {
    block.threads([&](int thread) {
      const Share share = share_of(static_cast<uint32_t>(block.index) * kBlockThreads + thread);
      if (share.count == 0) return;
      Chunk as[kGroups], bs[kGroups] = {};
      load(share, 1, as);
      if (arithmetic != Arithmetic::kCast) load(share, 2, bs);
      REPRO_UNROLL
      for (int i = 0; i < kGroups; ++i) {
        Group result = widened(1, as[i]);
        if (arithmetic != Arithmetic::kCast) combine(result, widened(2, bs[i]));
        with_type(0, [&](auto zero) { as[i] = pack<decltype(zero)>(result); });
      }
      store(share, as);
    });
  }

 private:
  // One thread's groups. They are aligned in out, so a row's first and last may be partial.
  struct Share {
    int64_t offsets[3];
    int count;
    int begin, end;  // the elements that are in the row: of the first group, and of the last

    REPRO_HD bool whole() const { return end - begin == kGroup; }
  };

  REPRO_HD Share share_of(uint32_t rest) const {
    Share share{};
    if (rest >= threads) return share;
    const uint32_t group = piece.peel(rest);
    uint32_t along = 0;
    REPRO_NO_UNROLL
    for (int d = 0; d < rank; ++d) {
      const uint32_t position = sizes[d].peel(rest);
      if (d == stepped) along = position;
      REPRO_UNROLL
      for (int k = 0; k < 3; ++k) share.offsets[k] += position * strides[d][k];
    }
    const int skew = row.strides[0] == 1 ? (origin + share.offsets[0]) & (kGroup - 1) : 0;
    const int64_t column = (int64_t{rest} * piece.value * kGroups + group) * kGroup - skew;
    if (column >= row.size) return share;
    REPRO_UNROLL
    for (int i = 0; i < kGroups; ++i) share.count += (stepped < 0 ? column : along) + i * step < stepped_size;
    const int64_t last = column + (stepped < 0 ? (share.count - 1) * step : 0);
    share.begin = column < 0 ? skew : 0,
    share.end = static_cast<int>(lesser<int64_t>(row.size - last, kGroup));
    REPRO_UNROLL
    for (int k = 0; k < 3; ++k) share.offsets[k] += column * row.strides[k];
    return share;
  }

  REPRO_HD int begin_of(const Share& share, int i) const { return stepped < 0 && i > 0 ? 0 : share.begin; }
  REPRO_HD int end_of(const Share& share, int i) const {
    return i >= share.count ? 0 : stepped < 0 && i + 1 < share.count ? kGroup : share.end;
  }

  // Calls body with a value of operand k's type.
  template <class Body>
  REPRO_HD void with_type(int k, const Body& body) const {
    if constexpr (kWidest == 8) {
      if (dtypes[k] == DType::kF64) return body(double{});
    }
    if constexpr (kWidest >= 4) {
      if (dtypes[k] == DType::kF32) return body(float{});
    }
    dtypes[k] == DType::kF16 ? body(Half{}) : body(BFloat16{});
  }

  // The same, with the unsigned type of its size.
  template <class Body>
  REPRO_HD void with_width(int k, const Body& body) const {
    if constexpr (kWidest == 8) {
      if (dtypes[k] == DType::kF64) return body(uint64_t{});
    }
    if constexpr (kWidest >= 4) {
      if (dtypes[k] == DType::kF32) return body(uint32_t{});
    }
    body(uint16_t{});
  }

  // Leaves the bits as they are, so that nothing waits for a load. A broadcast gives only the first element.
  REPRO_HD void load(const Share& share, int k, Chunk (&chunks)[kGroups]) const {
    with_width(k, [&](auto zero) {
      using E = decltype(zero);
      const E* first = reinterpret_cast<const E*>(data[k]) + share.offsets[k];
      const auto each = [&](const auto& read) {
        REPRO_UNROLL
        for (int i = 0; i < kGroups; ++i)
          chunks[i] = read(i, first + (i < share.count ? i * step_strides[k] : 0));
      };
      if (row.strides[k] == 0) {
        each([](int, const E* address) { return load_elements<E, 1>(address, 0, 1); });
      } else if (row.strides[k] == 1 && share.whole() && step_strides[k] % kGroup == 0 &&
                 !misalignment(first, kGroup * sizeof(E))) {
        each([](int, const E* address) { return load_chunk<kGroup * sizeof(E)>(address); });
      } else {
        each([&](int i, const E* address) {
          return load_elements<E, kGroup>(address, begin_of(share, i), end_of(share, i), row.strides[k]);
        });
      }
    });
  }

  REPRO_HD Group widened(int k, const Chunk& chunk) const {
    Group group;
    with_type(k, [&](auto zero) {
      const auto values = unpack<decltype(zero)>(chunk);
      REPRO_UNROLL
      for (int j = 0; j < kGroup; ++j) group[j] = row.strides[k] == 0 ? values[0] : values[j];
    });
    return group;
  }

  REPRO_HD void combine(Group& a, const Group& b) const {
    const auto map = [&](const auto& function) {
      REPRO_UNROLL
      for (int j = 0; j < kGroup; ++j) a[j] = function(a[j], b[j]);
    };
    if (arithmetic == Arithmetic::kAdd) {
      map([&](Value x, Value y) { return std::fma(alpha, y, x); });
    } else if (arithmetic == Arithmetic::kMultiply) {
      map([](Value x, Value y) { return x * y; });
    } else {
      map([](Value x, Value y) { return x / y; });
    }
  }

  REPRO_HD void store(const Share& share, const Chunk (&chunks)[kGroups]) const {
    with_width(0, [&](auto zero) {
      using E = decltype(zero);
      E* first = reinterpret_cast<E*>(data[0]) + share.offsets[0];
      REPRO_UNROLL
      for (int i = 0; i < kGroups; ++i) {
        E* address = first + i * step_strides[0];
        if (row.strides[0] != 1 || !share.whole()) {
          store_elements<E, kGroup>(address, chunks[i], begin_of(share, i), end_of(share, i), row.strides[0]);
        } else if (i < share.count) {
          store_chunk<kGroup * sizeof(E)>(address, chunks[i]);
        }
      }
    });
  }
};

// Threads are numbered in 32 bits. A call with more is halved along its outermost axis.
template <int kGroup, class AnyGrid>
void launch_elementwise(const ElementwiseParams& p, const AnyGrid& grid) {
  const Elementwise<kGroup> kernel(p);
  if (kernel.threads <= 1 << 30) return launch(grid, kernel, ceil_div(kernel.threads, kBlockThreads));
  ElementwiseParams first = p, second = p;
  const ElementwiseAxis& axis = p.axes.back();
  const int64_t half = first.axes.back().size = axis.size / 2;
  second.axes.back().size -= half;
  for (int k = 0; k < 3; ++k)
    second.data[k] = static_cast<char*>(p.data[k]) + half * axis.strides[k] * size_of(p.dtypes[k]);
  run_elementwise(first, grid);
  run_elementwise(second, grid);
}

template <class AnyGrid>
void run_elementwise(ElementwiseParams params, const AnyGrid& grid) {
  auto& axes = params.axes;
  std::sort(axes.begin(), axes.end(), [](auto& a, auto& b) { return a.strides[0] < b.strides[0]; });
  size_t rank = 0;
  for (const ElementwiseAxis& axis : axes) {
    if (axis.size == 1) continue;
    bool merges = rank > 0;
    for (int k = 0; merges && k < 3; ++k)
      merges = axis.strides[k] == axes[rank - 1].size * axes[rank - 1].strides[k];
    merges ? void(axes[rank - 1].size *= axis.size) : void(axes[rank++] = axis);
  }
  axes.resize(rank);
  if (axes.empty()) axes.push_back({1, {1, 1, 1}});
  const int widest =
      std::max({size_of(params.dtypes[0]), size_of(params.dtypes[1]), size_of(params.dtypes[2])});
  (widest == 2   ? launch_elementwise<8, AnyGrid>
   : widest == 4 ? launch_elementwise<4, AnyGrid>
                 : launch_elementwise<2, AnyGrid>)(params, grid);
}

}  // namespace repro
