#include "controller/server/storage.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <ranges>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/checkpoint/catalog.h"
#include "common/checkpoint/directory.h"
#include "common/checkpoint/manifest.h"
#include "common/checkpoint/reader.h"
#include "controller/server/job_changes.h"

namespace lockstep {
namespace {

absl::Status InField(std::string_view field, const absl::Status& status) {
  return {status.code(), absl::StrCat(field, ": ", Printable(status.message()))};
}

std::vector<v1::Checkpoint> GoodCheckpoints(const std::string& directory,
                                            const std::set<int>& damaged) {
  std::vector<v1::Checkpoint> good;
  const auto found = ListCheckpoints(directory, damaged);
  if (!found.ok()) return good;
  for (const CheckpointInfo& info : *found | std::views::reverse) {
    if (info.health != CheckpointHealth::kGood) continue;
    good.emplace_back().set_step(info.step);
    good.back().set_path(info.folder);
  }
  return good;
}

absl::Status Verify(const std::string& folder) {
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
  return reader.Verify();
}

// Ranks verify what they load. No rank loads a checkpoint that leaves nothing to train, so that
// one is verified here.
absl::StatusOr<ResumePoint> FindOwn(const v1::JobSpec& job, std::set<int>& damaged,
                                    std::vector<std::string>& warnings) {
  std::string findings;
  while (true) {
    absl::StatusOr<ResumePoint> found = FindResumePoint(job.checkpoint().directory(), damaged);
    if (!found.ok()) {
      return absl::Status(found.status().code(), absl::StrCat(found.status().message(), findings));
    }
    ResumePoint point = *std::move(found);
    if (!point.checkpoint || point.checkpoint->step < job.training().steps()) return point;
    absl::Status verified = Verify(point.checkpoint->folder);
    if (verified.ok()) return point;
    if (!absl::IsDataLoss(verified)) return verified;
    damaged.insert(point.checkpoint->step);
    absl::StrAppend(&findings, "; ", verified.message());
    warnings.push_back(
        Printable(absl::StrCat(point.checkpoint->folder, " is damaged: ", verified.message())));
  }
}

absl::Status CompareWithSavedJob(const v1::JobSpec& job, const StartPoint& start,
                                 std::vector<std::string>& warnings) {
  ASSIGN_OR_RETURN(const v1::Manifest manifest, ReadManifest(start.checkpoint));
  const bool trains = start.from_other_run || start.checkpoint_step < job.training().steps();
  const absl::Status fits = CheckModelChanges(manifest.job().model(), job.model(), trains);
  if (!fits.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat(start.checkpoint, " does not fit the model: ", fits.message()));
  }
  const std::vector<std::string> changes = SampleOrderChanges(manifest.job(), job);
  if (!changes.empty() && !(start.from_other_run && job.checkpoint().weights_only())) {
    warnings.push_back(
        Printable(absl::StrCat(absl::StrJoin(changes, ", "), " changed since ", start.checkpoint,
                               " was saved, so samples may be repeated or left out")));
  }
  return absl::OkStatus();
}

}  // namespace

class Storage::Lane {
 public:
  explicit Lane(std::function<void(Event)> answer)
      : answer_(std::move(answer)), thread_([this](const std::stop_token& stop) { Run(stop); }) {}

