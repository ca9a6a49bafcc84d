#include "common/checkpoint/directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/checkpoint/catalog.h"
#include "common/checkpoint/manifest.h"
#include "common/checkpoint/names.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxTokenFileSize = 4096;

absl::Status MakeFolders(const std::filesystem::path& path, FileSystem& files) {
  std::filesystem::path parent = ".";
  std::filesystem::path folder;
  for (const std::filesystem::path& part : path) {
    folder /= part;
    std::error_code ignored;
    if (!std::filesystem::is_directory(folder, ignored)) {
      RETURN_IF_ERROR(files.MakeFolder(folder));
      RETURN_IF_ERROR(files.SyncFolder(parent));
    }
    parent = folder;
  }
  return absl::OkStatus();
}

absl::Status WriteSynced(const std::string& path, std::string_view text, FileSystem& files) {
  ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> file, files.Create(path));
  RETURN_IF_ERROR(file->WriteAt(0, text));
  return file->Sync();
}

// A reader, or a crash, sees all of the old file or all of the new.
absl::Status WriteAtomically(const std::string& folder, std::string_view name,
                             std::string_view text, FileSystem& files) {
  const std::string path = JoinPath(folder, name);
  const std::string unfinished = absl::StrCat(path, kUnfinishedSuffix);
  absl::Status status = WriteSynced(unfinished, text, files);
  if (status.ok()) status = files.Rename(unfinished, path);
  if (status.ok()) return files.SyncFolder(folder);
  files.RemoveFile(unfinished).IgnoreError();
  return status;
}

// The token and the description of its holder.
absl::StatusOr<std::pair<std::string, std::string>> ReadTokenFile(const std::string& directory) {
  ASSIGN_OR_RETURN(const std::string text,
                   ReadWholeFile(JoinPath(directory, kTokenName), kMaxTokenFileSize));
  return std::pair<std::string, std::string>(absl::StrSplit(text, '\n'));
}

// The lock goes with the directory if someone removes that, and another job may then take the path.
absl::Status CheckStillHeld(const std::string& directory, const std::string& token) {
  const auto found = ReadTokenFile(directory);
  if (found.ok() && found->first == token) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(directory, " is no longer this job's: ",
                   found.ok() ? absl::StrCat("it was taken by ", absl::CHexEscape(found->second))
                              : std::string(found.status().message())));
}

std::string DescribeHolder(const std::string& job_id) {
  std::array<char, 256> host = {};
  gethostname(host.data(), host.size() - 1);
  return absl::StrFormat("job %s of process %d on %s", job_id, getpid(), host.data());
}

std::string NewToken() {
  std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

// flock belongs to the open file and not to the process, so it also parts the jobs of one
// controller. The file is never removed: two holders could then lock two files.
absl::StatusOr<Descriptor> Lock(const std::string& directory) {
  const std::string path = JoinPath(directory, kLockName);
  Descriptor fd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
  if (fd.get() >= 0 && flock(fd.get(), LOCK_EX | LOCK_NB) == 0) return fd;
  const int error = errno;
  if (error != EWOULDBLOCK) {
    return absl::ErrnoToStatus(error, (fd.get() < 0 ? "cannot write " : "cannot lock ") + path);
  }
  const auto token = ReadTokenFile(directory);
  return absl::AlreadyExistsError(absl::StrCat(
      directory, " is in use by ", token.ok() ? absl::CHexEscape(token->second) : "another job"));
}

bool IsLink(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_symlink(path, ignored);
}

// Removes what saves left in `folder`, but for the files of `manifest`; then the folder, if empty.
absl::Status Sweep(const std::string& folder, const v1::Manifest& manifest, FileSystem& files) {
  // A link is the user's doing, and what it leads to may be another run's.
  if (IsLink(folder)) return absl::OkStatus();
  const absl::StatusOr<std::vector<std::string>> names = ListFolder(folder);
  if (absl::IsNotFound(names.status())) return absl::OkStatus();
  RETURN_IF_ERROR(names.status());
  std::set<std::string_view> listed;
  for (const v1::ShardFile& shard : manifest.files()) listed.insert(shard.name());
  for (const std::string& name : *names) {
    if (IsSaveProduct(name) && !listed.contains(name)) {
      RETURN_IF_ERROR(files.RemoveFile(JoinPath(folder, name)));
    }
  }
  return files.RemoveFolderIfEmpty(folder);
}

absl::Status RemoveCheckpoint(const CheckpointInfo& checkpoint, FileSystem& files) {
  // Only an intact manifest of this step proves that the folder is ours.
  const absl::StatusOr<v1::Manifest> manifest = ReadManifest(checkpoint.folder);
  if (!manifest.ok() || manifest->step() != checkpoint.step || IsLink(checkpoint.folder)) {
    return absl::OkStatus();
  }
  // The manifest goes first, so that a crash leaves a partial checkpoint and not a damaged one.
  RETURN_IF_ERROR(files.RemoveFile(JoinPath(checkpoint.folder, kManifestName)));
  RETURN_IF_ERROR(files.SyncFolder(checkpoint.folder));
  return Sweep(checkpoint.folder, v1::Manifest(), files);
}

}  // namespace

CheckpointDirectory::CheckpointDirectory(std::string path, std::string token, Descriptor lock,
                                         FileSystem& files)
    : path_(std::move(path)), token_(std::move(token)), lock_(std::move(lock)), files_(files) {}

