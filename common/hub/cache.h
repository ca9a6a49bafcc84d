// One model's part of huggingface_hub's cache:
//
//   models--OWNER--NAME/blobs/ETAG               a file's content
//                       snapshots/COMMIT/FILE    a link to its blob
//                       .no_exist/COMMIT/FILE    empty; the commit has no such file
//                       refs/REVISION            a commit
//   .locks/models--OWNER--NAME/ETAG.lock         held by whoever downloads the blob
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace lockstep {

// Forty hex digits.
bool IsCommit(std::string_view text);

// Makes the folders that `path` lies in.
absl::Status MakeParents(const std::string& path);

// Every change is atomic. The caller has made sure that names are safe in a path.
class ModelCache {
 public:
  ModelCache(const std::string& cache, const std::string& model);

  std::string Snapshot(const std::string& commit) const { return folder_ + "/snapshots/" + commit; }
  std::string Blob(const std::string& etag) const { return folder_ + "/blobs/" + etag; }
  std::string Lock(const std::string& etag) const { return locks_ + "/" + etag + ".lock"; }

  // Whether the commit has the file, which is then in its snapshot. None if the cache cannot tell.
  std::optional<bool> Has(const std::string& commit, const std::string& file) const;
  absl::Status Link(const std::string& commit, const std::string& file,
                    const std::string& etag) const;

  // A commit is its own.
  std::optional<std::string> CommitOf(const std::string& revision) const;

  // These two only spare later requests, so a cache that is read-only does without them.
  void NoteAbsent(const std::string& commit, const std::string& file) const;
  void NoteCommit(const std::string& revision, const std::string& commit) const;

 private:
  std::string folder_;
  std::string locks_;
};

}  // namespace lockstep