  void Submit(StorageTask task) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(task));
    wake_.notify_one();
  }

 private:
  void Run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (wake_.wait(lock, stop, [this] { return !queue_.empty(); })) {
      StorageTask task = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      std::visit([&](auto& work) { Do(task.job_id, task.spec, work); }, task.work);
      lock.lock();
    }
  }

  void Do(const std::string& job_id, const v1::JobSpec& job, task::Prepare& work) {
    event::Prepared prepared{.job_id = job_id};
    prepared.start = FindStart(job_id, job, work, prepared.warnings);
    if (claims_.contains(job_id)) {
      prepared.checkpoints = GoodCheckpoints(job.checkpoint().directory(), work.damaged.own);
    }
    answer_(std::move(prepared));
  }

  absl::StatusOr<StartPoint> FindStart(const std::string& job_id, const v1::JobSpec& job,
                                       task::Prepare& work, std::vector<std::string>& warnings) {
    DamagedSteps& damaged = work.damaged;
    const v1::CheckpointSpec& spec = job.checkpoint();
    StartPoint start;
    const auto take = [&](std::string_view field, const absl::StatusOr<ResumePoint>& point) {
      if (!point.ok()) return InField(field, point.status());
      for (const std::string& warning : point->warnings) warnings.push_back(Printable(warning));
      const CheckpointInfo checkpoint = point->checkpoint.value_or(CheckpointInfo());
      start.checkpoint = checkpoint.folder;
      start.checkpoint_step = checkpoint.step;
      return absl::OkStatus();
    };
    if (!spec.directory().empty()) {
      if (!claims_.contains(job_id)) {
        auto claim = CheckpointDirectory::Reclaim(spec.directory(), job_id, work.directory_token);
        if (!claim.ok()) return InField("checkpoint.directory", claim.status());
        claims_[job_id] = *std::move(claim);
      }
      start.directory_token = claims_[job_id]->token();
      // At a restart, whatever is new in the directory is this job's own doing.
      const bool first_look = start.directory_token != work.directory_token;
      RETURN_IF_ERROR(take("checkpoint.directory", FindOwn(job, damaged.own, warnings)));
      if (first_look && start.checkpoint.empty()) {
        const absl::Status fresh = CheckNoManifestsLost(spec.directory());
        if (!fresh.ok()) return InField("checkpoint.directory", fresh);
      } else if (first_look && !spec.resume_from().empty()) {
        warnings.push_back(Printable(
            absl::StrCat("checkpoint.resume_from is ignored, since checkpoint.directory holds ",
                         start.checkpoint)));
      }
    }
    if (start.checkpoint.empty() && !spec.resume_from().empty()) {
      start.from_other_run = true;
      RETURN_IF_ERROR(
          take("checkpoint.resume_from", ResolveCheckpoint(spec.resume_from(), damaged.other_run)));
    }
    if (start.checkpoint.empty()) return start;
    const absl::Status fits = CompareWithSavedJob(job, start, warnings);
    if (fits.ok()) return start;
    return InField(start.from_other_run ? "checkpoint.resume_from" : "checkpoint.directory", fits);
  }

  void Do(const std::string& job_id, const v1::JobSpec& job, task::Commit& work) {
    CheckpointDirectory& directory = *claims_.at(job_id);
    const int step = work.results.front().step();
    event::Committed committed{job_id, step, directory.Commit(job, work.results)};
    absl::Status tidied;
    if (committed.folder.ok()) {
      work.damaged.erase(step);
      tidied = directory.Retain(step, work.skipped ? 0 : job.checkpoint().keep(), work.damaged);
    } else {
      tidied = directory.Discard(step);
    }
    if (!tidied.ok()) {
      committed.warnings.push_back(
          absl::StrCat("cannot remove old checkpoint files: ", Printable(tidied.message())));
    }
    committed.checkpoints = GoodCheckpoints(directory.path(), work.damaged);
    answer_(std::move(committed));
  }

  void Do(const std::string& job_id, const v1::JobSpec& /*job*/, task::Release& /*work*/) {
    claims_.erase(job_id);
  }

  const std::function<void(Event)> answer_;
  std::map<std::string, std::unique_ptr<CheckpointDirectory>> claims_;  // By job; thread_'s own.
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<StorageTask> queue_;
  std::jthread thread_;
};

Storage::Storage(const std::function<void(Event)>& answer) {
  for (std::unique_ptr<Lane>& lane : lanes_) lane = std::make_unique<Lane>(answer);
}

Storage::~Storage() = default;

void Storage::Submit(StorageTask task) {
  const size_t lane = std::hash<std::string>()(task.spec.checkpoint().directory()) % lanes_.size();
  lanes_[lane]->Submit(std::move(task));
}

}  // namespace lockstep
