#include "tests/support/stand_in_runtime.h"

#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/detail/PrivateUse1HooksInterface.h"
#include "ATen/ops/from_blob.h"
#include "c10/core/impl/DeviceGuardImplInterface.h"
#include "tests/support/stand_in.h"

namespace lockstep {
namespace {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 8;
// No address with this bit is valid on x86-64.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;

void* Flipped(const void* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ kDeviceBit);
}

void* NewGarbage(size_t bytes) {
  const size_t size = (bytes / 64 + 1) * 64;
  return std::memset(std::aligned_alloc(64, size), 0xff, size);
}

struct PinnedBlock {
  std::shared_ptr<void> memory;
  size_t bytes = 0;
};

struct Read {
  int64_t position;
  at::Tensor to;
  at::Tensor values;
  std::shared_ptr<void> memory;  // Of `to`, which may not own it.
};

struct Queue {
  int64_t queued = 0;
  int64_t done = 0;
  std::deque<Read> reads;
  HostWaits waits;
};

struct Event {
  c10::DeviceIndex device;
  int64_t position;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
  bool polled = false;
};

// libtorch has one registry of devices for a process, so this too is global.
struct Runtime {
  void RunUntil(c10::DeviceIndex device, int64_t position) {
    Queue& queue = queues.at(device);
    queue.done = std::max(queue.done, position);
    for (; !queue.reads.empty() && queue.reads.front().position <= position;
         queue.reads.pop_front()) {
      queue.reads.front().to.copy_(queue.reads.front().values);
    }
  }

  std::shared_ptr<void> PinnedMemoryAt(const void* address) const {
    auto block = pinned.upper_bound(static_cast<const char*>(address));
    if (block == pinned.begin()) return nullptr;
    --block;
    return address < block->first + block->second.bytes ? block->second.memory : nullptr;
  }

  std::recursive_mutex mutex;  // Dropping a read may free pinned memory.
  std::array<Queue, kDevices> queues;
  std::map<const char*, PinnedBlock> pinned;
};

Runtime& TheRuntime() {
  static Runtime& runtime = *new Runtime;
  return runtime;
}

template <typename Function>
auto WithRuntime(const Function& function) {
  const std::scoped_lock lock(TheRuntime().mutex);
  return function(TheRuntime());
}

thread_local c10::DeviceIndex current_device = 0;

class DeviceMemory final : public c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = NewGarbage(bytes);
    return {Flipped(memory), memory, std::free, {kType, current_device}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(Flipped(to), Flipped(from), bytes);
  }
};

class PinnedMemory final : public c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto* memory = static_cast<char*>(NewGarbage(bytes));
    WithRuntime([&](Runtime& runtime) { runtime.pinned[memory] = {{memory, std::free}, bytes}; });
    const auto release = [](void* block) {
      WithRuntime([&](Runtime& runtime) { runtime.pinned.erase(static_cast<char*>(block)); });
    };
    return {memory, memory, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};

// All streams of a device are one queue.
class Guard final : public c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, device.index())};
  }
  void setDevice(c10::Device device) const override { current_device = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    stand_in::Stall({kType, device}, "synchronize");
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    delete static_cast<Event*>(*event);
    *event = WithRuntime([device = stream.device_index()](Runtime& runtime) {
      return new Event{device, ++runtime.queues.at(device).queued};
    });
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  // As a busy GPU is, it is behind when first asked.
  bool queryEvent(void* handle) const override {
    return WithRuntime([event = static_cast<Event*>(handle)](Runtime& runtime) {
      if (event == nullptr) return true;
      if (std::exchange(event->polled, true)) runtime.RunUntil(event->device, event->position);
      return runtime.queues[event->device].done >= event->position;
    });
  }
  void synchronizeEvent(void* handle) const override {
    WithRuntime([event = static_cast<Event*>(handle)](Runtime& runtime) {
      if (event == nullptr || runtime.queues[event->device].done >= event->position) return;
      ++runtime.queues[event->device].waits.events;
      runtime.RunUntil(event->device, event->position);
    });
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*device*/) const override {
    const auto time = static_cast<Event*>(second)->time - static_cast<Event*>(first)->time;
    return std::chrono::duration<double, std::milli>(time).count();
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_; }
  bool isPinnedPtr(const void* address) const override {
    return WithRuntime(
        [&](Runtime& runtime) { return runtime.PinnedMemoryAt(address) != nullptr; });
  }

  c10::Allocator* pinned_ = new PinnedMemory;
};

// Before any backward pass, since autograd counts the devices only once.
const bool kRegistered = [] {
  c10::register_privateuse1_backend("standin");
  const c10::impl::DeviceGuardImplRegistrar guard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kType, stand_in::DeviceAllocator());
  return true;
}();

}  // namespace

c10::Device StandInDevice(int index) {
  TORCH_CHECK(index < kDevices, "there are only ", kDevices, " stand-in devices");
  return {kType, static_cast<c10::DeviceIndex>(index)};
}

HostWaits TakeHostWaits(c10::Device device) {
  return WithRuntime(
      [&](Runtime& runtime) { return std::exchange(runtime.queues.at(device.index()).waits, {}); });
}

namespace stand_in {

c10::Allocator* DeviceAllocator() {
  static c10::Allocator* const kAllocator = new DeviceMemory;
  return kAllocator;
}

at::Tensor OnHost(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(
      tensor.numel() > 0 ? Flipped(tensor.const_data_ptr()) : nullptr, tensor.sizes(),
      tensor.strides(), [storage = tensor.storage()](void* /*data*/) {}, tensor.scalar_type());
}

bool IsPinned(const at::Tensor& tensor) {
  return at::detail::getPrivateUse1Hooks().isPinnedPtr(tensor.const_data_ptr());
}

void Stall(c10::Device device, std::string cause) {
  WithRuntime([&](Runtime& runtime) {
    Queue& queue = runtime.queues.at(device.index());
    queue.waits.stalls.push_back(std::move(cause));
    runtime.RunUntil(device.index(), queue.queued);
  });
}

void QueueRead(const at::Tensor& to, const at::Tensor& from) {
  WithRuntime([&](Runtime& runtime) {
    Queue& queue = runtime.queues.at(from.device().index());
    ++queue.waits.deferred_reads;
    queue.reads.push_back(
        {++queue.queued, to, OnHost(from).clone(), runtime.PinnedMemoryAt(to.const_data_ptr())});
  });
}

}  // namespace stand_in
}  // namespace lockstep
