#include "common/base/gpus.h"

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace lockstep {
namespace {

bool IsNumber(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

}  // namespace

int CountGpus(const char* visible, const std::filesystem::path& devices) {
  int count = 0;
  if (visible != nullptr) {
    // CUDA ignores everything from the first entry that names no device.
    for (std::string_view entry : absl::StrSplit(visible, ',')) {
      entry = absl::StripAsciiWhitespace(entry);
      if (!IsNumber(entry) && !entry.starts_with("GPU-") && !entry.starts_with("MIG-")) break;
      ++count;
    }
    return count;
  }
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(devices, error)) {
    const std::string name = entry.path().filename();
    std::string_view number = name;
    // WSL has one device file, however many GPUs there are.
    if (name == "dxg" || (absl::ConsumePrefix(&number, "nvidia") && IsNumber(number))) ++count;
  }
  return count;
}

}  // namespace lockstep
