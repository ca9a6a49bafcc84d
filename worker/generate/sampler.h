// Chooses the next token from a model's logits.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"

namespace lockstep {

// They apply in this order, as in transformers.
struct Sampling {
  // Divides the logits. Zero takes the likeliest token, and of equals the first.
  double temperature = 0;
  // Keeps so many of the likeliest tokens; zero keeps all.
  int top_k = 0;
  // Keeps the fewest of the likeliest whose probabilities add up to this.
  double top_p = 1;
  uint64_t seed = 0;
};

// A function of its arguments; `index` tells the draws of one text apart. Fails if the logits are
// not finite.
absl::StatusOr<int> SampleToken(std::span<const float> logits, const Sampling& sampling,
                                int64_t index);

}  // namespace lockstep
