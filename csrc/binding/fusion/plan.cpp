#include "binding/fusion/plan.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/StreamGuard.h>

#include "binding/exports.h"
#include "binding/fusion/driver.h"
#include "binding/launch.h"

namespace repro::binding::fusion {

c10::Storage allocate(int64_t bytes, c10::Device device) {
  at::Allocator* allocator =
      device.is_cpu() ? c10::GetCPUAllocator() : at::detail::getCUDAHooks().getCUDADeviceAllocator();
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, allocator, true);
}

void copy_on(c10::Device device, const CopyParams& params) {
  if (device.is_cpu()) return copy_cpu(params);
#ifdef REPRO_CUDA
  copy_cuda(params, current_stream(device.index()));
#endif
}

Plan::Plan(const py::handle& planned)
    : calls(planned.attr("calls").cast<std::string>()),
      allocations(planned.attr("allocations").cast<std::vector<int64_t>>()) {
  using Numbers = std::vector<int64_t>;
  for (const py::handle each : planned.attr("results")) {
    const auto [value, slot, start, layout] = each.cast<std::tuple<size_t, size_t, int64_t, py::object>>();
    results.push_back({value, slot, start, {}});
    for (const py::handle axis : layout) {
      for (const int64_t number : axis.cast<Numbers>()) results.back().layout.push_back(number);
    }
  }
  for (const py::handle step : planned.attr("steps")) {
    const auto read = [&](const char* name, auto& into) {
      into = step.attr(name).cast<std::decay_t<decltype(into)>>();
    };
    if (py::hasattr(step, "function")) {
      Kernel kernel{};
      kernel.function = step.attr("function");
      read("stand_in", kernel.stand_in), read("blocks", kernel.blocks), read("threads", kernel.threads);
      read("params", kernel.own.second), read("addresses", kernel.addresses), read("numbers", kernel.numbers);
      for (const Address& address : kernel.addresses) last_uses_[address.first] = steps_.size();
      steps_.emplace_back(std::move(kernel));
    } else {
      Copy copy{};
      read("source", copy.source), read("destination", copy.destination);
      read("itemsize", copy.params.element_bytes);
      for (const Numbers& axis : step.attr("axes").cast<std::vector<Numbers>>())
        copy.params.axes.push_back({axis[0], axis[1], axis[2]});
      last_uses_[copy.source.first] = last_uses_[copy.destination.first] = steps_.size();
      steps_.emplace_back(std::move(copy));
    }
  }
  for (const Result& result : results) last_uses_.erase(result.slot);
}

bool Plan::update() {
  bool has_asked = false;
  for (auto& step : steps_) {
    Kernel* kernel = std::get_if<Kernel>(&step);
    if (!kernel || kernel->own.first) continue;
    const py::gil_scoped_acquire gil;
    kernel->own.first = kernel->function.attr("address")().cast<uintptr_t>();
    has_asked = true;
  }
  return has_asked;
}

void Plan::run(at::ArrayRef<ValuePtr> values, c10::SmallVectorImpl<Slot>& slots, c10::Stream stream) const {
  const c10::Device device = stream.device();
  const c10::StreamGuard on_stream(stream);
  const auto allocated = [&](size_t index) -> const Slot& {
    if (!slots[index].storage) slots[index].storage = allocate(allocations[index - values.size()], device);
    return slots[index];
  };
  const auto resolve = [&](Address address) {
    const Slot& slot = allocated(address.first);
    return static_cast<char*>(const_cast<void*>(slot.storage.data())) + slot.start + address.second;
  };
  const auto free_before = [&](size_t step) {
    for (const auto& [slot, last] : last_uses_) {
      if (slot >= values.size() && last < step) slots[slot].storage = {};
    }
  };
  if (device.is_cuda()) need_context(device.index());
  for (const auto& step : steps_) {
    free_before(&step - steps_.data());
    if (const Copy* copy = std::get_if<Copy>(&step)) {
      CopyParams params = copy->params;
      params.src = resolve(copy->source), params.dst = resolve(copy->destination);
      copy_on(device, params);
      continue;
    }
    const Kernel& kernel = std::get<Kernel>(step);
    const auto& [function, bytes] = kernel.own.first ? kernel.own : kernel.stand_in;
    c10::SmallVector<uint64_t, 128> params((bytes.size() + 7) / 8);
    std::memcpy(params.data(), bytes.data(), bytes.size());
    uint64_t* next = params.data();
    for (const Address& address : kernel.addresses) *next++ = reinterpret_cast<uintptr_t>(resolve(address));
    for (const auto& [value, which, form] : kernel.numbers) {
      const double wide = values[value]->numbers[which];
      const auto narrow = static_cast<float>(Number{form} == Number::kReciprocal ? 1 / wide : wide);
      Number{form} == Number::kDouble ? std::memcpy(next++, &wide, 8) : std::memcpy(next++, &narrow, 4);
    }
    if (device.is_cpu()) {
      reinterpret_cast<void (*)(const void*, unsigned)>(function)(params.data(), kernel.blocks);
    } else {
      launch_kernel(reinterpret_cast<void*>(function), kernel.blocks, kernel.threads, params.data(),
                    current_stream(device.index()));
    }
  }
  for (const Result& result : results) allocated(result.slot);  // no kernel writes an empty one
}

}  // namespace repro::binding::fusion
