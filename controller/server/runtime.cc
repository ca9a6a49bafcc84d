#include "controller/server/runtime.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/job/resolve.h"

namespace lockstep {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;
constexpr size_t kMaxSpecBytes = 1 << 20;
constexpr auto kCancelCheckInterval = std::chrono::milliseconds(200);
// Fast steps reach a watcher in batches, so that watching takes little from training.
constexpr absl::Duration kMinWatchInterval = absl::Milliseconds(20);

// Random, so that no worker mistakes a restarted controller's job for the one it holds.
std::string NewJobId() {
  std::random_device random;
  return absl::StrFormat("job-%08x%02x", random(), random() % 256);
}

v1::Job Summarize(const Job& job) {
  v1::Job summary = job.record();
  summary.clear_spec();
  summary.clear_ranks();
  summary.clear_checkpoints();
  summary.clear_events();
  return summary;
}

// The job with its metrics after `step`, or by default with the latest.
v1::Job WithMetrics(const Job& job, std::optional<int> step) {
  v1::Job result = job.record();
  const std::deque<v1::StepMetrics>& metrics = job.metrics();
  if (metrics.empty()) return result;
  const auto first = step ? std::ranges::upper_bound(metrics, *step, {}, &v1::StepMetrics::step)
                          : metrics.end() - 1;
  result.mutable_metrics()->Assign(first, metrics.end());
  return result;
}

}  // namespace

Runtime::Runtime(const ControllerOptions& options, bool quiet)
    : quiet_(quiet),
      start_time_(absl::Now()),
      start_(std::chrono::steady_clock::now()),
      controller_(options),
      storage_([this](Event event) { Post(std::move(event)); }),
      ticker_([this](const std::stop_token& stop) {
        const auto interval = absl::ToChronoNanoseconds(controller_.tick_interval());
        std::condition_variable_any sleeper;
        std::unique_lock lock(mutex_);
        while (!sleeper.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) {
          Apply(event::Tick{}).IgnoreError();
        }
      }) {}

Runtime::~Runtime() { Freeze(); }

void Runtime::Freeze() {
  const std::scoped_lock lock(mutex_);
  frozen_ = true;
}

void Runtime::Post(Event event) {
  const std::scoped_lock lock(mutex_);
  Apply(std::move(event)).IgnoreError();
}

absl::StatusOr<std::string> Runtime::Apply(Event event) {
  if (frozen_) return absl::UnavailableError("the controller is shutting down");
  // Setting the wall clock must not time anything out.
  const absl::Time now = start_time_ + absl::FromChrono(std::chrono::steady_clock::now() - start_);
  Effects effects = controller_.Apply(std::move(event), now);
  for (StorageTask& task : effects.storage) storage_.Submit(std::move(task));
  for (auto& [id, assignment] : effects.assignments) {
    if (connections_.contains(id)) connections_[id]->Send(std::move(assignment));
  }
  for (const ConnectionId id : effects.disconnects) {
    if (connections_.contains(id)) connections_[id]->Cancel();
  }
  for (const std::string& id : effects.changed_jobs) {
    for (auto [entry, end] = watchers_.equal_range(id); entry != end; ++entry) {
      entry->second->changed = true;
      entry->second->wake.notify_one();
    }
  }
  if (!quiet_) std::ranges::for_each(effects.log, Log);
  return std::move(effects.answer);
}

ConnectionId Runtime::Attach(WorkerConnection& connection) {
  const std::scoped_lock lock(mutex_);
  connections_[++last_connection_] = &connection;
  return last_connection_;
}

void Runtime::Report(ConnectionId connection, v1::WorkerReport report) {
  Post(event::Report{connection, std::move(report)});
}

void Runtime::Detach(ConnectionId connection) {
  const std::scoped_lock lock(mutex_);
  connections_.erase(connection);
  Apply(event::Disconnected{connection}).IgnoreError();
}

absl::StatusOr<v1::Job> Runtime::Describe(const absl::StatusOr<std::string>& id) const {
  RETURN_IF_ERROR(id.status());
  const Job* job = controller_.FindJob(*id);
  if (job == nullptr) return NoSuchJobError(*id);
  return WithMetrics(*job, std::nullopt);
}

