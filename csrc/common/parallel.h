// Threads for the CPU kernels. The binding lends them torch's pool, so torch.set_num_threads governs them.
#pragma once

#include <cstdint>
#include <functional>

namespace repro {

using RangeBody = std::function<void(int64_t begin, int64_t end)>;
using ParallelFor = void (*)(int64_t count, int64_t grain, const RangeBody& body);

// Calls body on disjoint ranges that cover [0, count), of about `grain` items or more each.
void parallel_for(int64_t count, int64_t grain, const RangeBody& body);

// Until this is called, parallel_for runs on the calling thread.
void set_parallel_for(ParallelFor implementation);

}  // namespace repro
