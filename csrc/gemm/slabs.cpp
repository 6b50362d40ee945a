// Cuts a product into slabs that fit a kernel's extents and the workspace, and walks over them.
#include <algorithm>
#include <utility>

#include "gemm/strategy.h"

namespace repro {
namespace {

constexpr int64_t kPitch = 64;          // elements; packed lines start on cache lines
constexpr int64_t kCarriedSide = 2048;  // the widest slab whose sums are carried
constexpr int64_t kGrain = 256;         // slabs start at multiples of this, which keeps alignment

int64_t padded(int64_t extent) { return round_up(extent, extent < 4 * kPitch ? 8 : kPitch); }

// The layout of a slab of an operand in the workspace. It keeps its order if the kernel can read that.
Lines packed_layout(const Lines& from, int64_t outer, int64_t k, DType dtype) {
  const bool along_k = dtype == DType::kF32 || from.k_stride <= from.outer_stride || outer < 8;
  const int64_t matrix = along_k ? outer * padded(k) : k * padded(outer);
  return {nullptr, outer, from.batch_stride ? matrix : 0, along_k ? padded(k) : 1,
          along_k ? 1 : padded(outer)};
}

// Enough for this slab and for any smaller one, in either order.
int64_t packed_bytes(const Lines& from, int64_t batch, int64_t outer, int64_t k, DType dtype) {
  const int64_t matrix = (outer < 8 ? outer : padded(outer)) * padded(k) * size_of(dtype);
  return round_up(matrix * (from.batch_stride ? batch : 1), 256);
}

int64_t bytes_of_pieces(const Lines& b, const Extents& slab) {
  return 3 * 2 * round_up(slab.n, kPiecesTile.n) * round_up(slab.k, kPiecesTile.k) *
         (b.batch_stride ? slab.batch : 1);
}

int64_t halved(int64_t extent) { return round_up(ceil_div(extent, 2), kGrain); }

GemmParams slab_of(const GemmParams& p, const Extents& at, const Extents& slab) {
  const auto moved = [&](Matrix x, int64_t row, int64_t col) {
    const int64_t offset = at.batch * x.batch_stride + row * x.row_stride + col * x.col_stride;
    if (x.data) x.data = static_cast<char*>(x.data) + offset * size_of(p.dtype);
    return x;
  };
  return {p.dtype,
          p.tf32,
          std::min(slab.batch, p.batch - at.batch),
          std::min(slab.m, p.m - at.m),
          std::min(slab.n, p.n - at.n),
          std::min(slab.k, p.k - at.k),
          moved(p.a, at.m, at.k),
          moved(p.b, at.k, at.n),
          moved(p.bias, at.m, at.n),
          moved(p.out, at.m, at.n),
          p.sum_batch};
}

// One operand's room in the workspace. A slab that is already there is not copied again.
class Packer {
 public:
  Packer(char* room, const std::function<void(const CopyParams&)>& copy) : room_(room), copy_(copy) {}

  Lines pack(const Lines& from, const GemmParams& p, int64_t outer_at, const Extents& at) {
    Lines to = packed_layout(from, from.outer, p.k, p.dtype);
    to.data = room_;
    if (moves_on(from, outer_at, at)) {
      copy_({from.data,
             to.data,
             size_of(p.dtype),
             {{from.batch_stride ? p.batch : 1, from.batch_stride, to.batch_stride},
              {from.outer, from.outer_stride, to.outer_stride},
              {p.k, from.k_stride, to.k_stride}}});
    }
    return to;
  }

  // Whether the room must be filled for this slab, which it is then taken to hold.
  bool moves_on(const Lines& from, int64_t outer_at, const Extents& at) {
    const Extents before = std::exchange(held_, {from.batch_stride ? at.batch : 0, outer_at, 0, at.k});
    return before.batch != held_.batch || before.m != held_.m || before.k != held_.k;
  }

