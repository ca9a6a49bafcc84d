#include "worker/device/marker.h"

#include "ATen/ops/empty.h"
#include "c10/core/Event.h"
#include "c10/core/impl/VirtualGuardImpl.h"

namespace lockstep {

Marker::Marker(c10::Device device) {
  if (device.is_cpu()) return;
  // Of the two flags, this is the one that records a time.
  event_ = std::make_shared<c10::Event>(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  event_->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

bool Marker::reached() const { return !event_ || event_->query(); }

void Marker::Wait() const {
  if (event_) event_->synchronize();
}

double Marker::SecondsSince(const Marker& earlier) const {
  if (!event_) return std::chrono::duration<double>(made_ - earlier.made_).count();
  Wait();
  return earlier.event_->elapsedTime(*event_) / 1000;
}

at::Tensor HostBuffer(at::IntArrayRef shape, at::ScalarType dtype, c10::Device device) {
  return at::empty(shape, at::TensorOptions(dtype).pinned_memory(!device.is_cpu()));
}

}  // namespace lockstep
