#include "transpose/layout.h"

#include <algorithm>

namespace repro {

size_t CopyLayout::source_axis() const {
  size_t best = 0;
  for (size_t d = 1; d < axes.size(); ++d) {
    if (axes[d].src_stride > 0 && axes[d].src_stride < axes[best].src_stride) best = d;
  }
  return best;
}

CopyLayout simplify(const CopyParams& params) {
  CopyLayout layout{static_cast<const char*>(params.src), static_cast<char*>(params.dst), 1, {}};
  const int64_t width = params.element_bytes;
  std::vector<CopyAxis> sorted;
  for (const CopyAxis& axis : params.axes) {
    if (axis.size == 0) return layout;
    if (axis.size > 1) sorted.push_back({axis.size, axis.src_stride * width, axis.dst_stride * width});
  }
  std::sort(sorted.begin(), sorted.end(), [](auto& a, auto& b) { return a.dst_stride < b.dst_stride; });

  // An element's own bytes are the first axis, so that one rule both widens it and allows for a bad
  // alignment.
  auto& axes = layout.axes = {{width, 1, 1}};
  for (const CopyAxis& axis : sorted) {
    CopyAxis& inner = axes.back();
    if (axis.src_stride == inner.size * inner.src_stride &&
        axis.dst_stride == inner.size * inner.dst_stride) {
      inner.size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  uint64_t bits = reinterpret_cast<uintptr_t>(params.src) | reinterpret_cast<uintptr_t>(params.dst);
  bits |= sizeof(Chunk) | axes[0].size;
  for (size_t d = 1; d < axes.size(); ++d) bits |= axes[d].src_stride | axes[d].dst_stride;
  const int widest = layout.element_bytes = static_cast<int>(bits & -bits);
  axes[0] = {axes[0].size / widest, widest, widest};
  if (axes[0].size == 1 && axes.size() > 1) axes.erase(axes.begin());
  return layout;
}

void Odometer::add(const CopyAxis& axis, int x_step, int y_step) {
  if (axis.size == 1) return;
  if (rank_ == kMaxAxes) {
    throw std::length_error("a copy takes at most " + std::to_string(kMaxAxes) + " axes that do not merge");
  }
  axes_[rank_++] = {Divisor(axis.size), axis.src_stride, axis.dst_stride, x_step, y_step};
  count_ *= axis.size;
}

}  // namespace repro
