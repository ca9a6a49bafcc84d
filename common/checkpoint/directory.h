// A job's exclusive hold on its checkpoint directory, through which the controller commits and
// removes checkpoints.
#pragma once

#include <memory>
#include <set>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/checkpoint/file_system.h"
#include "lockstep/v1/checkpoint.pb.h"

namespace lockstep {

// Every call blocks on the disk. Not thread-safe.
class CheckpointDirectory {
 public:
  // Creates the directory, proves it writable, and locks it until the result is dropped or the
  // process dies. AlreadyExists, naming the holder, if a live job of any controller has it.
  static absl::StatusOr<std::unique_ptr<CheckpointDirectory>> Claim(
      const std::string& path, const std::string& job_id, FileSystem& files = FileSystem::Local());
  // Like Claim, for a job that an earlier process gave `token`. If the directory still shows that,
  // no other job has had it since, and the token stays.
  static absl::StatusOr<std::unique_ptr<CheckpointDirectory>> Reclaim(
      const std::string& path, const std::string& job_id, const std::string& token,
      FileSystem& files = FileSystem::Local());

  const std::string& path() const { return path_; }
  // For AttemptSpec.directory_token. Each claim draws a new one.
  const std::string& token() const { return token_; }

  // Makes a checkpoint of one result from each rank, and gives its folder. Fails if a rank failed,
  // the ranks disagree, or some element is not stored exactly once. Replaces what the step's
  // folder held, unless that is in a newer format. Safe to repeat.
  absl::StatusOr<std::string> Commit(const v1::JobSpec& job,
                                     std::span<const v1::SaveResult> results);

  // Frees the space of a save that will not be committed. A committed checkpoint stays.
  absl::Status Discard(int step);

  // Call after committing `step`. Keeps it and the good checkpoints before it, `keep` in all (zero
  // keeps all), and removes what is older, and unfinished saves before `step`. Later steps, and the
  // steps in `damaged` (see ListCheckpoints), do not count as kept. A step that has been committed
  // anew no longer belongs in `damaged`.
  absl::Status Retain(int step, int keep, const std::set<int>& damaged = {});

 private:
  CheckpointDirectory(std::string path, std::string token, Descriptor lock, FileSystem& files);

  std::string path_;
  std::string token_;
  Descriptor lock_;
  FileSystem& files_;
};

// A worker's check before step 1: the directory shows the controller's token, and is writable.
absl::Status CheckSharedDirectory(const std::string& path, const std::string& token, int rank,
                                  FileSystem& files = FileSystem::Local());

}  // namespace lockstep
