// Asynchronous tensor exchange within one group of ranks.
//
// NCCL's rules hold on every backend: the members of a group issue its collectives in one order,
// and a Send meets the peer's next Recv, whatever it carries.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "ATen/core/Tensor.h"

namespace lockstep {

// A peer has gone or does not answer, or the group was aborted.
class CommunicationError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An operation in flight. Its tensors must be left alone until Wait has returned.
class [[nodiscard]] Pending {
 public:
  Pending() = default;
  explicit Pending(std::function<void()> wait) : wait_(std::move(wait)) {}
  Pending(Pending&& other) noexcept : wait_(std::exchange(other.wait_, nullptr)) {}
  Pending& operator=(Pending&& other) noexcept {
    wait_ = std::exchange(other.wait_, nullptr);
    return *this;
  }

  // On a CPU this blocks. On a GPU it orders the current stream after the operation, and returns.
  void Wait() {
    if (wait_) std::exchange(wait_, nullptr)();
  }

 private:
  std::function<void()> wait_;
};

// Tensors are contiguous unless said otherwise. Peers and roots are ranks within the group.
class Communicator {
 public:
  Communicator(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Sums in place.
  virtual Pending AllReduce(const at::Tensor& tensor) = 0;
  virtual Pending Broadcast(const at::Tensor& tensor, int root) = 0;
  // part: [n, ...] -> whole: [size * n, ...]. `part` may be this rank's part of `whole`.
  virtual Pending AllGather(const at::Tensor& whole, const at::Tensor& part) = 0;
  // whole: [size * n, ...] -> part: [n, ...] of the sum. It may overwrite `whole`, and `part` may
  // be this rank's part of it.
  virtual Pending ReduceScatter(const at::Tensor& part, const at::Tensor& whole) = 0;
  // Sends the next input_rows[r] rows to each rank r, and takes output_rows[r] from it.
  virtual Pending AllToAll(const at::Tensor& output, const at::Tensor& input,
                           std::vector<int64_t> output_rows, std::vector<int64_t> input_rows) = 0;
  // Of any dtype, shape and strides. The peer knows the dtype and shape: no header is sent.
  virtual Pending Send(const at::Tensor& tensor, int peer) = 0;
  virtual Pending Recv(const at::Tensor& tensor, int peer) = 0;

  // Ends what is in flight and closes the group for good. Safe from any thread.
  virtual void Abort() = 0;

 private:
  int rank_;
  int size_;
};

// The group of one, in which every collective is at most a copy.
std::unique_ptr<Communicator> NewSoloCommunicator();

}  // namespace lockstep
