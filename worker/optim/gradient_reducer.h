// Sums gradients over every rank that holds a copy, once a step, while the backward pass goes on.
#pragma once

#include <set>
#include <span>
#include <vector>

#include "worker/optim/buckets.h"

namespace lockstep {

class GradientReducer {
 public:
  // `buckets` must outlive it.
  GradientReducer(std::span<const Bucket> buckets, Communicator& tensor_group);

  // Zeroes the gradients.
  void BeginStep();

  // Says that a parameter's gradient is complete. Buckets start in their own order, whatever the
  // order of these calls, so that all replicas issue the same collectives.
  void MarkReady(const Parameter& parameter);

  // Reduces the rest, counting a parameter that got no gradient as zero, and waits for it all.
  // Each bucket's `owned` range then holds the sum.
  void Finish();

  // After Finish: this rank's part of the square of the whole model's gradient norm, as an fp64
  // scalar. The parts of all ranks add up to it.
  at::Tensor SquaredNorm(c10::Device device) const;

 private:
  void SumPartialGradients(const Parameter& parameter);

  std::vector<const Bucket*> buckets_;  // Those with gradients.
  Communicator* tensor_group_;
  std::set<const Parameter*> ready_;
  std::vector<Pending> started_;
};

}  // namespace lockstep
