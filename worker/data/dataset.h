// A job's samples. Each is a function of the seed and its global index alone, so any rank can read
// any sample, and a resumed run needs nothing but the index at which to go on.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// A target that adds nothing to the loss.
inline constexpr int64_t kMaskedTarget = -100;

enum class Split { kTrain, kValidation };

class Dataset {
 public:
  // `job` is resolved. A job without validation sources has an empty validation set.
  static absl::StatusOr<std::unique_ptr<Dataset>> Open(const v1::JobSpec& job, Split split);

  virtual ~Dataset() = default;

  // Validation: how many samples there are. Training: how many the sources hold together; the
  // stream does not end there, but runs on through epoch after epoch.
  virtual int64_t size() const = 0;

  // Fills `tokens` and `targets`, both of `data.sequence_length` elements, with sample `index`,
  // which counts from 0. Safe to call from several threads.
  virtual absl::Status Read(int64_t index, std::span<int64_t> tokens,
                            std::span<int64_t> targets) const = 0;
};

}  // namespace lockstep
