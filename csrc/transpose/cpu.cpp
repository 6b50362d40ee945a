// The copy on the CPU.
// Tiling: a transposition goes through a buffer that stays in the first-level cache, so that both sides move
//   whole cache lines whatever their strides. Other copies go row by row.
// Bound: memory, and page faults if the destination is new. Limits: none.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "common/parallel.h"
#include "transpose/layout.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace repro {
namespace {

constexpr int64_t kTaskBytes = 1 << 17;
constexpr int kTileBytes = 1 << 14;
constexpr int64_t kUncachedBytes =
    1 << 24;  // a copy this large would only push other things out of the caches

// Whole cache lines are written past the caches, which saves reading them first.
void copy_uncached(char* dst, const char* src, int64_t bytes) {
#ifdef __SSE2__
  const int64_t head = std::min<int64_t>(-reinterpret_cast<uintptr_t>(dst) % 64, bytes);
  const int64_t end = head + (bytes - head) / 64 * 64;
  memcpy(dst, src, head);
  for (int64_t i = head; i < end; i += 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(dst + i),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(src + i)));
  }
  memcpy(dst + end, src + end, bytes - end);
#else
  memcpy(dst, src, bytes);
#endif
}

// Transposes a square of 16 bytes a side.
template <class E>
void transpose_square(const char* src, int64_t src_step, char* dst, int64_t dst_step) {
  constexpr int kSide = sizeof(Chunk) / sizeof(E);
#ifdef __SSE2__
  __m128i rows[kSide], next[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i)
    rows[i] = _mm_loadu_si128(reinterpret_cast<const __m128i*>(src + i * src_step));
  // Each perfect shuffle rotates the bits of an element's position by one.
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      const __m128i a = rows[i], b = rows[i + kSide / 2];
      __m128i &low = next[2 * i], &high = next[2 * i + 1];
      if constexpr (sizeof(E) == 1) low = _mm_unpacklo_epi8(a, b), high = _mm_unpackhi_epi8(a, b);
      if constexpr (sizeof(E) == 2) low = _mm_unpacklo_epi16(a, b), high = _mm_unpackhi_epi16(a, b);
      if constexpr (sizeof(E) == 4) low = _mm_unpacklo_epi32(a, b), high = _mm_unpackhi_epi32(a, b);
      if constexpr (sizeof(E) == 8) low = _mm_unpacklo_epi64(a, b), high = _mm_unpackhi_epi64(a, b);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) _mm_storeu_si128(reinterpret_cast<__m128i*>(dst + i * dst_step), rows[i]);
#else
  for (int y = 0; y < kSide; ++y) {
    for (int x = 0; x < kSide; ++x) {
      memcpy(dst + x * dst_step + y * sizeof(E), src + y * src_step + x * sizeof(E), sizeof(E));
    }
  }
#endif
}

template <class E>
void copy_line(const char* src, char* dst, const CopyAxis axis, bool uncached) {
  if (axis.src_stride == sizeof(E) && axis.dst_stride == sizeof(E)) {
    const int64_t bytes = axis.size * sizeof(E);
    uncached&& bytes >= 128 ? copy_uncached(dst, src, bytes) : void(memcpy(dst, src, bytes));
    return;
  }
  for (int64_t i = 0; i < axis.size; ++i)
    memcpy(dst + i * axis.dst_stride, src + i * axis.src_stride, sizeof(E));
}

// Line by line, along the longer axis.
template <class E>
void copy_plane(const char* src, char* dst, CopyAxis outer, CopyAxis inner, bool uncached) {
  if (outer.size > inner.size && inner.size * sizeof(E) < 64) std::swap(outer, inner);
  for (int64_t i = 0; i < outer.size; ++i)
    copy_line<E>(src + i * outer.src_stride, dst + i * outer.dst_stride, inner, uncached);
}

