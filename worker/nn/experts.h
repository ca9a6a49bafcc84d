// A top-k mixture of SwiGLU experts, spread over an expert group. No token is dropped.
#pragma once

#include <cstdint>
#include <string>

#include "worker/nn/transformer.h"

namespace lockstep {

// Named as in Mixtral: NAME.gate routes, and NAME.experts.N.{w1,w3,w2} are expert N's gate, up and
// down. Each expert is also split over the tensor-parallel group.
//
// An all-to-all would need the routing's counts on the host. So each rank of the expert group
// gathers the tokens of all, runs those that chose its experts, and the group sums the results.
class MixtureOfExperts {
 public:
  struct Options {
    int64_t hidden = 0;
    int64_t intermediate = 0;
    int64_t experts = 0;  // A multiple of the expert group's size.
    int64_t top_k = 2;
    // The weight of the load-balancing loss. It is taken over each sequence by itself, so that it
    // does not depend on how a batch is cut up.
    double balance_weight = 0;
    double stddev = 0.02;
  };

  MixtureOfExperts(const BuildContext& build, const std::string& name, const Options& options);

  // [local tokens, hidden] -> the same
  at::Tensor operator()(Context& context, const at::Tensor& x) const;

 private:
  // tokens: [n, hidden], chosen and gates: [n, top_k] -> this rank's experts' part of the mixture
  at::Tensor Mix(Context& context, const at::Tensor& tokens, const at::Tensor& chosen,
                 const at::Tensor& gates) const;

  Options options_;
  TensorParallel tp_;
  TensorParallel spread_;  // The expert group, over which the tokens are split.
  Range own_;              // This rank's experts.
  const Parameter* router_;
  // The weights of all of them, one expert after another.
  const Parameter* up_;
  const Parameter* down_;
};

}  // namespace lockstep
