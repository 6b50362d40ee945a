#include <algorithm>

#include "transpose/direct.h"
#include "transpose/tiled.h"

namespace repro {
namespace {

template <class E>
void emulate_block(const CopyPlan& plan, int64_t block, char* shared) {
  const auto all_threads = [](const auto& body) {
    for (int thread = 0; thread < kCopyThreads; ++thread) body(thread);
  };
  if (plan.kernel == CopyKernel::kElements)
    return all_threads([&](int t) { copy_elements<E>(plan, block, t); });
  const auto run = [&](const auto& tile) {
    all_threads([&](int t) { tile.load(t); });
    all_threads([&](int t) { tile.store(t); });
  };
  plan.tile.period.value > 1 ? run(TileCopy<E, true>(plan, block, shared))
                             : run(TileCopy<E, false>(plan, block, shared));
}

}  // namespace

void emulate_copy_cuda(const CopyParams& params) {
  const CopyLayout layout = simplify(params);
  if (layout.axes.empty()) return;
  const CopyPlan plan = plan_copy(layout);
  if (plan.shared_bytes > 48 * 1024) throw std::logic_error("a tile needs too much shared memory");
  constexpr char kPoison = 0x5a;
  constexpr int kMargin = 4096;
  std::vector<Chunk> memory(ceil_div(plan.shared_bytes + kMargin, sizeof(Chunk)));
  char* shared = reinterpret_cast<char*>(memory.data());
  for (int64_t block = 0; block < plan.blocks; ++block) {
    std::fill_n(shared, plan.shared_bytes + kMargin, kPoison);
    dispatch_width(plan.element_bytes,
                   [&](auto zero) { emulate_block<decltype(zero)>(plan, block, shared); });
    if (std::count(shared + plan.shared_bytes, shared + plan.shared_bytes + kMargin, kPoison) != kMargin) {
      throw std::logic_error("a tile was written past the end of its shared memory");
    }
  }
}

}  // namespace repro
