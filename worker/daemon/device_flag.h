// The `--device` flag of the worker and of its commands.
#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace lockstep {

// INVALID_ARGUMENT unless `device` is `auto`, `cpu` or `cuda:N`.
absl::Status CheckDeviceFlag(std::string_view device);

}  // namespace lockstep
