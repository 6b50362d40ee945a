// A copy reduced to the fewest axes and the widest element, and the walk over its axes. For CPU and GPU.
#pragma once

#include "common/divisor.h"
#include "transpose/copy.h"

namespace repro {

// The unit of a wide load or store.
struct alignas(16) Chunk {
  uint32_t words[4];
};

REPRO_HD int misalignment(const void* address, int bytes = sizeof(Chunk)) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) & (bytes - 1));
}

// Calls body with a value of an unsigned type of that many bytes.
template <class Body>
void dispatch_width(int bytes, Body&& body) {
  switch (bytes) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(uint16_t{});
    case 4:
      return body(uint32_t{});
    case 8:
      return body(uint64_t{});
    default:
      return body(Chunk{});
  }
}

struct CopyLayout {
  const char* src;
  char* dst;
  int element_bytes;  // divides both addresses and every stride
  // Strides count bytes. At least one axis, in rising order of dst_stride; none if there is nothing to copy.
  std::vector<CopyAxis> axes;

  bool keeps_rows() const {
    return axes[0].src_stride == element_bytes && axes[0].dst_stride == element_bytes;
  }

  // The axis along which the source is densest, if it is not the destination's; else 0.
  size_t source_axis() const;
};

CopyLayout simplify(const CopyParams& params);

// Where an element, a row or a tile starts: byte offsets, and a tile's position along its two axes.
struct Place {
  int64_t src = 0, dst = 0, x = 0, y = 0;
};

// Turns a running number into a Place, the first axis fastest.
class Odometer {
 public:
  // Merged axes have two elements or more, so this many describe a terabyte at the least.
  static constexpr int kMaxAxes = 40;

  // One step along `axis` also moves a tile by x_step and y_step.
  void add(const CopyAxis& axis, int x_step = 0, int y_step = 0);

  REPRO_HD int64_t count() const { return count_; }

  REPRO_HD Place operator[](int64_t index) const {
    Place place;
    for (int d = 0; d < rank_; ++d) {
      const Axis& axis = axes_[d];
      const auto step = d + 1 < rank_ ? axis.size.divide(index) : Division<int64_t>{0, index};
      index = step.quotient;
      place.src += step.remainder * axis.src;
      place.dst += step.remainder * axis.dst;
      place.x += step.remainder * axis.x;
      place.y += step.remainder * axis.y;
    }
    return place;
  }

 private:
  struct Axis {
    Divisor size;
    int64_t src, dst;
    int x, y;
  };
  int rank_ = 0;
  int64_t count_ = 1;
  Axis axes_[kMaxAxes];
};

}  // namespace repro
