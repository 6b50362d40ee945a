#include "binding/trace/meter.h"

#include <ATen/ops/empty.h>

#include "binding/launch.h"
#include "binding/python.h"

namespace repro::binding::trace {
namespace {

using measure::Element;
using Axes = c10::SmallVector<measure::Axis, 6>;

constexpr int64_t kPinnedPageBytes = 1 << 18, kPlainPageBytes = 1 << 12;

// A complex number is two elements. Any other dtype that the kernel lacks is read as a signed integer.
Element element_of(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kHalf:
      return Element::kF16;
    case at::kBFloat16:
      return Element::kBF16;
    case at::kFloat:
      return Element::kF32;
    case at::kDouble:
      return Element::kF64;
    case at::kByte:
      return Element::kU8;
    default:
      const size_t size = c10::elementSize(dtype);
      return size == 1 ? Element::kI8 : size == 2 ? Element::kI16 : size == 4 ? Element::kI32 : Element::kI64;
  }
}

// Joins the axes that continue each other. None are left if the elements are all neighbours.
Axes merged(const Axes& axes) {
  Axes joined;
  for (const measure::Axis& axis : axes) {
    if (axis.size == 1) continue;
    if (!joined.empty() && axis.stride == joined.back().size * joined.back().stride) {
      joined.back().size *= axis.size;
    } else {
      joined.push_back(axis);
    }
  }
  if (joined.size() == 1 && joined[0].stride == 1) joined.clear();
  return joined;
}

// False if there is no room for it. A tensor whose memory has been freed, as by FSDP, reads as zeros.
bool add_job(measure::Params& params, const View& view, measure::Part* parts, int blocks) {
  const fusion::Geometry& geometry = view.geometry;
  const int64_t itemsize = c10::elementSize(geometry.dtype), pair = 1 + c10::isComplexType(geometry.dtype);
  Axes axes{{pair, 1}};
  int64_t count = pair, last = geometry.offset;
  for (size_t d = geometry.sizes.size(); d-- > 0;) {
    axes.push_back({geometry.sizes[d], geometry.strides[d] * pair});
    count *= geometry.sizes[d], last += (geometry.sizes[d] - 1) * geometry.strides[d];
  }
  const char* data = static_cast<const char*>(view.storage.data());
  if (!data || (last + 1) * itemsize > static_cast<int64_t>(view.storage.nbytes())) {
    std::memset(parts, 0, blocks * sizeof(measure::Part) + params.samples * sizeof(float));
    return true;
  }
  const Axes own_order = merged(axes);
  Axes memory_order = own_order;
  std::sort(memory_order.begin(), memory_order.end(), [](auto a, auto b) { return a.stride < b.stride; });
  memory_order = merged(memory_order);
  const size_t rank = own_order.size() + memory_order.size();
  TORCH_CHECK(rank <= measure::kMaxAxes, "a tensor with ", geometry.sizes.size(), " axes cannot be measured");
  if (params.job_count == measure::kMaxJobs || params.axis_count + rank > measure::kMaxAxes) return false;
  params.jobs[params.job_count++] = {data + geometry.offset * itemsize,
                                     parts,
                                     count,
                                     std::exchange(params.blocks, params.blocks + blocks),
                                     element_of(geometry.dtype),
                                     static_cast<uint8_t>(params.axis_count),
                                     static_cast<uint8_t>(memory_order.size()),
                                     static_cast<uint8_t>(own_order.size())};
  for (const measure::Axis& axis : memory_order) params.axes[params.axis_count++] = axis;
  for (const measure::Axis& axis : own_order) params.axes[params.axis_count++] = axis;
  return true;
}

}  // namespace

double Reading::squares() const {
  double sum = 0;
  for (int i = 0; i < count_; ++i) sum += parts_[i].squares;
  return sum;
}

