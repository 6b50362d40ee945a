// What the guard's hook reads from the arguments of a call, whether torch passes them typed or as IValues.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/IListRef.h>
#include <ATen/core/ivalue.h>
#include <c10/util/bit_cast.h>
#include <torch/version.h>

namespace repro::binding {

inline bool is_dense(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested();
}

// A newer torch has no named tensors.
template <class Tensor>
auto has_names(const Tensor& tensor) -> decltype(tensor.has_names()) {
  return tensor.has_names();
}
template <class... Tensor>
bool has_names(const Tensor&...) {
  return false;
}

// Whether a call is for a CPU or CUDA kernel. A meta tensor's sizes may be symbols, which cannot be read.
C10_ALWAYS_INLINE bool is_on_device(c10::DispatchKeySet keys) {
  const c10::DispatchKey backend = keys.highestPriorityTypeId();
  return backend == c10::DispatchKey::CPU || backend == c10::DispatchKey::CUDA;
}

template <class T>
constexpr bool kIsTuple = false;
template <class... Items>
constexpr bool kIsTuple<std::tuple<Items...>> = true;

using OptionalTensors = c10::List<std::optional<at::Tensor>>;

// Whether `test` holds for a dense tensor in this argument or result.
template <class Argument, class Test>
bool any_tensor(const Argument& argument, const Test& test) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    return is_dense(argument) && test(argument);
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    return argument && any_tensor(*argument, test);
  } else if constexpr (std::is_same_v<Argument, c10::IValue>) {
    if (argument.isTensor()) return any_tensor(argument.toTensor(), test);
    return argument.isList() && any_tensor(argument.toListRef(), test);
  } else if constexpr (kIsTuple<Argument>) {
    return std::apply([&](const auto&... items) { return (any_tensor(items, test) || ...); }, argument);
  } else if constexpr (std::is_same_v<Argument, OptionalTensors>) {
    return any_tensor(c10::IValue(argument), test);
  } else if constexpr (std::is_same_v<Argument, at::ITensorListRef> ||
                       std::is_same_v<Argument, at::ArrayRef<c10::IValue>>) {
    for (const auto& item : argument) {
      if (any_tensor(item, test)) return true;
    }
  }
  return false;
}

// The number of elements, or the distance from the first to the last in memory if that is greater.
inline int64_t extent(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_contiguous()) return tensor.numel();
  int64_t span = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) span += (tensor.sizes()[d] - 1) * tensor.strides()[d];
  return tensor.numel() > 0 ? std::max(span, tensor.numel()) : 0;
}

// A quick test that is true of every argument with a tensor of this extent: its storage must be as long.
template <class Argument>
[[gnu::flatten]] inline bool may_be_large(const Argument& argument, int64_t limit) {
  return any_tensor(argument, [limit](const at::Tensor& x) {
    const c10::Storage& storage = x.unsafeGetTensorImpl()->unsafe_storage();
    return x.numel() >= limit || !storage || static_cast<int64_t>(storage.nbytes()) >= limit;
  });
}

// A rough bound on the size of any result: the square of the largest tensor's, times all whole numbers.
// `result_extent` in repro/runtime/prediction.py looks closer at the calls that reach the limit here.
class ResultBound {
 public:
  explicit ResultBound(at::ArrayRef<c10::IValue> arguments) { add(arguments); }
  double elements() const { return largest_ * largest_ * numbers_; }

 private:
  void add(at::ArrayRef<c10::IValue> values) {
    for (const c10::IValue& value : values) {
      if (value.isList()) add(value.toListRef());
      if (value.isInt()) numbers_ *= std::max<int64_t>(value.toInt(), 1);
      if (value.isTensor() && is_dense(value.toTensor()))
        largest_ = std::max<double>(largest_, value.toTensor().numel());
    }
  }

  double largest_ = 1, numbers_ = 1;
};

// The numbers that tell one kind of call from another: shapes, strides, dtypes, arguments and torch's flags.
// An argument gives the same numbers typed as it does as an IValue.
class Kind {
 public:
  using Words = c10::SmallVector<int64_t, 96>;