 private:
  char* room_;
  const std::function<void(const CopyParams&)>& copy_;
  Extents held_{-1};
};

// The most bytes of parts among the slabs, of which only the last along each axis differs.
int64_t most_part_bytes(const GemmStrategy& s) {
  const GemmParams& p = s.params;
  const Extents last{(p.batch - 1) / s.slab.batch * s.slab.batch, (p.m - 1) / s.slab.m * s.slab.m,
                     (p.n - 1) / s.slab.n * s.slab.n, (p.k - 1) / s.slab.k * s.slab.k};
  const int distinct = (last.batch > 0) | (last.m > 0) << 1 | (last.n > 0) << 2 | (last.k > 0) << 3;
  int64_t most = 0;
  for (int corner = 0; corner < 16; ++corner) {
    if (corner & ~distinct) continue;
    const Extents at{corner & 1 ? last.batch : 0, corner & 2 ? last.m : 0, corner & 4 ? last.n : 0,
                     corner & 8 ? last.k : 0};
    const Schedule schedule = make_schedule(slab_of(p, at, s.slab), s.tiling, s.carries);
    most = std::max(most, schedule.parts() * schedule.area());
  }
  return round_up(most * std::max(size_of(p.dtype), 4), 256);
}

void fit_tensor_cores(GemmStrategy& s, const SlabLimits& limits) {
  const GemmParams& p = s.params;
  const Lines a = lines_of_a(p), b = lines_of_b(p);
  // cp.async touches all of a line's last 16 bytes, which an allocation need not have.
  const auto packs = [&](const Lines& lines) {
    const bool ragged = (lines.along_k() ? p.k : lines.outer) * size_of(p.dtype) % 16 != 0;
    return !is_aligned(lines, p) || (ragged && s.kernel == GemmKernel::kSm80);
  };
  const bool packs_a = packs(a), packs_b = packs(b);
  Extents& slab = s.slab;
  for (int64_t* extent : {&slab.batch, &slab.m, &slab.n, &slab.k}) *extent = std::min(*extent, limits.extent);
  // A kernel counts its steps in 32 bits.
  if (p.sum_batch) slab.batch = std::clamp<int64_t>(limits.extent / ceil_div(slab.k, 16), 1, slab.batch);
  while (true) {
    s.carries = slab.k < p.k || (p.sum_batch && slab.batch < p.batch);
    if (s.carries) {
      slab.m = std::min(slab.m, kCarriedSide);
      slab.n = std::min(slab.n, kCarriedSide);
      const int64_t area = round_up(slab.m, s.tiling.shape.m) * round_up(slab.n, s.tiling.shape.n);
      if (!p.sum_batch) slab.batch = std::clamp<int64_t>(kCarriedSide * kCarriedSide / area, 1, slab.batch);
      s.carry_bytes = area * (p.sum_batch ? 1 : slab.batch) * 4;
    }
    s.a_bytes = packs_a ? packed_bytes(a, slab.batch, slab.m, slab.k, p.dtype) : 0;
    s.b_bytes = s.kernel == GemmKernel::kPiecesSm90 ? bytes_of_pieces(b, slab)
                : packs_b                           ? packed_bytes(b, slab.batch, slab.n, slab.k, p.dtype)
                                                    : 0;
    // Without a carry, its share of the workspace is free for the operands.
    if (s.a_bytes + s.b_bytes <= limits.packed_bytes + (s.carries ? 0 : limits.packed_bytes / 4)) return;

    const bool a_is_larger = s.a_bytes >= s.b_bytes;
    int64_t& outer = a_is_larger ? slab.m : slab.n;
    if (slab.batch > 1 && (a_is_larger ? a : b).batch_stride) {
      slab.batch = ceil_div(slab.batch, 2);
    } else if (outer > kCarriedSide || (slab.k <= kGrain && outer > kGrain)) {
      outer = halved(outer);
    } else if (slab.k > kGrain) {
      slab.k = halved(slab.k);
    } else {
      return;  // only under a test's limits
    }
  }
}

}  // namespace

void cut_into_slabs(GemmStrategy& s, const SlabLimits& limits) {
  const GemmParams& p = s.params;
  s.slab = {std::max<int64_t>(p.batch, 1), p.m, p.n, std::max<int64_t>(p.k, 1)};
  if (s.kernel == GemmKernel::kSm80 || s.kernel == GemmKernel::kSm90 || s.kernel == GemmKernel::kPiecesSm90)
    fit_tensor_cores(s, limits);
  s.part_bytes = most_part_bytes(s);
}

void run_slabs(const GemmStrategy& s, void* workspace, const std::function<void(const CopyParams&)>& copy,
               const std::function<void(const GemmJob&)>& multiply) {
  if (s.empty()) return;
  const GemmParams& p = s.params;
  char* const parts = static_cast<char*>(workspace);
  char* const carry = parts + s.part_bytes;
  char* const b_room = carry + s.carry_bytes + s.a_bytes;
  Packer a_packer(carry + s.carry_bytes, copy), b_packer(b_room, copy);
  const bool in_pieces = s.kernel == GemmKernel::kPiecesSm90;

  const auto run = [&](const Extents& at, bool first, bool last) {
    GemmParams slab = slab_of(p, at, s.slab);
    if (s.a_bytes) {
      const Lines a = a_packer.pack(lines_of_a(slab), slab, at.m, at);
      slab.a = {a.data, a.batch_stride, a.outer_stride, a.k_stride};
    }
    if (s.b_bytes && !in_pieces) {
      const Lines b = b_packer.pack(lines_of_b(slab), slab, at.n, at);
      slab.b = {b.data, b.batch_stride, b.k_stride, b.outer_stride};
    }
    multiply({slab, make_schedule(slab, s.tiling, s.carries), parts, carry, !first, !last, b_room,
              in_pieces && b_packer.moves_on(lines_of_b(slab), at.n, at)});
  };
  // An empty sum still has a result to write.
  const int64_t results = p.sum_batch ? 1 : p.batch, summed = p.sum_batch ? std::max<int64_t>(p.batch, 1) : 1;
  const int64_t depth = std::max<int64_t>(p.k, 1);
  for (int64_t batch = 0; batch < results; batch += s.slab.batch) {
    for (int64_t m = 0; m < p.m; m += s.slab.m) {
      for (int64_t n = 0; n < p.n; n += s.slab.n) {
        for (int64_t term = 0; term < summed; term += s.slab.batch) {
          for (int64_t k = 0; k < depth; k += s.slab.k) {
            run({batch + term, m, n, k}, term == 0 && k == 0,
                term + s.slab.batch >= summed && k + s.slab.k >= depth);
          }
        }
      }
    }
  }
}

}  // namespace repro
