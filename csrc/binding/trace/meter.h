// Queues tensors for the kernel of measure/, which writes what it finds straight to the host's memory.
#pragma once

#include <c10/core/Event.h>

#include "binding/fusion/tensor.h"
#include "measure/measure.h"

namespace repro::binding::trace {

// A tensor's values without the tensor, whose references autograd counts and whose sizes may change.
struct View {
  explicit View(const at::Tensor& x) : storage(x.storage()), geometry(fusion::Geometry::of(x)) {}

  int64_t bytes() const { return c10::multiply_integers(geometry.sizes) * c10::elementSize(geometry.dtype); }

  c10::Storage storage;
  fusion::Geometry geometry;
};

// One tensor's place on a sheet. It has values once that has arrived.
class Reading {
 public:
  Reading() = default;
  Reading(measure::Part* parts, int count) : parts_(parts), count_(count) {}

  explicit operator bool() const { return parts_; }
  double squares() const;
  int flaws() const;
  const float* samples() const { return reinterpret_cast<const float*>(parts_ + count_); }

 private:
  friend class Meter;
  measure::Part* parts_ = nullptr;
  int count_ = 0;
};

// The memory of many readings.
class Sheet {
 public:
  ~Sheet();  // it waits for the kernels that still write there

  bool has_arrived() const;
  void wait() const;  // for its kernels, but not for the work that was queued after them

 private:
  friend class Meter;
  struct Pages {
    std::vector<at::Tensor> all;
    int64_t used = 0;  // bytes of the last
  };

  void* take(int64_t bytes, bool is_pinned);
  void seal();

  Pages plain_, pinned_;
  std::vector<c10::Stream> streams_;  // whose kernels have no event yet
  std::vector<c10::Event> events_;
};

class Meter {
 public:
  explicit Meter(int samples) : samples_(samples) {}

  // The stream of the next launches on a GPU. Nothing may be queued for another one.
  void use(c10::Stream stream);
  const std::optional<c10::Stream>& stream() const { return stream_; }

  // The tensor must keep its values until `launch`.
  Reading add(const View& view);
  void launch();

  bool is_queued(const c10::Storage& storage) const;
  bool is_full() const { return queue_.size() >= measure::kMaxJobs || queued_bytes_ >= kMaxQueuedBytes; }

  // Launches what is queued, and hands over all readings since the last time.
  std::unique_ptr<Sheet> send();
  // Launches what is queued, and waits for all readings so far.
  void wait();

 private:
  static constexpr int64_t kMaxQueuedBytes = 1 << 27;  // which the queue keeps alive

  void run(const measure::Params& params, bool on_gpu);

  const int samples_;
  std::optional<c10::Stream> stream_;
  Stream raw_stream_ = nullptr;
  std::vector<std::pair<View, Reading>> queue_;
  int64_t queued_bytes_ = 0;
  std::unique_ptr<Sheet> sheet_ = std::make_unique<Sheet>();
};

}  // namespace repro::binding::trace
