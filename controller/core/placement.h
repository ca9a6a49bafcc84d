// Chooses the workers for a job's ranks.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/v1/cluster.pb.h"

namespace lockstep {

// How many ranks `job` can run with, most first: its own layout, then each valid one with a lower
// dp, down to `recovery.min_dp`.
std::vector<int> JobSizes(const v1::JobSpec& job);

// `size` of the `candidates`, by rank. They are on few hosts, with each group of `tp` on one where
// possible.
std::vector<const v1::Worker*> PlaceRanks(std::vector<const v1::Worker*> candidates, size_t size,
                                          size_t tp);

// Divides each host's cores among the workers that have them in common.
class CoreShares {
 public:
  void Add(const v1::Worker& worker);
  // The worker's own setting, or else its share. It must have been added.
  int ThreadsFor(const v1::Worker& worker) const;

 private:
  struct Share {
    int taken = 0;  // By workers with a setting of their own.
    int sharers = 0;
  };

  std::map<std::pair<std::string, std::string>, Share> shares_;  // By host and set of cores.
};

}  // namespace lockstep
