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
#include "controller/server/pages.h"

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
    if (const Job* job = controller_.FindJob(id); job != nullptr && observer_)
      observer_(job->record());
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

absl::StatusOr<v1::Job> Runtime::Describe(const absl::StatusOr<std::string>& id,
                                          std::optional<int> after_step) const {
  RETURN_IF_ERROR(id.status());
  const Job* job = controller_.FindJob(*id);
  if (job == nullptr) return NoSuchJobError(*id);
  return WithMetrics(*job, after_step);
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

absl::StatusOr<v1::Job> Runtime::GetJob(const std::string& id, std::optional<int> after_step) {
  const std::scoped_lock lock(mutex_);
  return Describe(id, after_step);
}

absl::StatusOr<v1::ListJobsResponse> Runtime::ListJobs(const v1::ListJobsRequest& request) {
  const std::scoped_lock lock(mutex_);
  return PageOfJobs(controller_, request);
}

absl::StatusOr<v1::ListWorkersResponse> Runtime::ListWorkers(
    const v1::ListWorkersRequest& request) {
  std::unique_lock lock(mutex_);
  std::vector<v1::Worker> workers = controller_.Workers();
  lock.unlock();
  return PageOfWorkers(std::move(workers), request);
}

absl::StatusOr<v1::ListMetricsResponse> Runtime::ListMetrics(
    const v1::ListMetricsRequest& request) {
  const std::scoped_lock lock(mutex_);
  const Job* job = controller_.FindJob(request.id());
  if (job == nullptr) return NoSuchJobError(request.id());
  return PageOfMetrics(*job, request);
}

void Runtime::Observe(std::function<void(const v1::Job&)> observer) {
  const std::scoped_lock lock(mutex_);
  observer_ = std::move(observer);
  for (const Job* job : controller_.Jobs()) {
    if (observer_ && !job->ended()) observer_(job->record());
  }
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
