// The folders to which an operator has confined the files of jobs.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

namespace v1 {
class JobSpec;
}  // namespace v1

// A path counts as where it leads once `..` and symbolic links are followed, whether or not
// anything is there yet. Refusals are PERMISSION_DENIED, and never tell where a link points.
class PathPolicy {
 public:
  // Allows everything.
  PathPolicy() = default;

  // Jobs may read below all of these, which must be folders, and write below `writable`. With
  // both lists empty, everything is allowed.
  static absl::StatusOr<PathPolicy> Create(const std::vector<std::string>& readable,
                                           const std::vector<std::string>& writable);

  bool confines() const { return !readable_.empty(); }

  // One file or folder, without what it holds.
  absl::Status CheckRead(const std::string& path) const { return Check(path, /*written=*/false); }
  absl::Status Check(const std::string& path, bool written) const;

 private:
  std::vector<std::string> readable_;
  std::vector<std::string> writable_;
};

// A check gives up, and refuses the job, after looking at this many files.
inline constexpr int kMaxCheckedFiles = 1'000'000;

// Checks each of JobPaths with all that it can stand for: what a pattern matches, everything below
// a folder, and a file's companions, such as `a.idx` for `a.bin`. So code that opens only those,
// and takes only plain file names from an index, needs no check of its own. The job need not be
// resolved. An error names the field.
absl::Status CheckJobPaths(const v1::JobSpec& job, const PathPolicy& policy);

}  // namespace lockstep
