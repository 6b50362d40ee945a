#include "binding/trace/follower.h"

#include <pybind11/stl.h>

#include "binding/kinds.h"
#include "binding/python.h"

namespace repro::binding::trace {
namespace {

void collect(const IValue& value, Tensors& into) {
  if (value.isTensor()) {
    if (is_plain(value.toTensor())) into.push_back(&value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) collect(item, into);
  }
}

template <class T>
T field(const py::handle& object, const char* name) {
  return object.attr(name).cast<T>();
}

}  // namespace

bool is_plain(const at::Tensor& x) {
  if (!x.defined() || x.key_set().has(c10::DispatchKey::Python) || !(x.is_cuda() || x.is_cpu())) return false;
  const c10::TensorImpl& impl = *x.unsafeGetTensorImpl();
  return is_dense(x) && !x.is_quantized() && !impl.is_wrapped_number() && x.numel() > 0 &&
         (impl.unsafe_storage() || fusion::may_be_deferred(x));
}

std::optional<double> number_in(const IValue& value) {
  if (value.isDouble()) return value.toDouble();
  if (value.isInt()) return value.toInt();
  if (!value.isTensor() || !value.toTensor().defined()) return std::nullopt;
  const at::Tensor& x = value.toTensor();
  if (!x.unsafeGetTensorImpl()->is_wrapped_number() || !x.is_cpu()) return std::nullopt;
  if (x.scalar_type() == at::kDouble) return *static_cast<const double*>(x.const_data_ptr());
  if (x.scalar_type() == at::kLong) return *static_cast<const int64_t*>(x.const_data_ptr());
  return std::nullopt;
}

Operator::Operator(const py::handle& python, std::optional<c10::FunctionSchema> schema)
    : python(python.inc_ref()),
      schema(std::move(schema)),
      role(field<std::string>(python.attr("role"), "_name_")),
      writes(field<std::vector<size_t>>(python, "writes")),
      ignores(field<std::vector<size_t>>(python, "ignores")),
      updates(field<std::vector<size_t>>(python, "updates")),
      numbers(field<std::decay_t<decltype(numbers)>>(python, "numbers")),
      dropout(field<std::optional<size_t>>(python, "dropout")),
      is_opaque(field<bool>(python, "is_opaque")),
      is_random(field<bool>(python, "is_random")),
      takes_lists(field<bool>(python, "takes_lists")),
      has_scratch(field<bool>(python, "has_scratch")) {}

Seen::Seen(const Operator& op, at::ArrayRef<IValue> arguments) : op(op), arguments(arguments) {
  for (size_t at = 0; at < arguments.size(); ++at) {
    if (std::find(op.ignores.begin(), op.ignores.end(), at) == op.ignores.end())
      collect(arguments[at], inputs);
  }
  for (const size_t at : op.writes) collect(arguments.at(at), written);
  for (const size_t at : op.updates) collect(arguments.at(at), updated);
}

void Seen::set_results(at::ArrayRef<IValue> returned) {
  results = returned;
  for (const IValue& each : returned) collect(each, outputs);
  if (returned.empty()) outputs = written;
}

bool Seen::arrives_later() const {
  if (!op.casts || inputs.empty() || outputs.empty()) return op.communicates;
  const auto is_true = [](const IValue& value) { return value.isBool() && value.toBool(); };
  return inputs[0]->is_cuda() && outputs[0]->is_cpu() &&
         std::any_of(arguments.begin(), arguments.end(), is_true);
}

Follower::Follower(const py::object& owner, int samples, bool queues_on_cpu)
    : owner(owner), places(owner.attr("places")), meter_(samples), queues_on_cpu_(queues_on_cpu) {}

void Follower::meet(c10::Stream stream) {
  if (meter_.stream() == stream) return;
  if (meter_.stream() && !has_streams_) {
    flush();
    meter_.wait();
    has_streams_ = true;
  }
  meter_.use(stream);
}

Reading Follower::measure(const View& view) {
  if (const c10::Device device = view.storage.device(); has_streams_ && device.is_cuda())
    meter_.use(fusion::stream_on(device));
  return meter_.add(view);
}

}  // namespace repro::binding::trace
