#include "binding/fusion/tensor.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/version.h>

namespace repro::binding::fusion {
namespace {

constexpr std::string_view kAddress = "a request for its memory";

auto& buffers = *new std::vector<std::weak_ptr<Buffer>>;
auto& gradients = *new std::vector<at::Tensor>;

c10::DispatchKeySet keys_for(c10::Device device) {
  return c10::DispatchKeySet(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
}

// torch asks `has_storage` or `storage` before it takes an address.
class Deferred final : public c10::TensorImpl {
 public:
  Deferred(std::shared_ptr<Buffer> buffer, at::ScalarType dtype, c10::Device device)
      : TensorImpl(keys_for(device), c10::scalarTypeToTypeMeta(dtype), device), buffer_(std::move(buffer)) {}

  void take_keys_of(const TensorImpl& base) {
    key_set_ = base.key_set();
    version_counter_ =
        is_inference() ? c10::VariableVersion(c10::VariableVersion::DISABLED) : c10::VariableVersion(0);
  }

  // Null if the buffer has been revealed, through this tensor or another.
  std::shared_ptr<Buffer> buffer() {
    if (buffer_ && (storage_ || !buffer_->value())) reveal();
    return buffer_;
  }

  bool has_storage() const override { return static_cast<bool>(storage()); }

  const c10::Storage& storage() const override {
    if (!storage_) const_cast<Deferred*>(this)->reveal();
    return storage_;
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allows_change) const override {
    const Lock lock;
    const auto shared = const_cast<Deferred*>(this)->buffer();
    if (!shared || is_python_dispatch() || c10::impl::TorchDispatchModeTLS::stack_len() > 0)
      return storage(), TensorImpl::shallow_copy_and_detach(version, allows_change);
    auto copy = c10::make_intrusive<Deferred>(shared, dtype().toScalarType(), device());
    copy_tensor_metadata(this, copy.get(), version, allows_change);
    return copy;
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allows_change) const override {
    return shallow_copy_and_detach(std::as_const(version), allows_change);
  }

  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) override {
    other->has_storage();
    const Lock lock;
    TensorImpl::shallow_copy_from(other);
    buffer_ = nullptr;
  }

  void release_resources() override {
    TensorImpl::release_resources();
    buffer_ = nullptr;
  }

 private:
  void reveal() {
    const Lock lock;
    if (const auto shared = buffer_; shared && !storage_) storage_ = shared->reveal(true, kAddress);
    buffer_ = nullptr;
  }

  std::shared_ptr<Buffer> buffer_;
};

// Before autograd adds to a gradient in place, it asks for the storage, unless someone else holds the tensor.
// So we hold gradients on their way. One that may become a parameter's `.grad` is computed at once.
void keep_from_autograd(const at::Tensor& gradient, Buffer& buffer) {
  const auto node = torch::autograd::get_current_node();
  if (!node || torch::autograd::get_current_graph_task_id() == -1) return;
  const auto accumulates = [&](const auto& each) {
    return each && each->sequence_nr() == UINT64_MAX && each->num_inputs() == 1 &&
           each->input_metadata(0).is_same_shape(gradient);
  };
  const auto& edges = node->next_edges();
  if (accumulates(node) ||
      std::any_of(edges.begin(), edges.end(), [&](const auto& edge) { return accumulates(edge.function); })) {
    buffer.reveal(false, "a parameter's gradient");
    return void(buffer_of(gradient));
  }
  static int last_pass = -1;
  if (const int pass = torch::autograd::get_current_graph_task_id(); std::exchange(last_pass, pass) != pass) {
    torch::autograd::Engine::get_default_engine().queue_callback([] {
      const Lock lock;
      std::exchange(gradients, {});
    });
  }
  gradients.push_back(gradient);
}

// From torch 2.10 on, a Python object holds a reference to its tensor for as long as the tensor lives.
bool has_python_object([[maybe_unused]] const at::Tensor& x) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 10
  return false;
#else
  return x.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
#endif
}

}  // namespace

std::shared_ptr<Buffer> Buffer::make(const ValuePtr& value) {
  if (buffers.size() == buffers.capacity()) {
    const auto is_gone = [](const auto& each) { return each.expired(); };
    buffers.erase(std::remove_if(buffers.begin(), buffers.end(), is_gone), buffers.end());
    buffers.reserve(2 * buffers.size());
  }
  const auto buffer = std::make_shared<Buffer>();
  buffers.push_back(buffer);
  buffer->assign(value);
  return buffer;
}

Buffer::~Buffer() {
  if (value_) value_->is_held = false;
}

void Buffer::assign(const ValuePtr& value) {
  if (value_) value_->is_held = false;
  hold(value_ = value);
}

const c10::Storage& Buffer::reveal(bool waits, std::string_view reason) {
  if (const ValuePtr value = value_) {
    compute(value, Order::kTorch, reason);
    compute_readers_of(*value, reason);  // from now on, anyone may write to it
    if (waits) wait_for(*value);
    storage_ = value->storage;
    value->is_held = false;
    value_ = nullptr;
    if (on_reveal) on_reveal(*this, storage_);
  }
  return storage_;
}

void reveal_all(bool waits, std::string_view reason) {
  for (const auto& each : std::vector(buffers)) {
    if (const auto buffer = each.lock()) buffer->reveal(waits, reason);
  }
}

bool may_be_deferred(const at::Tensor& x) {
  const c10::TensorImpl& impl = *x.unsafeGetTensorImpl();
  return !impl.unsafe_storage() && typeid(impl) == typeid(Deferred);
}

std::shared_ptr<Buffer> buffer_of(const at::Tensor& x) {
  return may_be_deferred(x) ? static_cast<Deferred*>(x.unsafeGetTensorImpl())->buffer() : nullptr;
}

at::Tensor deferred_tensor(std::shared_ptr<Buffer> buffer, const Geometry& geometry, const at::Tensor* like) {
  auto impl = c10::make_intrusive<Deferred>(buffer, geometry.dtype, buffer->value()->stream.device());
  if (like) impl->take_keys_of(*like->unsafeGetTensorImpl());
  impl->set_sizes_and_strides(geometry.sizes, geometry.strides, geometry.offset);
  at::Tensor tensor(std::move(impl));
  keep_from_autograd(tensor, *buffer);
  return tensor;
}

at::Tensor plain_tensor(c10::Storage storage, const Geometry& geometry, const at::Tensor* like) {
  const auto dtype = c10::scalarTypeToTypeMeta(geometry.dtype);
  const c10::DispatchKeySet keys = like ? like->key_set() : keys_for(storage.device());
  auto impl =
      like ? c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(storage), keys, dtype)
           : c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, dtype);
  impl->set_sizes_and_strides(geometry.sizes, geometry.strides, geometry.offset);
  if (like && like->requires_grad() && !impl->is_inference()) impl->set_requires_grad(true);  // kernels ask
  return at::Tensor(std::move(impl));
}

void release_gradients() {
  if (gradients.empty()) return;
  for (at::Tensor& each : std::exchange(gradients, {})) {
    if (each.use_count() > 1 && may_be_deferred(each) && !has_python_object(each))
      gradients.push_back(std::move(each));
  }
}

}  // namespace repro::binding::fusion