int Reading::flaws() const {
  int64_t bits = 0;
  for (int i = 0; i < count_; ++i) bits |= parts_[i].flaws;
  return bits & measure::kNan ? measure::kNan : static_cast<int>(bits);
}

Sheet::~Sheet() {
  try {
    seal();
    wait();
  } catch (const std::exception&) {  // the GPU is lost, and writes no more
  }
}

bool Sheet::has_arrived() const {
  return std::all_of(events_.begin(), events_.end(), [](const c10::Event& each) { return each.query(); });
}

void Sheet::wait() const {
  if (has_arrived()) return;
  std::optional<py::gil_scoped_release> no_gil;
  if (PyGILState_Check()) no_gil.emplace();
  for (const c10::Event& event : events_) event.synchronize();
}

void* Sheet::take(int64_t bytes, bool is_pinned) {
  Pages& pages = is_pinned ? pinned_ : plain_;
  bytes = round_up(bytes, sizeof(measure::Part));
  if (pages.all.empty() || pages.used + bytes > pages.all.back().numel()) {
    const Unseen unseen;
    const int64_t size = std::max(bytes, is_pinned ? kPinnedPageBytes : kPlainPageBytes);
    pages.all.push_back(at::empty({size}, at::dtype(at::kByte).device(at::kCPU).pinned_memory(is_pinned)));
    pages.used = 0;
  }
  return static_cast<char*>(pages.all.back().data_ptr()) + std::exchange(pages.used, pages.used + bytes);
}

void Sheet::seal() {
  for (const c10::Stream& stream : std::exchange(streams_, {}))
    events_.emplace_back(c10::kCUDA).record(stream);
}

void Meter::use(c10::Stream stream) {
  if (stream_ == stream) return;
  launch();
  stream_ = stream, raw_stream_ = current_stream(stream.device_index());
}

Reading Meter::add(const View& view) {
  const int blocks = measure::blocks_for(view.bytes());
  void* room = sheet_->take(blocks * sizeof(measure::Part) + samples_ * sizeof(float),
                            view.storage.device().is_cuda());
  queued_bytes_ += view.bytes();
  return queue_.emplace_back(view, Reading(static_cast<measure::Part*>(room), blocks)).second;
}

bool Meter::is_queued(const c10::Storage& storage) const {
  return std::any_of(queue_.begin(), queue_.end(),
                     [&](const auto& each) { return each.first.storage.is_alias_of(storage); });
}

void Meter::launch() {
  if (queue_.empty()) return;
  for (const bool on_gpu : {true, false}) {
    measure::Params params;
    params.samples = samples_;
    for (const auto& [view, reading] : queue_) {
      if (view.storage.device().is_cuda() != on_gpu) continue;
      TORCH_INTERNAL_ASSERT(!on_gpu || (stream_ && stream_->device() == view.storage.device()));
      while (!add_job(params, view, reading.parts_, reading.count_)) {
        run(params, on_gpu);
        params.job_count = params.axis_count = params.blocks = 0;
      }
    }
    if (params.job_count) run(params, on_gpu);
  }
  queue_.clear();
  queued_bytes_ = 0;
}

void Meter::run(const measure::Params& params, bool on_gpu) {
  if (!on_gpu) return measure::run(params, CpuGrid{});
#ifdef REPRO_CUDA
  const c10::DeviceGuard guard(stream_->device());
  auto& streams = sheet_->streams_;
  if (std::find(streams.begin(), streams.end(), *stream_) == streams.end()) streams.push_back(*stream_);
  measure::run(params, GpuGrid{{}, raw_stream_});
#else
  TORCH_CHECK(false, "the native kernels were built without CUDA");
#endif
}

std::unique_ptr<Sheet> Meter::send() {
  launch();
  sheet_->seal();
  return std::exchange(sheet_, std::make_unique<Sheet>());
}

void Meter::wait() {
  launch();
  sheet_->seal();
  sheet_->wait();
}

}  // namespace repro::binding::trace
