// A top-k mixture of SwiGLU experts, spread over an expert group. No token is dropped.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/nn/transformer.h"

namespace lockstep {

// Named as in Mixtral: NAME.gate routes, and NAME.experts.N.{w1,w3,w2} are expert N's gate, up and
// down. Each expert is also split over the tensor-parallel group.
//
// An all-to-all needs its sizes on the host, so every run reads one small table of counts from the
// device. That is the only host read inside a step.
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
  // rows: [n, hidden], sorted by expert, of which expert e gets counts[e] -> their outputs
  at::Tensor Dispatch(Context& context, const at::Tensor& rows, const at::Tensor& counts) const;

  Options options_;
  TensorParallel tp_;
  Communicator* group_;
  const Parameter* router_;
  std::vector<Mlp> experts_;
};

}  // namespace lockstep
