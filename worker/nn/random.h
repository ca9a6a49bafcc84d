// Named streams of random seeds. They are small values: copying one saves it, and assigning the
// copy back restores it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "common/topology/mesh.h"

namespace lockstep {

// Equal across a tensor-parallel group, for what all its ranks compute alike.
inline constexpr std::string_view kSharedStream = "shared";
// Different on every rank.
inline constexpr std::string_view kRankStream = "rank";

class RandomStreams {
 public:
  struct State {
    uint64_t key = 0;
    uint64_t counter = 0;

    bool operator==(const State&) const = default;
  };
  using States = std::map<std::string, State, std::less<>>;

  RandomStreams() = default;
  explicit RandomStreams(States states) : states_(std::move(states)) {}
  // The two streams above, as they are after `position` splits.
  RandomStreams(uint64_t seed, const Mesh& mesh, int rank, uint64_t position = 0);

  // Both throw std::invalid_argument: for a name that is taken, and for one that is not.
  void Add(const std::string& name, uint64_t seed);
  // Advances that stream alone.
  uint64_t NextSeed(std::string_view name);

  // New streams of the same names, independent of these and of those of any other label.
  RandomStreams Fork(uint64_t label) const;
  // A fork that also advances these streams, so that the next one differs.
  RandomStreams Split();

  const States& states() const { return states_; }

 private:
  States states_;
};

}  // namespace lockstep
