// The transposition, as the two phases of one thread. The host compiles it too.
// Tiling: aligned 16-byte chunks of the source go to shared memory as they are. Each thread then gathers the
//   elements of an aligned 16-byte chunk of the destination, so no alignment costs a narrow global access.
// Bound: memory; shared memory has five times the bandwidth that a gather of single bytes needs.
// Limits: the destination is contiguous along y.
#pragma once

#include "transpose/direct.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#include "common/ptx_sm80.cuh"
#define REPRO_COPY_ASYNC
#endif

namespace repro {

template <class E>
class TileCopy {
  static constexpr int kChunk = sizeof(Chunk), kBytes = sizeof(E), kCount = kChunk / kBytes;

 public:
  REPRO_HD TileCopy(const CopyPlan& plan, int64_t block, char* shared)
      : tile_(plan.tile), end_(plan.src_end), shared_(shared) {
    const Place place = plan.places[block];
    src_ = plan.src + place.src - tile_.halo * tile_.y.src_stride;
    dst_ = plan.dst + place.dst;
    origin_ = tile_.x.src_stride == kBytes ? misalignment(src_) : 0;
    width_ = static_cast<int>(lesser<int64_t>(tile_.width.value, tile_.x.size - place.x));
    first_line_ = static_cast<int>(greater<int64_t>(tile_.halo - place.y, 0));
    end_line_ = tile_.halo + static_cast<int>(lesser<int64_t>(tile_.height, tile_.y.size - place.y));
  }

  REPRO_HD void load(int thread) const {
    if (tile_.x.src_stride != kBytes) {
      load_strided(thread);
    } else if (tile_.dense) {
      const int end = origin_ + end_line_ * tile_.pitch;
      const int begin = (origin_ + first_line_ * tile_.pitch) & -kChunk;
      for (int at = begin + thread * kChunk; at < end; at += kCopyThreads * kChunk) {
        load_chunk(at, src_ + (at - origin_));
      }
    } else {
      const int end = end_line_ * tile_.chunks.value;
      for (int i = first_line_ * tile_.chunks.value + thread; i < end; i += kCopyThreads) {
        const auto [line, chunk] = tile_.chunks.divide(i);
        const int start = origin_ + line * tile_.pitch, at = chunk * kChunk - (start & (kChunk - 1));
        if (at < width_ * kBytes) load_chunk(start + at, src_ + line * tile_.y.src_stride + at);
      }
    }
#ifdef REPRO_COPY_ASYNC
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
#endif
  }

  // Each x is a row of the destination. An unaligned row starts early, in the halo, and ends as early.
  REPRO_HD void store_rows(int thread) const {
    const int lanes = 1 << tile_.lane_shift;
    for (int i = thread; i < tile_.width.value * (tile_.height / kCount); i += kCopyThreads) {
      const auto [group, x] = tile_.width.divide(i >> tile_.lane_shift);
      if (x >= width_) continue;
      char* row = dst_ + x * tile_.x.dst_stride;
      const int early = tile_.halo ? misalignment(row, tile_.halo * kBytes) / kBytes : 0;
      const int y = (group * lanes + (i & (lanes - 1))) * kCount - early, line = y + tile_.halo;
      const int at = origin_ + line * tile_.pitch + x * kBytes;
      E* target = reinterpret_cast<E*>(row) + y;
      if (line >= first_line_ && line + kCount <= end_line_) {
        store_chunk(target, [&](int j) { return element(at + j * tile_.pitch); });
      } else {
        for (int j = greater(first_line_ - line, 0); j < lesser(end_line_ - line, +kCount); ++j) {
          target[j] = element(at + j * tile_.pitch);
        }
      }
    }
  }

  // The tile holds all of y, and is one run of the destination.
  REPRO_HD void store_interleaved(int thread) const {
    const int count = width_ * tile_.height, wrap = kBytes - tile_.height * tile_.pitch;
    for (int i = thread * kCount - misalignment(dst_) / kBytes; i < count; i += kCopyThreads * kCount) {
      const int first = greater(i, 0);
      const Division<int> start = tile_.narrow.divide(first);
      int line = start.remainder, at = origin_ + line * tile_.pitch + start.quotient * kBytes;
      const auto next = [&](int) {
        const E value = element(at);
        at += tile_.pitch;
        if (++line == tile_.height) line = 0, at += wrap;
        return value;
      };
      E* target = reinterpret_cast<E*>(dst_);
      if (i >= 0 && i + kCount <= count) {
        store_chunk(target + i, next);
      } else {
        for (int j = first; j < lesser(i + kCount, count); ++j) target[j] = next(j);
      }
    }
  }

 private:
  REPRO_HD char* skewed(int at) const { return shared_ + (at + (at >> tile_.skew_shift) * kChunk); }
  REPRO_HD E element(int at) const { return *reinterpret_cast<const E*>(skewed(at)); }

  // Reads nothing past the source's last element, as its allocation may end there.
  REPRO_HD void load_chunk(int at, const char* source) const {
    if (source + kChunk > end_) {
      for (int i = 0; source + i < end_; ++i) skewed(at)[i] = source[i];
      return;
    }
#ifdef REPRO_COPY_ASYNC
    ptx::cp_async(ptx::shared_address(skewed(at)), source);
#else
    *reinterpret_cast<Chunk*>(skewed(at)) = *reinterpret_cast<const Chunk*>(source);
#endif
  }

  REPRO_HD void load_strided(int thread) const {
    const int end = end_line_ * tile_.width.value;
    for (int i = first_line_ * tile_.width.value + thread; i < end; i += kCopyThreads) {
      const auto [line, x] = tile_.width.divide(i);
      if (x >= width_) continue;
      *reinterpret_cast<E*>(skewed(line * tile_.pitch + x * kBytes)) =
          *reinterpret_cast<const E*>(src_ + line * tile_.y.src_stride + x * tile_.x.src_stride);
    }
  }

  template <class Next>
  REPRO_HD static void store_chunk(E* target, const Next& next) {
    Chunk chunk{};
    if constexpr (kBytes == kChunk) {
      chunk = next(0);
    } else {
      REPRO_UNROLL
      for (int j = 0; j < kCount; ++j) {
        const E value = next(j);
        chunk.words[j * kBytes / 4] |= static_cast<uint32_t>(value) << (j * kBytes % 4 * 8);
        if constexpr (kBytes == 8) chunk.words[2 * j + 1] = static_cast<uint32_t>(value >> 32);
      }
    }
#ifdef __CUDA_ARCH__
    __stcs(reinterpret_cast<uint4*>(target), reinterpret_cast<uint4&>(chunk));
#else
    *reinterpret_cast<Chunk*>(target) = chunk;
#endif
  }

  const CopyTile& tile_;
  const char* const& end_;
  char* shared_;
  const char* src_;  // of line 0, the halo's first, which need not exist
  char* dst_;
  int origin_;                 // where line 0 starts in shared memory, before the skew
  int width_;                  // of this tile, which may be cut off
  int first_line_, end_line_;  // those that exist
};

}  // namespace repro
