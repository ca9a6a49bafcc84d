// The release that the programs report, and that names the archive.
#pragma once

#include <string_view>

namespace lockstep {

inline constexpr std::string_view kVersion = "0.3.0";

}  // namespace lockstep
