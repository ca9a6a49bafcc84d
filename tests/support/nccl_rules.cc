#include "tests/support/nccl_rules.h"

#include <cstring>
#include <string>
#include <string_view>

#include "ATen/ops/full.h"
#include "absl/strings/str_cat.h"
#include "tests/support/forwarding_backend.h"

namespace lockstep {
namespace {

using Call = NcclReferee::Call;

at::Tensor CopyOf(const at::Tensor& tensor) {
  return tensor.new_empty(tensor.sizes()).copy_(tensor.variable_data());
}

std::string BytesOf(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  const at::Tensor plain = tensor.is_contiguous() ? tensor : CopyOf(tensor);
  return {static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()};
}

// All bits set is NaN in every floating-point type.
void Spoil(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const at::Tensor garbage = tensor.new_empty(tensor.sizes());
  std::memset(garbage.data_ptr(), tensor.scalar_type() == at::kBool ? 1 : 0xff, garbage.nbytes());
  tensor.variable_data().copy_(garbage);
}

std::string Signature(std::string_view name, const at::Tensor& tensor) {
  return absl::StrCat(name, " of ", tensor.numel(), " ", c10::toString(tensor.scalar_type()));
}

void RequireContiguous(const at::Tensor& one, const at::Tensor& other) {
  if (one.is_contiguous() && other.is_contiguous()) return;
  throw NcclViolation("a collective takes only contiguous tensors");
}

// NCCL works in place only if the part is this rank's own.
void RequireApartOrOwn(const at::Tensor& whole, const at::Tensor& part, int rank) {
  RequireContiguous(whole, part);
  const int64_t offset = static_cast<const char*>(part.const_data_ptr()) -
                         static_cast<const char*>(whole.const_data_ptr());
  const auto size = static_cast<int64_t>(part.nbytes());
  if (offset <= -size || offset >= static_cast<int64_t>(whole.nbytes()) || offset == rank * size) {
    return;
  }
  throw NcclViolation("the part overlaps another rank's part of the whole");
}

class StrictCommunicator final : public Communicator {
 public:
  StrictCommunicator(std::unique_ptr<Communicator> inner, NcclReferee& referee, int world_rank)
      : Communicator(inner->rank(), inner->size()),
        inner_(std::move(inner)),
        referee_(referee),
        world_rank_(world_rank) {
    const at::Tensor members = at::full({size()}, world_rank, at::kInt);
    inner_->AllGather(members, members.narrow(0, rank(), 1)).Wait();
    members_.assign(members.data_ptr<int>(), members.data_ptr<int>() + size());
  }

  Pending AllReduce(const at::Tensor& tensor) override {
    RequireContiguous(tensor, tensor);
    const auto call = Issue({.signature = Signature("an all-reduce", tensor)});
    const at::Tensor sum = CopyOf(tensor);
    Spoil(tensor);
    return Deliver(call, inner_->AllReduce(sum), {tensor}, sum);
  }

  Pending Broadcast(const at::Tensor& tensor, int root) override {
    RequireContiguous(tensor, tensor);
    const auto call =
        Issue({.signature = Signature(absl::StrCat("a broadcast from ", root), tensor)});
    const at::Tensor copy = CopyOf(tensor);
    if (rank() != root) Spoil(tensor);
    return Deliver(call, inner_->Broadcast(copy, root), {tensor}, copy);
  }

  Pending AllGather(const at::Tensor& whole, const at::Tensor& part) override {
    RequireApartOrOwn(whole, part, rank());
    const auto call = Issue({.signature = Signature("an all-gather", part)});
    const at::Tensor input = CopyOf(part);
    const at::Tensor output = whole.new_empty(whole.sizes());
    Spoil(whole);
    part.variable_data().copy_(input);
    return Deliver(call, inner_->AllGather(output, input), {whole, part}, output);
  }

