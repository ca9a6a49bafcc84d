#include <utility>

#include "tests/support/forwarding_backend.h"
#include "tests/support/stand_in.h"
#include "tests/support/stand_in_runtime.h"
#include "worker/kernels/library.h"

namespace lockstep {
namespace {

class StandInCommunicator final : public Communicator {
 public:
  StandInCommunicator(std::unique_ptr<Communicator> inner, c10::Device device)
      : Communicator(inner->rank(), inner->size()), inner_(std::move(inner)), device_(device) {}

  Pending AllReduce(const at::Tensor& tensor) override { return inner_->AllReduce(Host(tensor)); }
  Pending Broadcast(const at::Tensor& tensor, int root) override {
    return inner_->Broadcast(Host(tensor), root);
  }
  Pending AllGather(const at::Tensor& whole, const at::Tensor& part) override {
    return inner_->AllGather(Host(whole), Host(part));
  }
  Pending ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override {
    return inner_->ReduceScatter(Host(part), Host(whole));
  }
  Pending AllToAll(const at::Tensor& output, const at::Tensor& input,
                   std::vector<int64_t> output_rows, std::vector<int64_t> input_rows) override {
    return inner_->AllToAll(Host(output), Host(input), output_rows, input_rows);
  }
  Pending Send(const at::Tensor& tensor, int peer) override {
    return inner_->Send(Host(tensor), peer);
  }
  Pending Recv(const at::Tensor& tensor, int peer) override {
    return inner_->Recv(Host(tensor), peer);
  }
  void Abort() override { inner_->Abort(); }

 private:
  at::Tensor Host(const at::Tensor& tensor) const {
    TORCH_CHECK(tensor.device() == device_, "a group mixes devices: ", device_, " and ",
                tensor.device());
    return stand_in::OnHost(tensor);
  }

  std::unique_ptr<Communicator> inner_;
  c10::Device device_;
};

class StandInBackend final : public ForwardingBackend {
 public:
  StandInBackend(std::unique_ptr<Backend> cpu, c10::Device device)
      : ForwardingBackend(std::move(cpu)), device_(device) {}

  c10::Device device() const override { return device_; }

 private:
  std::unique_ptr<Communicator> Wrap(std::unique_ptr<Communicator> group) override {
    return std::make_unique<StandInCommunicator>(std::move(group), device_);
  }

  c10::Device device_;
};

}  // namespace

// The reference, with the choices of a GPU that it can follow.
const DeviceKernels* LinkedKernels() {
  static const DeviceKernels linked = [] {
    Kernels kernels = ReferenceKernels();
    kernels.grouped_product = library::GroupedProduct;
    kernels.row_multiple = 64;
    // The last of the devices is an older one.
    return DeviceKernels{c10::kPrivateUse1, kernels,
                         [](c10::Device device) { return device.index() < 7; }};
  }();
  return &linked;
}

std::unique_ptr<Backend> OnStandIn(std::unique_ptr<Backend> cpu, int index) {
  return std::make_unique<StandInBackend>(std::move(cpu), StandInDevice(index));
}

}  // namespace lockstep
