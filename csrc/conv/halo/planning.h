// What the planners of the tensor-core convolutions share: laying out a window, and a cache.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>
#include <queue>
#include <vector>

#include "common/device.h"
#include "conv/halo/window.h"
#include "conv/params.h"

namespace repro::halo {

constexpr int kMaxStages = 8, kControlBytes = 256;
constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

// How a kernel stages: with one warpgroup or two that take turns, each thread with `words` in flight.
struct Producers {
  int warpgroups, words;

  // Each stage of the ring belongs to one of them.
  bool can_fill(int stages) const { return stages % warpgroups == 0; }
};

// An operand of so many rows, were it dense. Ours may overlap itself and so end sooner, but compute-sanitizer
// takes wgmma to read this much from its start, so a stage has the room.
constexpr int dense_slots(int rows) { return 2 * rows; }

template <class Params>
int shared_bytes(const Params& p) {
  return kControlBytes + p.stages * p.stage_slots() * static_cast<int>(sizeof(Slot));
}

// A kernel has one block for each multiprocessor, or for each unit of work if those are fewer.
template <class Params>
int persistent_blocks(const Params& p, const Device& device) {
  return lesser(p.works, device.multiprocessors);
}

inline int stages_that_fit(int64_t stage_slots, const Device& device) {
  return static_cast<int>((device.shared_bytes - kControlBytes) / (stage_slots * sizeof(Slot)));
}

// The least number from `value` on that equals `like` modulo `modulus`.
constexpr int64_t pad_to(int64_t value, int64_t like, int modulus) {
  return value + ((like - value) % modulus + modulus) % modulus;
}

// The length of a part when `extent` is cut evenly into the fewest parts of at most `limit`.
constexpr int even_part(int64_t extent, int64_t limit) {
  return static_cast<int>(ceil_div(extent, ceil_div(extent, limit)));
}

// A planner's answer: its plans with the most promising first, or else why it has none.
template <class Plan>
struct Plans {
  const char* refusal;
  std::vector<Plan> ranked;
};

// Why no tensor-core kernel takes this call, whatever its tiling; or null.
const char* out_of_range(const ConvParams& params);

// A weight gradient reads its slots across, which the tensor cores cannot do with TF32.
inline Format format_of(const ConvParams& params) {
  if (size_of(params.dtype) == 2) return Format::k16Bit;
  if (!params.tf32) return Format::kThreePieces;
  return params.pass == ConvPass::kGradWeight ? Format::kTwoPieces : Format::kTf32;
}

// Calls body(an element, the format as a constant). kRounded is the format of a call that allows TF32.
template <Format kRounded, class Body>
auto dispatch_format(const ConvParams& params, const Body& body) {
  using Plain = std::integral_constant<Format, Format::k16Bit>;
  if (params.dtype == DType::kF16) return body(Half{}, Plain{});
  if (params.dtype == DType::kBF16) return body(BFloat16{}, Plain{});
  if (params.tf32) return body(float{}, std::integral_constant<Format, kRounded>{});
  return body(float{}, std::integral_constant<Format, Format::kThreePieces>{});
}

// A tensor with the widest loads that it allows. shape_window() does the rest.
Input input_of(const View& view, Format format, int64_t groups, bool allow_pairs = true);

// Sets the items of a window with `places` columns in all, `columns` to a row, and spaces phases of
// `phase_slots` and then groups so that stores avoid bank conflicts. False if it spans more than 32 bits.
bool shape_window(Input& input, const View& view, int groups, int64_t columns, int64_t places, int64_t phases,
                  int64_t phase_slots, Producers producers);

constexpr int shortlist_length(int rank) { return rank < 8 ? 8 : round_up(rank + 1, 64); }
constexpr double kRepeatPenalty = 1.06;  // for each plan of a family that is on a shortlist already

// Tells while candidates are found which of them could still get on a shortlist. They are so large that
// keeping them all took longer than finding them.
class Cutoff {
 public:
  Cutoff() = default;  // it admits all
  explicit Cutoff(int rank) : length_(shortlist_length(rank)), slack_(std::pow(kRepeatPenalty, length_)) {}

  bool admits(double cycles) {
    if (length_ == 0) return true;
    least_.push(cycles);
    if (least_.size() > length_) least_.pop();
    return cycles <= slack_ * least_.top();
  }

 private:
  size_t length_ = 0;
  double slack_ = 1;
  std::priority_queue<double> least_;
};

// The candidates to offer, as far as `rank` and a few more. The first looks fastest. Estimates err alike for
// one family of kernel, so the later ones favour families that have not had their turn.
template <class Candidate>
std::vector<Candidate> shortlist(const std::vector<Candidate>& all, int rank) {
  std::vector<Candidate> best;
  std::vector<double> scores;
  for (const Candidate& each : all) scores.push_back(each.cycles);
  while (best.size() < std::min<size_t>(all.size(), shortlist_length(rank))) {
    const size_t pick = std::min_element(scores.begin(), scores.end()) - scores.begin();
    best.push_back(all[pick]);
    for (size_t i = 0; i < all.size(); ++i)
      scores[i] *= all[i].family() == all[pick].family() ? kRepeatPenalty : 1;
    scores[pick] = INFINITY;
  }
  return best;
}

// Planning takes up to a millisecond, so each thread remembers the calls it has met. A plan must not
// hold addresses: only their alignment is in the key.
std::vector<int64_t> plan_key(const ConvParams& params, const Device& device);

template <class Plan>
const Plan& cached(Plan (*planner)(const ConvParams&, const Device&), const ConvParams& params,
                   const Device& device) {
  constexpr size_t kMaxPlans = 1024;
  thread_local std::map<std::vector<int64_t>, Plan> plans;
  const std::vector<int64_t> key = plan_key(params, device);
  if (const auto known = plans.find(key); known != plans.end()) return known->second;
  if (plans.size() == kMaxPlans) plans.clear();
  return plans.emplace(key, planner(params, device)).first->second;
}

}  // namespace repro::halo
