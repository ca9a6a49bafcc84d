#include "absl/strings/str_cat.h"
#include "worker/comm/backend.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const std::string& device,
                                                     const std::string& address) {
  if (device == "auto" || device == "cpu") return NewCpuBackend(address);
  return absl::FailedPreconditionError(
      absl::StrCat("--device ", device,
                   ": this worker was built for the CPU; ./dev build --cuda makes the GPU worker"));
}

}  // namespace lockstep
