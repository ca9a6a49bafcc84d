// A Communicator over one of c10d's process groups.
#pragma once

#include <atomic>

#include "torch/csrc/distributed/c10d/Backend.hpp"
#include "worker/comm/communicator.h"

namespace lockstep {

class ProcessGroupCommunicator : public Communicator {
 public:
  explicit ProcessGroupCommunicator(c10::intrusive_ptr<c10d::Backend> group);

  Pending AllReduce(const at::Tensor& tensor) override;
  Pending Broadcast(const at::Tensor& tensor, int root) override;
  Pending AllGather(const at::Tensor& whole, const at::Tensor& part) override;
  Pending ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override;
  Pending AllToAll(const at::Tensor& output, const at::Tensor& input,
                   std::vector<int64_t> output_rows, std::vector<int64_t> input_rows) override;
  Pending Send(const at::Tensor& tensor, int peer) override;
  Pending Recv(const at::Tensor& tensor, int peer) override;
  void Abort() final;

 protected:
  c10d::Backend& group() { return *group_; }
  // Called once.
  virtual void Close() { group_->abort(); }

 private:
  // Turns c10d's exceptions, whether at the start or in the wait, into CommunicationError.
  Pending Start(const char* operation,
                const std::function<c10::intrusive_ptr<c10d::Work>()>& start);

  c10::intrusive_ptr<c10d::Backend> group_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace lockstep
