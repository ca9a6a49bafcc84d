#include "worker/comm/shared/group.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "worker/comm/shared/mover.h"
#include "worker/comm/shared/sum.h"
#include "worker/comm/strided.h"

namespace lockstep {
namespace {

// Every pair of ranks has its own rings.
constexpr int kMaxRanks = 256;
// Up to so many bytes from all peers together, one round is faster than two that carry less.
constexpr size_t kOneRoundBytes = size_t{64} << 10;

using Bytes = std::span<std::byte>;

Bytes BytesOf(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(),
              "a group of CPU ranks takes contiguous CPU tensors, not one on ", tensor.device(),
              " with strides ", tensor.strides());
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

void Copy(Bytes to, Bytes from) {
  if (to.data() != from.data()) std::ranges::copy(from, to.begin());
}

void Check(const Operation& operation, const absl::Status& status) {
  if (status.ok()) return;
  throw CommunicationError(absl::StrCat(operation.label(), " failed: ", status.message()));
}

class SharedMemoryCommunicator final : public Communicator {
 public:
  SharedMemoryCommunicator(const Members& members, int rank, std::chrono::milliseconds timeout)
      : Communicator(rank, members.size()),
        mover_(std::make_shared<Mover>(members, rank, timeout)) {
    for (int step = 1; step < size(); ++step) peers_.push_back((rank + step) % size());
  }
  ~SharedMemoryCommunicator() override { mover_->Abort(); }

  Pending AllReduce(const at::Tensor& tensor) override {
    const Bytes whole = BytesOf(tensor);
    const SumFunction sum = SumOf(tensor.scalar_type());
    const auto summing = New(Typed("all-reduce", tensor), {tensor});
    if (size() == 2 || whole.size() * peers_.size() <= kOneRoundBytes) {
      for (const int peer : peers_) summing->Send(peer, whole);
      summing->ReceiveSum(whole, whole.data(), sum);
      return Start(summing);
    }
    const auto share = [&, width = WholeLines(whole.size() / size() + 1)](int owner) {
      const Bytes rest = whole.subspan(std::min(whole.size(), owner * width));
      return rest.first(std::min(rest.size(), width));
    };
    const auto gathering = New(summing->label(), {tensor});
    for (const int peer : peers_) {
      summing->Send(peer, share(peer));
      gathering->Send(peer, share(rank()));
      gathering->Receive(peer, share(peer));
    }
    summing->ReceiveSum(share(rank()), share(rank()).data(), sum);
    Check(*summing, mover_->Start(summing));
    return Start(gathering);
  }

  Pending Broadcast(const at::Tensor& tensor, int root) override {
    if (root != rank()) CheckPeer(root);
    const auto operation = New("broadcast", {tensor});
    if (root != rank()) {
      operation->Receive(root, BytesOf(tensor));
    } else {
      for (const int peer : peers_) operation->Send(peer, BytesOf(tensor));
    }
    return Start(operation);
  }

  Pending AllGather(const at::Tensor& whole, const at::Tensor& part) override {
    const auto operation = New("all-gather", {whole, part});
    for (const int peer : peers_) {
      operation->Send(peer, BytesOf(part));
      operation->Receive(peer, PartOf(whole, part, peer));
    }
    Copy(PartOf(whole, part, rank()), BytesOf(part));
    return Start(operation);
  }

  Pending ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override {
    const auto operation = New(Typed("reduce-scatter", whole), {whole, part});
    for (const int peer : peers_) operation->Send(peer, PartOf(whole, part, peer));
    operation->ReceiveSum(BytesOf(part), PartOf(whole, part, rank()).data(),
                          SumOf(whole.scalar_type()));
    return Start(operation);
  }

