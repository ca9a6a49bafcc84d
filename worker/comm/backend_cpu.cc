#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <limits>
#include <string>

#include "ATen/ops/empty.h"
#include "absl/cleanup/cleanup.h"
#include "torch/csrc/distributed/c10d/ProcessGroupGloo.hpp"
#include "worker/comm/backend.h"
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

int64_t BytesInProcFile(const char* path, const char* label) {
  std::ifstream file(path);
  int64_t kibibytes = 0;
  for (std::string word; file >> word;) {
    if (word == label && file >> kibibytes) break;
  }
  return kibibytes * 1024;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(std::string address) : address_(std::move(address)) {
    // Each microbatch frees what the next allocates. Memory that went back to the system in
    // between would have to be faulted in again.
    mallopt(M_MMAP_THRESHOLD, 32 << 20);  // The most that glibc allows.
    mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
  }

  c10::Device device() const override { return c10::kCPU; }

  std::unique_ptr<Communicator> Connect(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                        int size) override {
    // Gloo's I/O thread spins while another holds a connection's lock. If its waking preempts that
    // holder, it spins for a whole time slice. The threads made below inherit this policy, under
    // which waking preempts nobody.
    const sched_param priority = {};
    if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &priority);

    auto options = c10d::ProcessGroupGloo::Options::create(kCommunicationTimeout);
    options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(address_)};
    // Gloo announces every group on standard output.
    std::cout.setstate(std::ios::failbit);
    const absl::Cleanup unmute = [] { std::cout.clear(); };
    return std::make_unique<GlooCommunicator>(
        c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options));
  }

  void Abort(const std::vector<Communicator*>& groups) override {
    for (Communicator* group : groups) group->Abort();
  }

  bool HasFailed(Communicator& /*group*/) const override { return false; }

  int64_t AvailableMemoryBytes() const override {
    const int64_t machine = BytesInProcFile("/proc/meminfo", "MemAvailable:");
    int64_t container = 0;  // The file says "max" when there is no limit.
    std::ifstream("/sys/fs/cgroup/memory.max") >> container;
    return container > 0 ? std::min(machine, container) : machine;
  }

  int64_t PeakMemoryBytes() const override {
    return BytesInProcFile("/proc/self/status", "VmHWM:");
  }

  void ReleaseMemory() override {
    malloc_trim(0);
    std::ofstream("/proc/self/clear_refs") << 5;  // Resets VmHWM.
  }

 private:
  std::string address_;
};

}  // namespace

std::unique_ptr<Backend> NewCpuBackend(std::string address) {
  return std::make_unique<CpuBackend>(std::move(address));
}

}  // namespace lockstep
