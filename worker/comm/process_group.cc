#include "worker/comm/process_group.h"

#include <new>
#include <string>

#include "worker/comm/strided.h"

namespace lockstep {
namespace {

template <typename Function>
auto Guarded(const char* operation, const Function& function) {
  const auto failed = [&](const char* cause) {
    return CommunicationError(std::string(operation) + " failed: " + cause);
  };
  try {
    return function();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    throw failed(error.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    throw failed(error.what());
  }
}

// Gloo and NCCL each lack some dtypes, and moving data needs none.
at::Tensor Bytes(const at::Tensor& contiguous) {
  return contiguous.as_strided({contiguous.numel()}, {1}).view(at::kByte);
}

}  // namespace

ProcessGroupCommunicator::ProcessGroupCommunicator(c10::intrusive_ptr<c10d::Backend> group)
    : Communicator(group->getRank(), group->getSize()), group_(std::move(group)) {}

Pending ProcessGroupCommunicator::Start(
    const char* operation, const std::function<c10::intrusive_ptr<c10d::Work>()>& start) {
  if (aborted_) throw CommunicationError(std::string(operation) + " failed: the group was aborted");
  return Pending([operation, work = Guarded(operation, start)] {
    Guarded(operation, [&] { return work->wait(); });
  });
}

Pending ProcessGroupCommunicator::AllReduce(const at::Tensor& tensor) {
  std::vector<at::Tensor> tensors = {tensor};
  return Start("all-reduce", [&] { return group_->allreduce(tensors); });
}

Pending ProcessGroupCommunicator::Broadcast(const at::Tensor& tensor, int root) {
  if (tensor.numel() == 0) return {};
  std::vector<at::Tensor> tensors = {Bytes(tensor)};
  return Start("broadcast", [&] { return group_->broadcast(tensors, {.rootRank = root}); });
}

Pending ProcessGroupCommunicator::AllGather(const at::Tensor& whole, const at::Tensor& part) {
  at::Tensor output = Bytes(whole);
  at::Tensor input = Bytes(part);
  return Start("all-gather", [&] { return group_->_allgather_base(output, input); });
}

Pending ProcessGroupCommunicator::ReduceScatter(const at::Tensor& part, const at::Tensor& whole) {
  at::Tensor output = part;
  at::Tensor input = whole;
  return Start("reduce-scatter", [&] { return group_->_reduce_scatter_base(output, input); });
}

Pending ProcessGroupCommunicator::AllToAll(const at::Tensor& output, const at::Tensor& input,
                                           std::vector<int64_t> output_rows,
                                           std::vector<int64_t> input_rows) {
  at::Tensor to = output;
  at::Tensor from = input;
  return Start("all-to-all",
               [&] { return group_->alltoall_base(to, from, output_rows, input_rows); });
}

Pending ProcessGroupCommunicator::Send(const at::Tensor& tensor, int peer) {
  if (tensor.numel() == 0) return {};
  std::vector<at::Tensor> tensors = {Bytes(tensor.resolve_conj().resolve_neg().contiguous())};
  return Start("send", [&] { return group_->send(tensors, peer, /*tag=*/0); });
}

Pending ProcessGroupCommunicator::Recv(const at::Tensor& tensor, int peer) {
  if (tensor.numel() == 0) return {};
  if (!tensor.is_contiguous()) return RecvStrided(*this, tensor, peer);
  std::vector<at::Tensor> tensors = {Bytes(tensor)};
  return Start("receive", [&] { return group_->recv(tensors, peer, /*tag=*/0); });
}

void ProcessGroupCommunicator::Abort() {
  if (!aborted_.exchange(true)) Close();
}

}  // namespace lockstep