  // Without `exact_scalars`, numbers other than 0 and 1 are alike, so a new learning rate is no new kind.
  Kind(int64_t operator_index, bool exact_scalars) : exact_scalars_(exact_scalars) {
    const at::Context& context = at::globalContext();
    push(operator_index << 6 | context.userEnabledCuDNN() | context.benchmarkCuDNN() << 1 |
         context.deterministicCuDNN() << 2 | context.deterministicAlgorithms() << 3 |
         context.allowFP16AccumulationCuBLAS() << 4 | at::GradMode::is_enabled() << 5);
  }

  // `is_scalar` says that the schema calls this argument a Scalar, which may also hold an integer.
  void add_value(const c10::IValue& value, bool is_scalar) {
    if (value.isTensor()) return add(value.toTensor());
    if (value.isList()) {
      push(value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) add_value(item, is_scalar);
    } else if (value.isDouble() || (is_scalar && !exact_scalars_ && value.isInt())) {
      const double number = value.isDouble() ? value.toDouble() : value.toInt();
      push(exact_scalars_ ? c10::bit_cast<int64_t>(number) : (number == 0) + 2 * (number == 1));
    } else if (value.isInt() || value.isBool()) {
      push(value.isInt() ? value.toInt() : value.toBool());
    } else {
      push(value.isString() ? std::hash<std::string>()(value.toStringRef()) : INT64_MIN + value.isNone());
    }
  }

  // A Python number in the place of a tensor arrives as a wrapped tensor, whose value is not in the kind.
  void add(const at::Tensor& tensor) {
    if (!is_dense(tensor)) return push(INT64_MIN + !tensor.defined());
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const at::IntArrayRef sizes = impl.sizes(), strides = impl.strides();
    const int64_t dtype = static_cast<int64_t>(tensor.scalar_type());
    push(sizes.size() | dtype << 16 | (impl.device().index() + int64_t{1}) << 24 |
         impl.storage_offset() % kAlignment << 40 | int64_t{impl.requires_grad()} << 48 |
         int64_t{impl.is_wrapped_number()} << 49);
    for (size_t d = 0; d < sizes.size(); ++d) {
      push(sizes[d]);
      push(strides[d]);
    }
    if (tensor.scalar_type() == at::kFloat && !std::exchange(has_float32_, true)) push(float32_settings());
  }

  void add(const std::optional<at::Tensor>& tensor) { tensor ? add(*tensor) : push(INT64_MIN + 1); }
  void add(const c10::SymInt& number) { push(number.expect_int()); }
  void add(const at::ITensorListRef& tensors) { add_list(tensors); }
  void add(c10::SymIntArrayRef numbers) { add_list(numbers); }
  void add(at::IntArrayRef numbers) { add_list(numbers); }

  void add(at::OptionalSymIntArrayRef numbers) { numbers ? add_list(*numbers) : push(INT64_MIN + 1); }
  template <size_t kCount>
  void add(const std::array<bool, kCount>& mask) {
    add_list(mask);
  }

  template <class Other>
  void add(const Other& other) {
    add_value(c10::IValue(other), std::is_same_v<Other, at::Scalar>);
  }

  const Words& words() const { return words_; }
  uint64_t hash() const { return hash_; }

  C10_ALWAYS_INLINE void push(int64_t word) {
    words_.push_back(word);
    hash_ = ((hash_ << 23 | hash_ >> 41) ^ word) * 0x9E3779B97F4A7C15;
  }

 private:
  static constexpr int64_t kAlignment = 16;  // in elements; no kernel tells coarser alignments apart

  static int64_t float32_settings() {
    const at::Context& context = at::globalContext();
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 8
    return 8 * context.allowTF32CuDNN() + context.allowTF32CuBLAS();
#elif TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 9
    return 8 * (context.float32Precision("cuda", "conv") == "tf32") +
           (context.float32Precision("cuda", "matmul") == "tf32");
#else
    return 8 * static_cast<int>(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV)) +
           static_cast<int>(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL));
#endif
  }

  template <class List>
  void add_list(const List& items) {
    push(items.size());
    for (const auto& item : items) add(item);
  }

  Words words_;
  uint64_t hash_ = 0;
  const bool exact_scalars_;
  bool has_float32_ = false;
};

}  // namespace repro::binding
