// The copy through shared memory, as the two phases of one thread. The host compiles it too.
// Tiling: aligned 16-byte chunks of the source's lines go to shared memory as they are. Each thread then
//   gathers the elements of an aligned chunk of a row, so no alignment costs a narrow global access.
// Bound: memory, and for single bytes also the gather's instructions.
// Limits: the destination is contiguous along some axis.
#pragma once

#include "transpose/plan.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#include "common/ptx_sm80.cuh"
#define REPRO_COPY_ASYNC
#endif

namespace repro {

// A row of several axes looks up its elements' places in a table.
template <class E, bool kHasTable>
class TileCopy {
  static constexpr int kChunk = sizeof(Chunk), kBytes = sizeof(E), kCount = kChunk / kBytes;
  static constexpr int kGroup = table_group(kCount);

 public:
  REPRO_HD TileCopy(const CopyPlan& plan, int64_t block, char* shared)
      : tile_(plan.tile), end_(plan.src_end), shared_(shared) {
    const Place place = plan.places[block];
    const int64_t back_x = greater<int64_t>(place.x - tile_.x.last, 0);
    const int64_t back_y = greater<int64_t>(place.y - tile_.y.last, 0);
    src_ = plan.src + place.src - back_x * tile_.x.src_stride - back_y * tile_.y.src_stride;
    dst_ = plan.dst + place.dst - back_x * tile_.x.dst_stride - back_y * tile_.y.dst_stride;
    origin_ = misalignment(src_);
    head_ = tile_.trims && place.y > 0 ? kSector : kChunk;
    tail_ = tile_.trims && place.y < tile_.y.last ? kSector : kChunk;
  }

  REPRO_HD void load(int thread) const {
    for (int i = thread; i < tile_.lines.count() * tile_.line_chunks.value; i += kCopyThreads) {
      const auto [line, chunk] = tile_.line_chunks.divide(i);
      const auto offsets = tile_.lines[line];
      const int start = origin_ + offsets.shared, at = chunk * kChunk - (start & (kChunk - 1));
      if (at < tile_.line_bytes) load_chunk(swizzled(start + at), src_ + offsets.global + at);
    }
    for (int i = thread; kHasTable && i < ceil_div(tile_.period.value, kCount) * kGroup; i += kCopyThreads)
      table()[i] = tile_.row[i / kGroup * kCount + i % kGroup].shared;
#ifdef REPRO_COPY_ASYNC
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
#endif
  }

  REPRO_HD void store(int thread) const {
    const int bytes = tile_.row.count() * kBytes;
    for (int i = thread; i < tile_.rows.count() * tile_.row_chunks.value; i += kCopyThreads) {
      const auto [row, chunk] = tile_.row_chunks.divide(i);
      const auto offsets = tile_.rows[row];
      char* start = dst_ + offsets.global;
      const int late = misalignment(start, kSector), at = chunk * kChunk - late;
      if (at >= (-late & (head_ - 1)) && at + kChunk <= bytes - ((late + bytes) & (tail_ - 1)))
        *reinterpret_cast<Chunk*>(start + at) = gather(origin_ + offsets.shared, unsigned(at) / kBytes);
    }
    if (kCount > 1 && !tile_.rows_are_aligned && (head_ == kChunk || tail_ == kChunk)) store_ends(thread);
  }

 private:
  REPRO_HD char* swizzled(int at) const { return shared_ + (at ^ (at >> tile_.swizzle & 7 * kChunk)); }
  REPRO_HD uint16_t* table() const { return reinterpret_cast<uint16_t*>(shared_ + tile_.table_at); }

  // Element first + j of the row that starts at `row` in shared memory. j is below kCount.
  REPRO_HD E element(int row, int first, int j = 0) const {
    if (!kHasTable) return *reinterpret_cast<const E*>(swizzled(row + (first + j) * tile_.period_step));
    const auto [periods, rest] = tile_.period.divide(first);
    const int place = table()[unsigned(rest) / kCount * kGroup + unsigned(rest) % kCount + j];
    return *reinterpret_cast<const E*>(swizzled(row + periods * tile_.period_step + place));
  }

  REPRO_HD Chunk gather(int row, int first) const {
    if constexpr (kBytes == kChunk) {
      return element(row, first);
    } else {
      Chunk chunk{};
      REPRO_UNROLL
      for (int j = 0; j < kCount; ++j) {
        const E value = element(row, first, j);
        chunk.words[j * kBytes / 4] |= static_cast<uint32_t>(value) << (j * kBytes % 4 * 8);
        if constexpr (kBytes == 8) chunk.words[2 * j + 1] = static_cast<uint32_t>(value >> 32);
      }
      return chunk;
    }
  }

  // The elements before a row's first whole chunk and after its last one, unless another tile has those.
  REPRO_HD void store_ends(int thread) const {
    const int length = tile_.row.count();
    for (unsigned i = thread; i < unsigned(tile_.rows.count()) * kCount; i += kCopyThreads) {
      const auto offsets = tile_.rows[i / kCount];
      E* start = reinterpret_cast<E*>(dst_ + offsets.global);
      const int late = misalignment(start) / kBytes, row = origin_ + offsets.shared;
      const int head = i % kCount, tail = length - ((late + length) & (kCount - 1)) + head;
      if (head_ == kChunk && head < lesser(-late & (kCount - 1), length)) start[head] = element(row, head);
      if (tail_ == kChunk && tail >= 0 && tail < length) start[tail] = element(row, tail);
    }
  }

  // Reads nothing past the source's last element, as its allocation may end there.
  REPRO_HD void load_chunk(char* target, const char* source) const {
    if (source + kChunk > end_) {
      for (int i = 0; source + i < end_; ++i) target[i] = source[i];
      return;
    }
#ifdef REPRO_COPY_ASYNC
    ptx::cp_async(ptx::shared_address(target), source);
#else
    *reinterpret_cast<Chunk*>(target) = *reinterpret_cast<const Chunk*>(source);
#endif
  }

  const CopyTile& tile_;
  const char* const& end_;
  char* shared_;
  const char* src_;
  char* dst_;
  int origin_;       // where the first line starts in shared memory, before the swizzle
  int head_, tail_;  // the whole chunks of a row start and end at multiples of these
};

}  // namespace repro
