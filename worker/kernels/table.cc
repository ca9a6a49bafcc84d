#include "worker/kernels/table.h"

#include "ATen/Context.h"
#include "worker/kernels/checks.h"

namespace lockstep {
namespace {

const DeviceKernels* LinkedFor(c10::Device device) {
  const DeviceKernels* linked = LinkedKernels();
  return linked != nullptr && linked->type == device.type() ? linked : nullptr;
}

// A process has one device, so the first that asks is the one to check on.
const CheckedKernels& Checked(const DeviceKernels& linked, c10::Device device) {
  // libtorch has other kernels for a job that must repeat.
  if (at::globalContext().deterministicAlgorithms()) {
    static const CheckedKernels repeating = CheckKernels(linked, "cuda", device);
    return repeating;
  }
  static const CheckedKernels checked = CheckKernels(linked, "cuda", device);
  return checked;
}

}  // namespace

[[gnu::weak]] const DeviceKernels* LinkedKernels() { return nullptr; }

const Kernels& KernelsFor(const at::Tensor& x) {
  if (x.scalar_type() == at::kDouble || x.numel() == 0) return ReferenceKernels();
  if (const DeviceKernels* linked = LinkedFor(x.device()))
    return Checked(*linked, x.device()).kernels;
  return x.is_cpu() ? CpuKernels() : ReferenceKernels();
}

const std::vector<KernelVerdict>& KernelVerdicts(c10::Device device) {
  static const std::vector<KernelVerdict> none;
  const DeviceKernels* linked = LinkedFor(device);
  return linked != nullptr ? Checked(*linked, device).verdicts : none;
}

bool HasFp8(c10::Device device) {
  const DeviceKernels* linked = LinkedFor(device);
  return linked == nullptr || linked->has_fp8(device);
}

}  // namespace lockstep