  Pending ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override {
    RequireApartOrOwn(whole, part, rank());
    const auto call = Issue({.signature = Signature("a reduce-scatter", part)});
    const at::Tensor input = CopyOf(whole);
    const at::Tensor output = part.new_empty(part.sizes());
    Spoil(whole);
    Spoil(part);
    return Deliver(call, inner_->ReduceScatter(output, input), {part, whole}, output);
  }

  Pending AllToAll(const at::Tensor& output, const at::Tensor& input,
                   std::vector<int64_t> output_rows, std::vector<int64_t> input_rows) override {
    RequireContiguous(output, input);
    const auto bytes = [](const at::Tensor& tensor, const std::vector<int64_t>& rows) {
      std::vector<int64_t> sizes;
      for (const at::Tensor& part : tensor.split_with_sizes(rows)) sizes.push_back(part.nbytes());
      return sizes;
    };
    const auto call = Issue({.signature = "an all-to-all",
                             .given = bytes(input, input_rows),
                             .taken = bytes(output, output_rows)});
    const at::Tensor result = output.new_empty(output.sizes());
    Pending moving = inner_->AllToAll(result, CopyOf(input), output_rows, input_rows);
    Spoil(output);
    return Deliver(call, std::move(moving), {output, input}, result);
  }

  Pending Send(const at::Tensor& tensor, int peer) override {
    if (tensor.numel() == 0) return {};
    const auto call = Issue({.transfer = std::pair(world_rank_, members_.at(peer)),
                             .signature = Signature("a tensor", tensor)});
    return Deliver(call, inner_->Send(CopyOf(tensor), peer), {tensor}, {});
  }

  Pending Recv(const at::Tensor& tensor, int peer) override {
    if (tensor.numel() == 0) return {};
    const auto call = Issue({.transfer = std::pair(members_.at(peer), world_rank_),
                             .signature = Signature("a tensor", tensor)});
    const at::Tensor result = tensor.new_empty(tensor.sizes());
    Spoil(tensor);
    return Deliver(call, inner_->Recv(result, peer), {tensor}, result);
  }

  void Abort() override {
    referee_.Abort(world_rank_);
    inner_->Abort();
  }

 private:
  std::shared_ptr<const Call> Issue(Call call) {
    call.group = members_;
    const auto issued = std::make_shared<Call>(std::move(call));
    referee_.Issue(world_rank_, issued);
    return issued;
  }

  // The wait copies `result`, if there is one, to the first of the caller's `tensors`.
  Pending Deliver(const std::shared_ptr<const Call>& call, Pending moving,
                  const std::vector<at::Tensor>& tensors, const at::Tensor& result) {
    const auto contents = [tensors] {
      std::string bytes;
      for (const at::Tensor& tensor : tensors) bytes += BytesOf(tensor);
      return bytes;
    };
    return Pending([=, &referee = referee_, before = contents(),
                    moving = std::make_shared<Pending>(std::move(moving))] {
      if (!referee.AwaitMatch(*call)) throw CommunicationError("the group was aborted");
      moving->Wait();
      if (contents() != before) {
        throw NcclViolation("a tensor was changed before the wait for " + call->signature);
      }
      if (result.defined()) tensors.front().variable_data().copy_(result);
    });
  }

  std::unique_ptr<Communicator> inner_;
  NcclReferee& referee_;
  int world_rank_;
  std::vector<int> members_;
};

class StrictBackend final : public ForwardingBackend {
 public:
  StrictBackend(std::unique_ptr<Backend> inner, NcclReferee& referee, int rank)
      : ForwardingBackend(std::move(inner)), referee_(referee), rank_(rank) {}

 private:
  std::unique_ptr<Communicator> Wrap(std::unique_ptr<Communicator> group) override {
    return std::make_unique<StrictCommunicator>(std::move(group), referee_, rank_);
  }

  NcclReferee& referee_;
  int rank_;
};

}  // namespace

std::unique_ptr<Backend> UnderNcclRules(std::unique_ptr<Backend> inner, NcclReferee& referee,
                                        int rank) {
  return std::make_unique<StrictBackend>(std::move(inner), referee, rank);
}

}  // namespace lockstep
