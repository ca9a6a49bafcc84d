#include <malloc.h>

#include <algorithm>
#include <fstream>
#include <string>

#include "ATen/Parallel.h"
#include "torch/version.h"
#include "worker/comm/backend.h"
#include "worker/comm/gloo.h"
#include "worker/device/peak.h"
#include "worker/kernels/cpu/allocator.h"

namespace lockstep {
namespace {

int64_t BytesInProcFile(const char* path, const char* label) {
  std::ifstream file(path);
  int64_t kibibytes = 0;
  for (std::string word; file >> word;) {
    if (word == label && file >> kibibytes) break;
  }
  return kibibytes * 1024;
}

int64_t WithinContainer(int64_t bytes) {
  int64_t limit = 0;  // The file says "max" when there is none.
  std::ifstream("/sys/fs/cgroup/memory.max") >> limit;
  return limit > 0 ? std::min(bytes, limit) : bytes;
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(std::string address, CpuTransport transport)
      : address_(std::move(address)), transport_(transport) {}

  c10::Device device() const override { return c10::kCPU; }

  DeviceInfo Describe() const override {
    return {.name = ProcessorName(),
            .memory_bytes = WithinContainer(BytesInProcFile("/proc/meminfo", "MemTotal:")),
            .transport = "gloo",
            .versions = {{"libtorch", TORCH_VERSION}}};
  }

  double PeakFlops(at::ScalarType dtype) const override {
    return CorePeakFlops(dtype) * at::get_num_threads();
  }

  std::unique_ptr<Communicator> Connect(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                        int size) override {
    return ConnectGloo(store, rank, size, address_);
  }

  void Abort(const std::vector<Communicator*>& groups) override {
    for (Communicator* group : groups) group->Abort();
  }

  bool HasFailed(Communicator& /*group*/) const override { return false; }

  int64_t AvailableMemoryBytes() const override {
    return WithinContainer(BytesInProcFile("/proc/meminfo", "MemAvailable:"));
  }

  int64_t PeakMemoryBytes() const override {
    return BytesInProcFile("/proc/self/status", "VmHWM:");
  }

  void ReleaseMemory() override {
    arena_.Release();
    malloc_trim(0);
    std::ofstream("/proc/self/clear_refs") << 5;  // Resets VmHWM.
  }

 private:
  cpu::Arena& arena_ = cpu::UseArenaForTensors();
  std::string address_;
  CpuTransport transport_;
};

}  // namespace

std::unique_ptr<Backend> NewCpuBackend(std::string address, CpuTransport transport) {
  return std::make_unique<CpuBackend>(std::move(address), transport);
}

}  // namespace lockstep
