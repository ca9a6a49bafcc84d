// The order of training samples, with random access and in memory that does not grow with the data.
// Changing either function changes what every seed trains.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

// Element `index` of the permutation of [0, size) that `key` picks.
int64_t Permute(uint64_t key, int64_t size, int64_t index);

// Interleaves several streams into one. Each prefix of the result takes from each stream its first
// few elements, in proportion to its weight to within a few elements.
class Mixture {
 public:
  struct Pick {
    int stream = 0;
    int64_t index = 0;  // Within that stream.
  };

  // No weight is negative, and at least one is positive.
  explicit Mixture(std::span<const double> weights);

  Pick At(int64_t index) const;

 private:
  std::vector<double> weight_before_;  // One more than there are streams.
};

}  // namespace lockstep
