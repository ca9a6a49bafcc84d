// All that differs between the CPU worker and the CUDA/NCCL one.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "c10/core/Device.h"
#include "c10/util/intrusive_ptr.h"
#include "worker/comm/communicator.h"

namespace c10d {
class Store;
}

namespace lockstep {

// How long an operation waits for its peers. The controller's deadline for a step, which a job can
// set, ends a wait long before.
inline constexpr std::chrono::hours kCommunicationTimeout{24};

struct DeviceInfo {
  std::string name;          // The maker's, such as "NVIDIA H100 80GB HBM3".
  int count = 1;             // Devices of its type that this process sees.
  int64_t memory_bytes = 0;  // Of this one, in all.
  std::string transport;     // Of the latest group: `nccl`, `gloo` or `shared-memory`.
  std::map<std::string, std::string> versions;  // Of the libraries and the driver behind it.
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual c10::Device device() const = 0;
  virtual DeviceInfo Describe() const { return {.name = device().str()}; }
  // The most FLOP/s that the device could reach in dense matrix products, or 0 if that is unknown.
  // On a CPU, with as many cores as libtorch has threads.
  virtual double PeakFlops(at::ScalarType /*dtype*/) const { return 0; }

  // Connects `size` ranks that share `store`.
  virtual std::unique_ptr<Communicator> Connect(const c10::intrusive_ptr<c10d::Store>& store,
                                                int rank, int size) = 0;
  // Aborts groups that this backend made, in a way that cannot deadlock. Never throws.
  virtual void Abort(const std::vector<Communicator*>& groups) = 0;
  // Whether an operation of the group has failed that no Wait could have reported.
  virtual bool HasFailed(Communicator& group) const = 0;

  virtual int64_t AvailableMemoryBytes() const = 0;
  // The most that has been in use since ReleaseMemory.
  virtual int64_t PeakMemoryBytes() const = 0;
  // Gives what the allocator has cached back to the system. Throws if the device is broken.
  virtual void ReleaseMemory() = 0;
};

enum class CpuTransport {
  kAuto,  // Shared memory for a group whose ranks have one host and one address; otherwise Gloo.
  kGloo,
};

// Gloo listens on `address`.
std::unique_ptr<Backend> NewCpuBackend(std::string address,
                                       CpuTransport transport = CpuTransport::kAuto);

// `device` is `auto`, `cpu` or `cuda:N`. A program links one of two definitions: that of
// :cpu_only refuses CUDA, and that of :backend_cuda takes `auto` to mean a GPU if there is one.
absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const std::string& device,
                                                     const std::string& address);

}  // namespace lockstep
