// Keeps the host ahead of a GPU: times and copies that don't make it wait for queued work.
#pragma once

#include <chrono>
#include <memory>

#include "ATen/core/Tensor.h"

namespace c10 {
struct Event;
}

namespace lockstep {

// The point that a device reaches when it has done all that was queued so far.
class Marker {
 public:
  explicit Marker(c10::Device device);

  bool reached() const;
  void Wait() const;
  // Waits for this marker, which must be the later one.
  double SecondsSince(const Marker& earlier) const;

 private:
  std::chrono::steady_clock::time_point made_ = std::chrono::steady_clock::now();
  std::shared_ptr<c10::Event> event_;  // None on a CPU, which has no queue.
};

// Host memory from and to which `device` copies asynchronously.
at::Tensor HostBuffer(at::IntArrayRef shape, at::ScalarType dtype, c10::Device device);

}  // namespace lockstep
