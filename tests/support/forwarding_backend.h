// The base of backends that wrap the groups of a CPU backend.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "worker/comm/backend.h"

namespace lockstep {

class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  c10::Device device() const override { return inner_->device(); }
  DeviceInfo Describe() const override { return inner_->Describe(); }
  double PeakFlops(at::ScalarType dtype) const override { return inner_->PeakFlops(dtype); }

  std::unique_ptr<Communicator> Connect(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                        int size) final {
    return Wrap(inner_->Connect(store, rank, size));
  }
  void Abort(const std::vector<Communicator*>& groups) override { inner_->Abort(groups); }
  bool HasFailed(Communicator& group) const override { return inner_->HasFailed(group); }

  int64_t AvailableMemoryBytes() const override { return inner_->AvailableMemoryBytes(); }
  int64_t PeakMemoryBytes() const override { return inner_->PeakMemoryBytes(); }
  void ReleaseMemory() override { inner_->ReleaseMemory(); }

 private:
  virtual std::unique_ptr<Communicator> Wrap(std::unique_ptr<Communicator> group) = 0;

  std::unique_ptr<Backend> inner_;
};

}  // namespace lockstep
