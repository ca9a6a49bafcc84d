#include "worker/comm/communicator.h"

namespace lockstep {
namespace {

class SoloCommunicator final : public Communicator {
 public:
  SoloCommunicator() : Communicator(0, 1) {}

  Pending AllReduce(const at::Tensor& /*tensor*/) override { return {}; }
  Pending Broadcast(const at::Tensor& /*tensor*/, int /*root*/) override { return {}; }
  Pending AllGather(const at::Tensor& whole, const at::Tensor& part) override {
    return Copy(whole, part);
  }
  Pending ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override {
    return Copy(part, whole);
  }
  Pending AllToAll(const at::Tensor& output, const at::Tensor& input,
                   std::vector<int64_t> /*output_rows*/,
                   std::vector<int64_t> /*input_rows*/) override {
    return Copy(output, input);
  }
  Pending Send(const at::Tensor& /*tensor*/, int /*peer*/) override {
    throw std::logic_error("a group of one has no peer to send to");
  }
  Pending Recv(const at::Tensor& /*tensor*/, int /*peer*/) override {
    throw std::logic_error("a group of one has no peer to receive from");
  }
  void Abort() override {}

 private:
  static Pending Copy(const at::Tensor& to, const at::Tensor& from) {
    if (to.data_ptr() != from.data_ptr()) to.copy_(from.view_as(to));
    return {};
  }
};

}  // namespace

std::unique_ptr<Communicator> NewSoloCommunicator() { return std::make_unique<SoloCommunicator>(); }

}  // namespace lockstep
