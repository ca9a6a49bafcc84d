// Keeps the ranks of a large job, which finish a step together, from all reporting it at once.
#pragma once

#include <algorithm>
#include <chrono>

namespace lockstep {

// How long `rank` of `ranks` holds back the news of a step that took `step`. Grants are at least
// three steps ahead, so training does not notice.
inline std::chrono::nanoseconds ReportDelay(int rank, int ranks, std::chrono::nanoseconds step) {
  constexpr std::chrono::nanoseconds kSpacing = std::chrono::microseconds(400);
  return rank * std::min(kSpacing, step / (2 * ranks));
}

}  // namespace lockstep