absl::StatusOr<std::unique_ptr<CheckpointDirectory>> CheckpointDirectory::Claim(
    const std::string& path, const std::string& job_id, FileSystem& files) {
  if (path.empty()) return absl::InvalidArgumentError("the checkpoint directory's path is empty");
  if (HasManifest(path)) {
    return absl::FailedPreconditionError(
        absl::StrCat(path, " holds a ", kManifestName,
                     ", so it is one checkpoint and not a run's directory; to start from it, use "
                     "checkpoint.resume_from"));
  }
  RETURN_IF_ERROR(MakeFolders(path, files));
  ASSIGN_OR_RETURN(Descriptor lock, Lock(path));
  std::string token = NewToken();
  RETURN_IF_ERROR(WriteAtomically(path, kTokenName,
                                  absl::StrCat(token, "\n", DescribeHolder(job_id), "\n"), files));
  return std::unique_ptr<CheckpointDirectory>(
      new CheckpointDirectory(path, std::move(token), std::move(lock), files));
}

absl::StatusOr<std::unique_ptr<CheckpointDirectory>> CheckpointDirectory::Reclaim(
    const std::string& path, const std::string& job_id, const std::string& token,
    FileSystem& files) {
  if (token.empty() || !CheckStillHeld(path, token).ok()) return Claim(path, job_id, files);
  ASSIGN_OR_RETURN(Descriptor lock, Lock(path));
  RETURN_IF_ERROR(CheckStillHeld(path, token));
  // Only the holder's description changes, so a full disk must not cost the job its directory.
  WriteAtomically(path, kTokenName, absl::StrCat(token, "\n", DescribeHolder(job_id), "\n"), files)
      .IgnoreError();
  return std::unique_ptr<CheckpointDirectory>(
      new CheckpointDirectory(path, token, std::move(lock), files));
}

absl::StatusOr<std::string> CheckpointDirectory::Commit(const v1::JobSpec& job,
                                                        std::span<const v1::SaveResult> results) {
  RETURN_IF_ERROR(CheckStillHeld(path_, token_));
  std::string folder = StepFolder(path_, results.empty() ? 0 : results.front().step());
  if (const auto old = ReadManifest(folder); absl::IsUnimplemented(old.status())) {
    return old.status();
  }
  ASSIGN_OR_RETURN(const v1::Manifest manifest, BuildManifest(folder, job, results));
  ASSIGN_OR_RETURN(const std::string text, EncodeManifest(manifest));
  // Retention is about to rely on this checkpoint, so a manifest that would not load is no good.
  RETURN_IF_ERROR(DecodeManifest(text, absl::StrCat("the new manifest of ", folder)).status());
  RETURN_IF_ERROR(files_.SyncFolder(folder));
  RETURN_IF_ERROR(files_.SyncFolder(path_));
  RETURN_IF_ERROR(WriteAtomically(folder, kManifestName, text, files_));
  // The checkpoint stands either way, and what is left goes with it in the end.
  Sweep(folder, manifest, files_).IgnoreError();
  return folder;
}

absl::Status CheckpointDirectory::Discard(int step) {
  RETURN_IF_ERROR(CheckStillHeld(path_, token_));
  const std::string folder = StepFolder(path_, step);
  const absl::StatusOr<v1::Manifest> manifest = ReadManifest(folder);
  // Without reading the manifest, there is no telling which files it needs.
  if (!manifest.ok() && !absl::IsNotFound(manifest.status())) return absl::OkStatus();
  return Sweep(folder, manifest.value_or(v1::Manifest()), files_);
}

absl::Status CheckpointDirectory::Retain(int step, int keep, const std::set<int>& damaged) {
  RETURN_IF_ERROR(CheckStillHeld(path_, token_));
  std::set<int> still_damaged = damaged;
  still_damaged.erase(step);
  ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> checkpoints,
                   ListCheckpoints(path_, still_damaged));
  absl::Status status;
  int kept = 0;
  for (const CheckpointInfo& checkpoint : checkpoints) {
    if (checkpoint.step > step) continue;
    if (checkpoint.health == CheckpointHealth::kPartial) {
      if (checkpoint.step < step) status.Update(Sweep(checkpoint.folder, v1::Manifest(), files_));
    } else if (keep > 0 && kept == keep) {
      status.Update(RemoveCheckpoint(checkpoint, files_));
    } else if (checkpoint.health == CheckpointHealth::kGood) {
      ++kept;
    }
  }
  return status;
}

absl::Status CheckSharedDirectory(const std::string& path, const std::string& token, int rank,
                                  FileSystem& files) {
  const auto found = ReadTokenFile(path);
  if (!found.ok() || found->first != token) {
    return absl::FailedPreconditionError(
        absl::StrCat("checkpoint.directory ", path, " is not the same folder for rank ", rank,
                     " as for the controller (",
                     found.ok() ? "it holds another job's token" : found.status().message(),
                     "); it must be on a file system that they share"));
  }
  // The token in the name keeps apart the probes of jobs that follow one another.
  const std::string probe = JoinPath(path, absl::StrCat(".lockstep-probe-", token, "-", rank));
  absl::Status status = WriteSynced(probe, token, files);
  status.Update(files.RemoveFile(probe));
  if (status.ok()) return status;
  return absl::FailedPreconditionError(absl::StrCat(
      "checkpoint.directory ", path, " is not writable for rank ", rank, ": ", status.message()));
}

}  // namespace lockstep
