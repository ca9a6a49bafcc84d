#include "worker/generate/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "common/base/hash.h"

namespace lockstep {

absl::StatusOr<int> SampleToken(std::span<const float> logits, const Sampling& sampling,
                                int64_t index) {
  if (logits.empty() || !std::ranges::all_of(logits, [](float x) { return std::isfinite(x); })) {
    return absl::FailedPreconditionError("the model's logits are not finite");
  }
  const auto best = std::ranges::max_element(logits);
  if (sampling.temperature == 0) return static_cast<int>(best - logits.begin());

  std::vector<int> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto likelier = [&](int a, int b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  };
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(ids)) {
    std::ranges::partial_sort(ids, ids.begin() + sampling.top_k, likelier);
    ids.resize(sampling.top_k);
  } else if (sampling.top_p < 1) {
    std::ranges::sort(ids, likelier);
  }

  std::vector<double> sums;
  sums.reserve(ids.size());
  for (double sum = 0; const int id : ids) {
    sums.push_back(sum += std::exp((double{logits[id]} - *best) / sampling.temperature));
  }
  const auto last = std::ranges::lower_bound(sums, sampling.top_p * sums.back());
  const double draw = ToUnitInterval(Hash(Hash(sampling.seed, "sample"), index)) * *last;
  return ids[std::upper_bound(sums.begin(), last, draw) - sums.begin()];
}

}  // namespace lockstep