absl::StatusOr<v1::Job> Runtime::SubmitJob(const v1::SubmitJobRequest& request) {
  if (request.request_id().size() > kMaxRequestIdBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("request_id: must have at most ", kMaxRequestIdBytes, " bytes"));
  }
  if (request.spec().ByteSizeLong() > kMaxSpecBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("spec: must have at most ", kMaxSpecBytes, " bytes"));
  }
  ASSIGN_OR_RETURN(v1::JobSpec spec, ResolveJob(request.spec()));
  if (request.validate_only()) {
    v1::Job job;
    job.set_name(spec.name());
    job.set_total_steps(spec.training().steps());
    *job.mutable_spec() = std::move(spec);
    return job;
  }
  const std::scoped_lock lock(mutex_);
  std::string id = NewJobId();
  while (controller_.FindJob(id) != nullptr) id = NewJobId();
  return Describe(Apply(event::Submit{std::move(id), request.request_id(), std::move(spec)}));
}

absl::StatusOr<v1::Job> Runtime::Command(event::Command command) {
  const std::scoped_lock lock(mutex_);
  return Describe(Apply(std::move(command)));
}

absl::StatusOr<v1::Job> Runtime::GetJob(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  return Describe(id);
}

// A page's token is the id of its first job.
absl::StatusOr<v1::ListJobsResponse> Runtime::ListJobs(const v1::ListJobsRequest& request) {
  if (request.page_size() < 0) return absl::InvalidArgumentError("page_size: must not be negative");
  const int size = request.page_size() == 0 ? kDefaultPageSize : request.page_size();
  const std::scoped_lock lock(mutex_);
  const std::vector<const Job*> jobs = controller_.Jobs();
  auto job = jobs.rbegin();
  if (!request.page_token().empty()) {
    job = std::find(jobs.rbegin(), jobs.rend(), controller_.FindJob(request.page_token()));
    if (job == jobs.rend()) return absl::InvalidArgumentError("page_token: unknown or expired");
  }
  v1::ListJobsResponse response;
  for (; job != jobs.rend() && response.jobs_size() < size; ++job) {
    *response.add_jobs() = Summarize(**job);
  }
  if (job != jobs.rend()) response.set_next_page_token((*job)->record().id());
  return response;
}

v1::ListWorkersResponse Runtime::ListWorkers() {
  const std::scoped_lock lock(mutex_);
  v1::ListWorkersResponse response;
  for (v1::Worker& worker : controller_.Workers()) *response.add_workers() = std::move(worker);
  return response;
}

absl::Status Runtime::WatchJob(const v1::WatchJobRequest& request,
                               const std::function<bool(const v1::Job&)>& send,
                               const std::function<bool()>& cancelled) {
  Watcher watcher;
  std::unique_lock lock(mutex_);
  if (watchers_.size() >= kMaxWatchers) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the controller serves at most ", kMaxWatchers, " watchers at once"));
  }
  const absl::Cleanup leave = [this, entry = watchers_.emplace(request.id(), &watcher)] {
    watchers_.erase(entry);
  };
  std::optional<int> after_step;
  if (request.has_after_step()) after_step = request.after_step();
  bool listening = true;
  while (listening) {
    std::optional<v1::Job> update;
    if (watcher.wake.wait_for(lock, kCancelCheckInterval, [&] { return watcher.changed; })) {
      const Job* job = controller_.FindJob(request.id());
      if (job == nullptr) return NoSuchJobError(request.id());
      watcher.changed = false;
      update = WithMetrics(*job, after_step);
      after_step = std::max(after_step.value_or(0),
                            job->metrics().empty() ? 0 : job->metrics().back().step());
    }
    lock.unlock();
    listening = update ? send(*update) && !update->has_end_time() : !cancelled();
    if (listening) absl::SleepFor(kMinWatchInterval);
    lock.lock();
  }
  return absl::OkStatus();
}

}  // namespace lockstep