  Pending AllToAll(const at::Tensor& output, const at::Tensor& input,
                   std::vector<int64_t> output_rows, std::vector<int64_t> input_rows) override {
    const std::vector<Bytes> to = SplitRows(output, output_rows);
    const std::vector<Bytes> from = SplitRows(input, input_rows);
    TORCH_CHECK(to[rank()].size() == from[rank()].size(),
                "a rank must take from itself what it gives itself");
    const auto operation = New("all-to-all", {output, input});
    for (const int peer : peers_) {
      operation->Send(peer, from[peer]);
      operation->Receive(peer, to[peer]);
    }
    Copy(to[rank()], from[rank()]);
    return Start(operation);
  }

  Pending Send(const at::Tensor& tensor, int peer) override {
    CheckPeer(peer);
    if (tensor.numel() == 0) return {};
    const at::Tensor plain = tensor.resolve_conj().resolve_neg().contiguous();
    const auto operation = New("transfer", {plain}, Lane::kDirect);
    operation->Send(peer, BytesOf(plain));
    return Start(operation);
  }

  Pending Recv(const at::Tensor& tensor, int peer) override {
    CheckPeer(peer);
    if (tensor.numel() == 0) return {};
    if (!tensor.is_contiguous()) return RecvStrided(*this, tensor, peer);
    const auto operation = New("transfer", {tensor}, Lane::kDirect);
    operation->Receive(peer, BytesOf(tensor));
    return Start(operation);
  }

  void Abort() override { mover_->Abort(); }

 private:
  static std::string Typed(const char* name, const at::Tensor& tensor) {
    return absl::StrCat(name, " of ", c10::toString(tensor.scalar_type()));
  }

  void CheckPeer(int peer) const {
    TORCH_CHECK(peer >= 0 && peer < size() && peer != rank(), "rank ", rank(), " of ", size(),
                " has no peer ", peer);
  }

  Bytes PartOf(const at::Tensor& whole, const at::Tensor& part, int owner) const {
    TORCH_CHECK(whole.dtype() == part.dtype() && whole.numel() == part.numel() * size(),
                whole.dtype(), whole.sizes(), " is not ", size(), " times ", part.dtype(),
                part.sizes());
    return BytesOf(whole).subspan(owner * part.nbytes(), part.nbytes());
  }

  std::vector<Bytes> SplitRows(const at::Tensor& tensor, const std::vector<int64_t>& rows) const {
    TORCH_CHECK(std::ssize(rows) == size(), "an all-to-all needs a count of rows for each rank");
    std::vector<Bytes> parts;
    for (const at::Tensor& part : tensor.split_with_sizes(rows)) parts.push_back(BytesOf(part));
    return parts;
  }

  std::shared_ptr<Operation> New(std::string label, std::vector<at::Tensor> tensors,
                                 Lane lane = Lane::kCollective) const {
    return std::make_shared<Operation>(mover_->members(), rank(), lane, std::move(label),
                                       std::make_shared<decltype(tensors)>(std::move(tensors)));
  }

  Pending Start(const std::shared_ptr<Operation>& operation) {
    Check(*operation, mover_->Start(operation));
    return Pending([mover = mover_, operation] { Check(*operation, mover->Await(*operation)); });
  }

  std::shared_ptr<Mover> mover_;  // A Pending may outlive the group.
  std::vector<int> peers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> ConnectSharedMemory(
    const TextExchange& exchange, int rank, int size, const std::string& place,
    std::chrono::milliseconds timeout) {
  if (size < 2 || size > kMaxRanks) {
    return absl::NotFoundError(absl::StrCat("shared memory is for 2 to ", kMaxRanks, " ranks"));
  }
  ASSIGN_OR_RETURN(Segment segment, ShareSegment(exchange, rank, Members::SegmentBytes(size),
                                                 absl::StrCat(place, " ", Members::kVersion)));
  auto group =
      std::make_unique<SharedMemoryCommunicator>(Members(std::move(segment), size), rank, timeout);
  exchange("");  // From here on, the death of any rank is noticed.
  return group;
}

}  // namespace lockstep
