#include "common/parallel.h"

namespace repro {
namespace {

ParallelFor threads = [](int64_t count, int64_t, const RangeBody& body) { body(0, count); };

}  // namespace

void parallel_for(int64_t count, int64_t grain, const RangeBody& body) {
  if (count > 0) threads(count, grain, body);
}

void set_parallel_for(ParallelFor implementation) { threads = implementation; }

}  // namespace repro
