// The autograd nodes of guarded calls, kept cheaply until a guard comes or goes. repro/intercept/backward.py
// then takes them, and says what an anchor is.
#pragma once

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/utils/pybind.h>

#include <map>
#include <mutex>

namespace repro::binding {

// An autograd.Function turns off both kinds of gradient for its forward pass. no_grad turns off only one.
inline bool is_in_function_forward() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_grad_mode() && !state.get_fw_grad_mode() && !state.get_inference_mode();
}

class Recorded {
 public:
  // For the call with these arguments, whose node autograd has just made if one of them needs a gradient.
  void add(at::ArrayRef<c10::IValue> arguments) {
    NodePointer anchor;
    find_anchor(arguments, anchor);
    if (!anchor) return;
    const uint64_t number = at::sequence_number::peek() - 1;
    const std::lock_guard lock(mutex_);
    const Key key{at::RecordFunction::currentThreadId(), anchor.get()};
    Entry& entry = entries_.try_emplace(key, Entry{number, number, WeakNode(anchor)}).first->second;
    entry = {entry.first, number, WeakNode(anchor)};  // a new node may have the address of one that is gone
    if (entries_.size() < prune_at_) return;
    for (auto at = entries_.begin(); at != entries_.end();)
      at = at->second.anchor.expired() ? entries_.erase(at) : std::next(at);
    prune_at_ = 2 * entries_.size() + 64;
  }

  void move_to(pybind11::list into) {
    std::map<Key, Entry> taken;
    std::unique_lock lock(mutex_);
    taken.swap(entries_);
    lock.unlock();
    for (const auto& [key, entry] : taken) {
      const NodePointer anchor = entry.anchor.lock();
      if (!anchor) continue;
      const auto node =
          pybind11::reinterpret_steal<pybind11::object>(torch::autograd::functionToPyObject(anchor));
      into.append(pybind11::make_tuple(key.first, entry.first, entry.last, node));
    }
  }

 private:
  // torch has changed from shared to intrusive pointers.
  using NodePointer = decltype(torch::autograd::Edge::function);
  using WeakNode = decltype(torch::autograd::AutogradMeta::grad_accumulator_);
  using Key = std::pair<uint64_t, const void*>;  // a thread and an anchor
  struct Entry {
    uint64_t first, last;  // sequence numbers
    WeakNode anchor;
  };

  // True once it has the node of a tensor that is no leaf. Else `anchor` is that of the first leaf, if any.
  static bool find_anchor(at::ArrayRef<c10::IValue> values, NodePointer& anchor) {
    for (const c10::IValue& value : values) {
      if (value.isList() && find_anchor(value.toListRef(), anchor)) return true;
      if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().requires_grad()) continue;
      if (const auto& node = value.toTensor().grad_fn()) {
        anchor = node;
        return true;
      }
      if (!anchor) anchor = torch::autograd::impl::try_get_grad_accumulator(value.toTensor());
    }
    return false;
  }

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  size_t prune_at_ = 64;
};

inline Recorded& recorded() {
  static Recorded& all = *new Recorded;  // never destroyed: threads outlive exit()
  return all;
}

}  // namespace repro::binding
