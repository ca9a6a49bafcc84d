// Data-parallel training for any libtorch module, with the buckets and optimizer that jobs use.
//
//   DataParallel parallel(NamedState(module), group, {.optimizer = {.rule = Sgd()}});
//   for (...) {
//     Loss(module, my_part_of_the_batch).backward();
//     parallel.Step(learning_rate);
//   }
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "worker/optim/gradient_guard.h"
#include "worker/optim/gradient_reducer.h"
#include "worker/optim/optimizer.h"

namespace lockstep {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// The parameters and buffers of a torch::nn::Module.
template <typename Module>
NamedTensors NamedState(const Module& module) {
  NamedTensors state = module.named_parameters().pairs();
  for (const auto& buffer : module.named_buffers()) state.push_back(buffer.pair());
  return state;
}

class DataParallel {
 public:
  struct Options {
    BucketOptions buckets;
    OptimizerOptions optimizer;
    double max_gradient_norm = 0;  // Zero does not clip.
    // Backward passes in a step. Reduction starts during the last.
    int accumulation_steps = 1;
  };

  // Gives every rank the state of rank 0, and moves the tensors that require a gradient into
  // buckets. One that is listed twice is tied.
  DataParallel(const NamedTensors& state, Communicator& group, const Options& options);
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;
  ~DataParallel();

  // Updates with the mean over the ranks of their gradients, and gives its norm.
  at::Tensor Step(double learning_rate);

  const Optimizer& optimizer() const { return optimizer_; }

 private:
  struct Adopted {
    at::Tensor leaf;
    Parameter parameter;
    int passes = 0;
  };

  static std::deque<Adopted> Adopt(const NamedTensors& state, Communicator& group);
  std::vector<Parameter*> Parameters();
  void Collect(Adopted& adopted);

  Communicator* group_;
  int accumulation_steps_;
  std::unique_ptr<Communicator> solo_ = NewSoloCommunicator();
  std::deque<Adopted> adopted_;
  c10::Device device_;
  std::vector<Bucket> buckets_;
  GradientReducer reducer_;
  Optimizer optimizer_;
  GradientGuard guard_;
};

}  // namespace lockstep
