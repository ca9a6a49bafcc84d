#include "worker/daemon/device_flag.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace lockstep {

absl::Status CheckDeviceFlag(std::string_view device) {
  std::string_view index = device;
  const bool is_gpu = absl::ConsumePrefix(&index, "cuda:") && !index.empty() &&
                      std::ranges::all_of(index, absl::ascii_isdigit);
  if (device == "auto" || device == "cpu" || is_gpu) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("--device: '", device, "' is not auto, cpu or cuda:N"));
}

}  // namespace lockstep