template <class E>
void transpose_tile(const char* src, char* dst, const CopyAxis x, const CopyAxis y, bool uncached) {
  constexpr int64_t kBytes = sizeof(E), kSide = sizeof(Chunk) / kBytes;
  const int64_t width = x.size / kSide * kSide, height = y.size / kSide * kSide, pitch = height * kBytes;
  alignas(64) char buffer[kTileBytes];
  for (int64_t j = 0; j < height; j += kSide) {
    for (int64_t i = 0; i < width; i += kSide) {
      transpose_square<E>(src + j * y.src_stride + i * kBytes, y.src_stride, buffer + i * pitch + j * kBytes,
                          pitch);
    }
  }
  if (height)
    copy_plane<E>(buffer, dst, {width, pitch, x.dst_stride}, {height, kBytes, y.dst_stride}, uncached);
  copy_plane<E>(src + height * y.src_stride, dst + height * y.dst_stride, {width, kBytes, x.dst_stride},
                {y.size - height, y.src_stride, y.dst_stride}, false);
  copy_plane<E>(src + width * kBytes, dst + width * x.dst_stride, {x.size - width, kBytes, x.dst_stride}, y,
                false);
}

template <class E>
void copy_layout(const CopyLayout& layout) {
  constexpr int64_t kBytes = sizeof(E), kArea = kTileBytes / kBytes;
  const size_t source_axis = layout.source_axis(), x_axis = std::max<size_t>(source_axis, 1);
  const CopyAxis y = layout.axes[0],
                 x = x_axis < layout.axes.size() ? layout.axes[x_axis] : CopyAxis{1, 0, 0};
  const bool transposes = source_axis && x.src_stride == kBytes;
  constexpr int64_t kHeight = kBytes <= 2 ? 128 : kBytes <= 8 ? 64 : 32;
  const int64_t tallest = source_axis ? std::max(kHeight, kArea / x.size / 16 * 16) : kTaskBytes / kBytes;
  const int height = static_cast<int>(std::min(y.size, tallest));
  const int width = static_cast<int>(std::clamp<int64_t>(kArea / height, 1, x.size));

  Odometer tiles;
  tiles.add({ceil_div(y.size, height), y.src_stride * height, y.dst_stride * height}, 0, height);
  for (size_t d = 1; d < layout.axes.size(); ++d) {
    d == x_axis ? tiles.add({ceil_div(x.size, width), x.src_stride * width, x.dst_stride * width}, width, 0)
                : tiles.add(layout.axes[d]);
  }
  const bool uncached = tiles.count() * width * height * kBytes >= kUncachedBytes;
  parallel_for(tiles.count(), ceil_div(kTaskBytes, width * height * kBytes), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const Place place = tiles[index];
      const CopyAxis across{std::min<int64_t>(width, x.size - place.x), x.src_stride, x.dst_stride};
      const CopyAxis down{std::min<int64_t>(height, y.size - place.y), y.src_stride, y.dst_stride};
      (transposes ? transpose_tile<E> : copy_plane<E>)(layout.src + place.src, layout.dst + place.dst, across,
                                                       down, uncached);
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
  });
}

// Page faults take longer than the copy if a large destination is new, so ask for fewer, as NumPy does.
void prefer_huge_pages(const CopyLayout& layout) {
  int64_t bytes = layout.element_bytes;
  for (const CopyAxis& axis : layout.axes) {
    if (axis.dst_stride != bytes) return;
    bytes *= axis.size;
  }
  constexpr int64_t kPage = 2 << 20;
  const int64_t head = -reinterpret_cast<uintptr_t>(layout.dst) % kPage;
  if (bytes >= 32 * kPage) madvise(layout.dst + head, (bytes - head) / kPage * kPage, MADV_HUGEPAGE);
}

}  // namespace

void copy_cpu(const CopyParams& params) {
  const CopyLayout layout = simplify(params);
  if (layout.axes.empty()) return;
  prefer_huge_pages(layout);
  dispatch_width(layout.element_bytes, [&](auto zero) { copy_layout<decltype(zero)>(layout); });
}

}  // namespace repro
