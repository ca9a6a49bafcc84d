#include "controller/core/ledger.h"

#include <algorithm>
#include <utility>

#include "controller/core/options.h"

namespace lockstep {

Ledger::Ticket Ledger::NoteChange(const std::string& job_id, bool urgent, absl::Time now) {
  waiting_.changed.insert(job_id);
  due_ = std::min(due_, urgent ? now : now + kWriteInterval);
  return begun_ + 1;
}

void Ledger::NoteForgotten(const std::string& job_id, absl::Time now) {
  waiting_.changed.erase(job_id);
  waiting_.forgotten.insert(job_id);
  due_ = std::min(due_, now + kWriteInterval);
}

const Ledger::Batch* Ledger::BeginWrite(absl::Time now) {
  if (writing_ || now < due_) return nullptr;
  due_ = absl::InfiniteFuture();
  ++begun_;
  return &writing_.emplace(std::exchange(waiting_, {}));
}

Ledger::Batch Ledger::EndWrite(const absl::Status& status, absl::Time now) {
  Batch batch = *std::exchange(writing_, std::nullopt);
  status_ = status;
  if (status.ok()) {
    written_ = begun_;
    return batch;
  }
  last_error_ = status;
  for (const std::string& id : batch.forgotten) NoteForgotten(id, now);
  for (const std::string& id : batch.changed) {
    if (!waiting_.forgotten.contains(id)) NoteChange(id, /*urgent=*/false, now);
  }
  return batch;
}

std::optional<absl::Status> Ledger::OutcomeOf(Ticket ticket) const {
  if (ticket <= written_) return absl::OkStatus();
  if (ticket <= begun_ - (writing_ ? 1 : 0)) return last_error_;
  return std::nullopt;
}

}  // namespace lockstep
