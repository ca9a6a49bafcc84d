// Which jobs have changed since they were written to the state directory, and when to write them.
// Changes gather while a write is under way, so a slow disk means fewer writes and holds up
// nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace lockstep {

class Ledger {
 public:
  // The number of the first write that holds a change. Any later one that succeeds holds it too.
  using Ticket = int64_t;
  struct Batch {
    std::set<std::string> changed;
    std::set<std::string> forgotten;
  };

  Ticket NoteChange(const std::string& job_id, bool urgent, absl::Time now);
  void NoteForgotten(const std::string& job_id, absl::Time now);

  // What to write now, if anything. It stays valid until EndWrite.
  const Batch* BeginWrite(absl::Time now);
  // Gives the batch back. One that failed is tried again later.
  Batch EndWrite(const absl::Status& status, absl::Time now);

  // Nothing while the write is yet to be answered.
  std::optional<absl::Status> OutcomeOf(Ticket ticket) const;
  // Of the latest write.
  const absl::Status& status() const { return status_; }
  // Why the latest write that failed did so.
  const absl::Status& last_error() const { return last_error_; }
  bool writing() const { return writing_.has_value(); }

 private:
  Batch waiting_;
  absl::Time due_ = absl::InfiniteFuture();
  std::optional<Batch> writing_;
  Ticket begun_ = 0;
  Ticket written_ = 0;
  absl::Status status_;
  absl::Status last_error_;
};

}  // namespace lockstep
