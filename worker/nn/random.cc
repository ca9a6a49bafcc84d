#include "worker/nn/random.h"

#include <stdexcept>

#include "common/base/hash.h"

namespace lockstep {

RandomStreams::RandomStreams(uint64_t seed, const Mesh& mesh, int rank, uint64_t position) {
  const int source = mesh.SourceRank(Axis::kTensor, rank);
  states_.emplace(kSharedStream, State{Hash(Hash(seed, kSharedStream), source), position});
  states_.emplace(kRankStream, State{Hash(Hash(seed, kRankStream), rank), position});
}

void RandomStreams::Add(const std::string& name, uint64_t seed) {
  if (!states_.emplace(name, State{.key = Hash(seed, name)}).second) {
    throw std::invalid_argument("there is already a random stream named " + name);
  }
}

uint64_t RandomStreams::NextSeed(std::string_view name) {
  const auto found = states_.find(name);
  if (found == states_.end()) {
    throw std::invalid_argument("there is no random stream named " + std::string(name));
  }
  return Hash(found->second.key, found->second.counter++);
}

RandomStreams RandomStreams::Fork(uint64_t label) const {
  RandomStreams fork = *this;
  for (auto& [name, state] : fork.states_) {
    state = {.key = Hash(Hash(state.key, state.counter), label)};
  }
  return fork;
}

RandomStreams RandomStreams::Split() {
  RandomStreams fork = Fork(0);
  for (auto& [name, state] : states_) ++state.counter;
  return fork;
}

}  // namespace lockstep
