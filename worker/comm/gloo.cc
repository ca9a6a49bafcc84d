#include "worker/comm/gloo.h"

#include <sched.h>

#include <iostream>

#include "ATen/ops/empty.h"
#include "absl/cleanup/cleanup.h"
#include "torch/csrc/distributed/c10d/ProcessGroupGloo.hpp"
#include "worker/comm/process_group.h"

namespace lockstep {
namespace {

class GlooCommunicator final : public ProcessGroupCommunicator {
 public:
  using ProcessGroupCommunicator::ProcessGroupCommunicator;

  // Gloo's own is an all-reduce too, but of a copy.
  Pending ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override {
    const at::Tensor mine = whole.view({size(), part.numel()})[rank()].view_as(part);
    return Pending([part, mine, sum = std::make_shared<Pending>(AllReduce(whole))] {
      sum->Wait();
      if (part.data_ptr() != mine.data_ptr()) part.copy_(mine);
    });
  }

 private:
  // Gloo's abort() does nothing, but a receive that times out closes all of a group's connections.
  // One from a peer that has already gone fails without doing so, hence the loop.
  void Close() override {
    constexpr int kUnusedTag = 1;
    std::vector<at::Tensor> buffer = {at::empty({1})};
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      try {
        group().recv(buffer, peer, kUnusedTag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
        continue;
      }
    }
  }
};

}  // namespace

std::unique_ptr<Communicator> ConnectGloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                          int size, const std::string& address) {
  // Gloo's I/O thread spins while another holds a connection's lock. If its waking preempts that
  // holder, it spins for a whole time slice. The threads made below inherit this policy, under
  // which waking preempts nobody.
  const sched_param priority = {};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &priority);

  auto options = c10d::ProcessGroupGloo::Options::create(kCommunicationTimeout);
  options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(address)};
  // Gloo announces every group on standard output.
  std::cout.setstate(std::ios::failbit);
  const absl::Cleanup unmute = [] { std::cout.clear(); };
  return std::make_unique<GlooCommunicator>(
      c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options));
}

}  // namespace lockstep
