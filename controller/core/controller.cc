#include "controller/core/controller.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "controller/core/placement.h"
#include "google/protobuf/util/message_differencer.h"

namespace lockstep {
namespace {

constexpr int kHeartbeatsPerTimeout = 5;

}  // namespace

Controller::Controller(const ControllerOptions& options)
    : options_(options), next_port_(options.first_port) {}

absl::Duration Controller::tick_interval() const {
  return std::min(options_.worker_timeout / 10, absl::Milliseconds(250));
}

Effects Controller::Apply(Event event, absl::Time now) {
  Turn turn{.now = now};
  std::visit([&](auto& specific) { On(std::move(specific), turn); }, event);
  for (const std::string& id : turn.effects.changed_jobs) {
    const auto live = live_.find(id);
    if (live == live_.end()) continue;
    Announce(live->second, turn);
    should_schedule_ |= live->second.job->WantsWorkers();
  }
  RetireEndedJobs();
  if (std::exchange(should_schedule_, false)) Schedule(turn);
  return std::move(turn.effects);
}

void Controller::On(event::Tick /*tick*/, Turn& turn) {
  // If the controller itself stood still, its workers' silence says nothing about them.
  const bool stalled = turn.now - last_tick_ > options_.worker_timeout / 2;
  last_tick_ = turn.now;
  std::vector<std::string> silent;
  for (auto& [id, worker] : workers_) {
    if (stalled) worker.last_heard = turn.now;
    if (turn.now - worker.last_heard < options_.worker_timeout) continue;
    silent.push_back(id);
    turn.effects.disconnects.push_back(worker.connection);
  }
  for (const std::string& id : silent) {
    Lose(id, absl::StrCat("was silent for ", absl::FormatDuration(options_.worker_timeout)), turn);
  }
  for (auto& [id, live] : live_) live.job->OnTick(turn);
}

void Controller::On(event::Submit submit, Turn& turn) {
  absl::StatusOr<std::string>& answer = turn.effects.answer;
  for (const Job* job : submitted_) {
    if (submit.request_id.empty() || job->record().request_id() != submit.request_id) continue;
    answer = job->record().id();
    if (!google::protobuf::util::MessageDifferencer::Equals(job->record().spec(), submit.spec)) {
      answer = absl::AlreadyExistsError(absl::StrCat("request_id: it made job ", job->record().id(),
                                                     ", which has a different spec"));
    }
    return;
  }
  const std::string& directory = submit.spec.checkpoint().directory();
  for (const auto& [id, live] : live_) {
    if (!directory.empty() && live.job->record().spec().checkpoint().directory() == directory) {
      answer = absl::FailedPreconditionError(
          absl::StrCat("checkpoint.directory: ", directory, " is in use by job ", id));
      return;
    }
  }
  if (live_.size() >= kMaxLiveJobs) {
    answer = absl::ResourceExhaustedError(
        absl::StrCat("the controller holds at most ", kMaxLiveJobs, " jobs that have not ended"));
    return;
  }
  answer = submit.job_id;
  LiveJob& live = live_[submit.job_id];
  live.job = std::make_unique<Job>(std::move(submit), options_, turn);
  submitted_.push_back(live.job.get());
}

void Controller::On(const event::Command& command, Turn& turn) {
  Job* job = FindMutableJob(command.job_id);
  const absl::Status status =
      job != nullptr ? job->OnCommand(command.verb, turn) : NoSuchJobError(command.job_id);
  if (status.ok()) {
    turn.effects.answer = command.job_id;
  } else {
    turn.effects.answer = status;
  }
}

void Controller::On(const event::Report& report, Turn& turn) {
  Worker* worker = Admit(report, turn);
  if (worker == nullptr) return;
  worker->last_heard = turn.now;
  worker->holds_attempt = report.report.has_attempt();
  UpdateState(*worker);
  if (worker->record.has_rank() && report.report.has_attempt()) {
    live_.at(worker->record.job_id())
        .job->OnReport(worker->record.rank(), report.report.attempt(), turn);
  }
}

// The sender of a report, which is registered if it is new. Null if its stream has been replaced.
Controller::Worker* Controller::Admit(const event::Report& report, Turn& turn) {
  if (const auto known = connections_.find(report.connection); known != connections_.end()) {
    return &workers_.at(known->second);
  }
  const v1::Worker& self = report.report.worker();
  const auto [entry, is_new] = workers_.try_emplace(self.id());
  Worker& worker = entry->second;
  if (is_new) {
    worker.record = self;
    worker.record.clear_state();
    worker.record.clear_job_id();
    worker.record.clear_rank();
    turn.effects.log.push_back(
        absl::StrCat("worker ", self.name(), " on ", self.host(), " joined with ", self.device()));
  } else if (report.connection < worker.connection) {
    return nullptr;
  } else {
    turn.effects.disconnects.push_back(worker.connection);
    connections_.erase(worker.connection);
  }
  worker.connection = report.connection;
  connections_[report.connection] = self.id();
  Send(worker,
       worker.record.has_rank()
           ? live_.at(worker.record.job_id()).job->AssignmentFor(worker.record.rank())
           : v1::Assignment(),
       turn);
  return &worker;
}

void Controller::On(event::Disconnected disconnected, Turn& turn) {
  const auto known = connections_.find(disconnected.connection);
  if (known != connections_.end()) Lose(std::string(known->second), "disconnected", turn);
}

void Controller::On(event::Prepared prepared, Turn& turn) {
  if (Job* job = FindMutableJob(prepared.job_id)) job->OnPrepared(std::move(prepared), turn);
}

void Controller::On(event::Committed committed, Turn& turn) {
  if (Job* job = FindMutableJob(committed.job_id)) job->OnCommitted(std::move(committed), turn);
}

void Controller::Lose(const std::string& worker_id, std::string_view how, Turn& turn) {
  const Worker& worker = workers_.at(worker_id);
  turn.effects.log.push_back(absl::StrCat("worker ", worker.record.name(), " ", how));
  if (worker.record.has_rank()) {
    LiveJob& live = live_.at(worker.record.job_id());
    live.crew[worker.record.rank()] = nullptr;
    live.job->OnWorkerLost(worker.record.rank(), how, turn);
  }
  connections_.erase(worker.connection);
  workers_.erase(worker_id);
  should_schedule_ = true;
}

void Controller::UpdateState(Worker& worker) {
  v1::Worker::State state = v1::Worker::BUSY;
  if (!worker.record.has_rank()) {
    state = worker.holds_attempt ? v1::Worker::STOPPING : v1::Worker::IDLE;
  }
  should_schedule_ |= state != worker.record.state();
  worker.record.set_state(state);
}

void Controller::Send(const Worker& worker, v1::Assignment assignment, Turn& turn) const {
  const absl::Duration heartbeat =
      std::min(options_.worker_timeout / kHeartbeatsPerTimeout, absl::Minutes(1));
  assignment.set_heartbeat_ms(static_cast<int>(absl::ToInt64Milliseconds(heartbeat)));
  turn.effects.assignments.push_back({worker.connection, std::move(assignment)});
}

void Controller::Announce(LiveJob& live, Turn& turn) {
  const int64_t version = live.job->assignment_version();
  if (std::exchange(live.announced_version, version) == version) return;
  for (Worker* worker : live.crew) {
    if (worker == nullptr) continue;
    Send(*worker, live.job->AssignmentFor(worker->record.rank()), turn);
    if (live.job->has_attempt()) continue;
    worker->record.clear_job_id();
    worker->record.clear_rank();
    UpdateState(*worker);
  }
  if (!live.job->has_attempt()) live.crew.clear();
}

// Oldest first, but a job that does not fit holds up no other.
void Controller::Schedule(Turn& turn) {
  std::vector<const v1::Worker*> all;
  all.reserve(workers_.size());
  for (const auto& [id, worker] : workers_) all.push_back(&worker.record);
  for (Job* job : submitted_) {
    if (!job->WantsWorkers()) continue;
    const auto placed = PlaceJob(job->record().spec(), all);
    const std::optional<int> port = placed.ok() ? ChoosePort(*job) : std::nullopt;
    if (!port) {
      job->WaitFor(placed.ok() ? "waiting for a rendezvous port that no other job uses"
                               : placed.status().message(),
                   turn);
      continue;
    }
    LiveJob& live = live_.at(job->record().id());
    std::vector<Job::Seat> seats;
    for (const v1::Worker* chosen : *placed) {
      Worker& worker = workers_.at(chosen->id());
      worker.record.set_job_id(job->record().id());
      worker.record.set_rank(static_cast<int>(seats.size()));
      worker.port = *port;
      UpdateState(worker);
      live.crew.push_back(&worker);
      seats.push_back({chosen, ThreadsFor(*chosen, all)});
    }
    job->Start(seats, *port, turn);
    Announce(live, turn);
  }
}

// Goes round the range, so that a port rests before it is used again.
std::optional<int> Controller::ChoosePort(const Job& job) {
  std::set<int> used = job.taken_ports();
  for (const auto& [id, worker] : workers_) {
    if (worker.record.state() != v1::Worker::IDLE) used.insert(worker.port);
  }
  for (int left = options_.last_port - options_.first_port; left >= 0; --left) {
    const int port = next_port_;
    next_port_ = port == options_.last_port ? options_.first_port : port + 1;
    if (!used.contains(port)) return port;
  }
  return std::nullopt;
}

void Controller::RetireEndedJobs() {
  for (auto live = live_.begin(); live != live_.end();) {
    if (!live->second.job->ended()) {
      ++live;
      continue;
    }
    ended_.push_front(std::move(live->second.job));
    live = live_.erase(live);
    if (ended_.size() > kMaxEndedJobsWithMetrics) {
      ended_[kMaxEndedJobsWithMetrics]->ForgetOldMetrics();
    }
    if (ended_.size() > kMaxEndedJobs) {
      std::erase(submitted_, ended_.back().get());
      ended_.pop_back();
    }
  }
}

Job* Controller::FindMutableJob(const std::string& id) const {
  if (const auto live = live_.find(id); live != live_.end()) return live->second.job.get();
  for (const std::unique_ptr<Job>& job : ended_) {
    if (job->record().id() == id) return job.get();
  }
  return nullptr;
}

const Job* Controller::FindJob(const std::string& id) const { return FindMutableJob(id); }

std::vector<const Job*> Controller::Jobs() const { return {submitted_.begin(), submitted_.end()}; }

std::vector<v1::Worker> Controller::Workers() const {
  std::vector<v1::Worker> workers;
  workers.reserve(workers_.size());
  for (const auto& [id, worker] : workers_) workers.push_back(worker.record);
  std::ranges::stable_sort(
      workers, {}, [](const v1::Worker& worker) { return std::tie(worker.host(), worker.name()); });
  return workers;
}

absl::Status NoSuchJobError(std::string_view id) {
  constexpr size_t kShown = 64;
  return absl::NotFoundError(
      absl::StrCat("there is no job with the id '", id.substr(0, kShown), "'"));
}

}  // namespace lockstep
