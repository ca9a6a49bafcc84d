#include "common/base/timeout.h"

#include "absl/strings/str_cat.h"

namespace lockstep {

absl::StatusOr<absl::Duration> ParseTimeout(std::string_view flag, std::string_view text) {
  absl::Duration timeout;
  if (!absl::ParseDuration(text, &timeout) || timeout < absl::Milliseconds(100) ||
      timeout > absl::Hours(24)) {
    return absl::InvalidArgumentError(
        absl::StrCat(flag, ": '", text, "' is not a duration from 100ms to 24h, such as 10s"));
  }
  return timeout;
}

}  // namespace lockstep
