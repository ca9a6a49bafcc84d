#include "controller/core/controller.h"

#include <deque>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/job/reader.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using Verb = event::Command::Verb;

constexpr std::string_view kSaving = "checkpoint: {directory: /runs/a}";

v1::JobSpec MakeJob(std::string_view layout, int steps, std::string_view rest = "") {
  return ReadJob(absl::StrFormat(R"(
model: {llama: {vocab_size: 256, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 4,
                num_attention_heads: 4}}
data: {train: [{path: /train.txt}], validation: [{path: /held_out.txt}]}
parallelism: {%s}
training: {steps: %d, global_batch_size: 24, evaluate_every_steps: 4}
%s)",
                                 layout, steps, rest))
      .value();
}

struct PretendWorker {
  v1::WorkerReport report;
  v1::Assignment assignment;
  int step = 0;
  std::vector<int> evaluated;
  std::vector<int> saved;
};

// The state machine among pretended workers and a pretended disk, which act only when told to.
class Rig {
 public:
  explicit Rig(const ControllerOptions& options = {}) : controller(options) {}

  absl::StatusOr<std::string> Apply(Event event) {
    Effects effects = controller.Apply(std::move(event), now_);
    for (auto& [connection, assignment] : effects.assignments) {
      if (workers.contains(connection)) workers[connection].assignment = assignment;
    }
    for (const ConnectionId connection : effects.disconnects) workers.erase(connection);
    tasks.insert(tasks.end(), effects.storage.begin(), effects.storage.end());
    return effects.answer;
  }

  void AddWorkers(int count, const std::string& host = "a", const std::string& device = "cpu") {
    for (int i = 0; i < count; ++i) {
      v1::Worker& self = *workers[++last_connection_].report.mutable_worker();
      self.set_id(absl::StrCat("id", last_connection_));
      self.set_name(absl::StrCat("w", last_connection_));
      self.set_host(host);
      self.set_address(host);
      self.set_device(device);
      self.set_cores(8);
      Report(last_connection_);
    }
  }

  void Kill(ConnectionId connection) {
    workers.erase(connection);
    EXPECT_OK(Apply(event::Disconnected{connection}));
  }

  std::string Submit(const v1::JobSpec& spec) {
    return Apply(event::Submit{absl::StrCat("job", ++jobs_), "", spec}).value();
  }

  absl::Status Command(const std::string& id, Verb verb) {
    return Apply(event::Command{id, verb}).status();
  }

  void Report(ConnectionId connection) {
    EXPECT_OK(Apply(event::Report{connection, workers.at(connection).report}));
  }

  // Takes up or drops an attempt, as the assignment says.
  void Obey(ConnectionId connection) {
    PretendWorker& worker = workers.at(connection);
    const v1::AttemptSpec& spec = worker.assignment.spec();
    if (spec.job_id() != worker.report.attempt().job_id() ||
        spec.attempt() != worker.report.attempt().attempt()) {
      worker.report.clear_attempt();
      if (worker.assignment.has_spec()) {
        worker.report.mutable_attempt()->set_job_id(spec.job_id());
        worker.report.mutable_attempt()->set_attempt(spec.attempt());
        worker.report.mutable_attempt()->set_listening(spec.rank() == 0);
        worker.report.mutable_attempt()->set_ready(true);
        worker.step = spec.checkpoint().empty() ? 0 : std::stoi(spec.checkpoint());
      }
    }
    Report(connection);
  }

  void Step(ConnectionId connection) {
    PretendWorker& worker = workers.at(connection);
    if (!worker.report.has_attempt() || worker.step >= worker.assignment.granted_step()) return;
    v1::StepMetrics& metrics = *worker.report.mutable_attempt()->add_steps();
    metrics.set_step(++worker.step);
    metrics.set_loss(1.0 / worker.step);
    metrics.set_time(step_seconds * worker.step);
    metrics.set_peak_memory_mib(static_cast<double>(connection));
    if (std::ranges::count(worker.assignment.evaluate_steps(), worker.step) > 0) {
      worker.evaluated.push_back(worker.step);
    }
    if (std::ranges::count(worker.assignment.save_steps(), worker.step) > 0) {
      worker.saved.push_back(worker.step);
      worker.report.mutable_attempt()->add_saves()->set_step(worker.step);
    }
    Report(connection);
  }

  void Fail(ConnectionId connection, v1::Failure::Reason reason, const std::string& message) {
    PretendWorker& worker = workers.at(connection);
    v1::AttemptReport& attempt = *worker.report.mutable_attempt();
    attempt.set_job_id(worker.assignment.spec().job_id());
    attempt.set_attempt(worker.assignment.spec().attempt());
    attempt.mutable_failure()->set_reason(reason);
    attempt.mutable_failure()->set_message(message);
    Report(connection);
  }

  // A checkpoint's folder is named by its step alone.
  void RunTask() {
    const StorageTask next = tasks.front();
    tasks.pop_front();
    if (const auto* prepare = std::get_if<task::Prepare>(&next.work)) {
      StartPoint start;
      for (const int step : on_disk) {
        if (!prepare->damaged.own.contains(step)) start = {absl::StrCat(step), step};
      }
      EXPECT_OK(Apply(event::Prepared{next.job_id, start}));
    } else if (const auto* commit = std::get_if<task::Commit>(&next.work)) {
      const int step = commit->results.front().step();
      absl::StatusOr<std::string> folder = absl::StrCat(step);
      if (disk_full) folder = absl::ResourceExhaustedError("no space");
      if (!disk_full) on_disk.insert(step);
      EXPECT_OK(Apply(event::Committed{next.job_id, step, folder}));
    }
  }

  // Everything but training.
  void Settle() {
    for (int round = 0; round < 3; ++round) {
      while (!tasks.empty() && !disk_hangs) RunTask();
      for (const auto& [connection, worker] : workers) Obey(connection);
    }
  }

  void Train(int steps) {
    Settle();
    for (int i = 0; i < steps; ++i) {
      for (const auto& [connection, worker] : workers) Step(connection);
      Settle();
    }
  }

  // Time passes, with heartbeats from all but `silent`.
  void Wait(absl::Duration duration, ConnectionId silent = 0) {
    for (const absl::Time end = now_ + duration; now_ < end;) {
      Jump(controller.tick_interval());
      for (const auto& [connection, worker] : workers) {
        if (connection != silent) Report(connection);
      }
    }
  }

  void Jump(absl::Duration duration) {
    now_ += duration;
    EXPECT_OK(Apply(event::Tick{}));
  }

  const v1::Job& job(const std::string& id) const { return controller.FindJob(id)->record(); }

  std::vector<std::string> Events(const std::string& id, v1::JobEvent::Kind kind) const {
    std::vector<std::string> messages;
    for (const v1::JobEvent& event : job(id).events()) {
      if (event.kind() == kind) messages.push_back(event.message());
    }
    return messages;
  }

  std::string Hosts(const std::string& id) const {
    std::string hosts;
    for (const v1::Rank& rank : job(id).ranks()) hosts += rank.host();
    return hosts;
  }

  Controller controller;
  std::map<ConnectionId, PretendWorker> workers;
  std::deque<StorageTask> tasks;
  std::set<int> on_disk;
  bool disk_full = false;
  bool disk_hangs = false;
  double step_seconds = 1;

 private:
  absl::Time now_ = absl::UnixEpoch();
  ConnectionId last_connection_ = 0;
  int jobs_ = 0;
};

TEST(Scheduling, PendingJobSaysWhatItWaitsForAndHoldsUpNoSmallerOne) {
  Rig rig;
  rig.AddWorkers(3);
  const std::string large = rig.Submit(MakeJob("dp: 4", 5));
  EXPECT_EQ(rig.job(large).detail(), "waiting for workers: needs 4; 3 connected, 3 idle");
  const std::string first = rig.Submit(MakeJob("dp: 2", 5));
  const std::string second = rig.Submit(MakeJob("dp: 1", 5));
  rig.Settle();
  EXPECT_EQ(rig.job(first).state(), v1::Job::RUNNING);
  EXPECT_EQ(rig.job(second).state(), v1::Job::RUNNING);
  EXPECT_NE(rig.workers[1].assignment.spec().rendezvous_port(),
            rig.workers[3].assignment.spec().rendezvous_port());
  EXPECT_THAT(rig.job(large).detail(), HasSubstr("0 idle"));
  rig.AddWorkers(1);
  rig.Train(10);
  EXPECT_EQ(rig.job(large).state(), v1::Job::SUCCEEDED);
}

TEST(Scheduling, TensorGroupsStayWithinAHostAndSmallJobsTakeSmallHosts) {
  Rig rig;
  rig.AddWorkers(3, "a");
  rig.AddWorkers(3, "b");
  rig.AddWorkers(2, "c");
  const std::string spread = rig.Submit(MakeJob("tp: 2, dp: 3", 1));
  EXPECT_EQ(rig.Hosts(spread), "aabbcc");
  rig.Train(1);
  EXPECT_EQ(rig.Hosts(rig.Submit(MakeJob("pp: 2", 1))), "cc");
}

TEST(Scheduling, DevicesAreNotMixedAndCoresAreShared) {
  Rig rig;
  rig.AddWorkers(2, "a", "cpu");
  rig.AddWorkers(2, "b", "cuda:0");
  EXPECT_THAT(rig.job(rig.Submit(MakeJob("dp: 3", 1))).detail(), HasSubstr("2 cuda and 2 cpu"));
  const std::string id = rig.Submit(MakeJob("dp: 2", 1));
  EXPECT_EQ(rig.Hosts(id), "bb");
  EXPECT_EQ(rig.job(id).ranks(1).threads(), 4);
}

TEST(Scheduling, GraphWaitsForAWorkerWithItsKinds) {
  Rig rig;
  rig.AddWorkers(1);
  v1::JobSpec spec = MakeJob("", 1);
  spec.mutable_model()->mutable_graph()->add_blocks()->set_kind("mine");
  const std::string id = rig.Submit(spec);
  EXPECT_THAT(rig.job(id).detail(), HasSubstr("1 without the block kinds mine"));
  v1::Worker& self = *rig.workers[2].report.mutable_worker();
  self.set_id("special");
  self.add_block_kinds("mine");
  rig.Report(2);
  EXPECT_EQ(rig.workers[2].assignment.spec().job_id(), id);
}

TEST(Scheduling, WorkerAndPortAreNotReusedUntilTheOldAttemptIsGone) {
  Rig rig({.first_port = 100, .last_port = 100});
  rig.AddWorkers(2);
  const std::string first = rig.Submit(MakeJob("", 100));
  const std::string second = rig.Submit(MakeJob("", 100));
  rig.Settle();
  ASSERT_OK(rig.Command(first, Verb::kForceCancel));
  EXPECT_EQ(rig.controller.Workers()[0].state(), v1::Worker::STOPPING);
  EXPECT_THAT(rig.job(second).detail(), HasSubstr("rendezvous port"));
  rig.Settle();
  EXPECT_EQ(rig.job(second).state(), v1::Job::RUNNING);
}

TEST(Submission, RepeatedRequestMakesOneJob) {
  Rig rig;
  EXPECT_EQ(rig.Apply(event::Submit{"one", "again", MakeJob("", 1)}).value(), "one");
  EXPECT_EQ(rig.Apply(event::Submit{"two", "again", MakeJob("", 1)}).value(), "one");
  EXPECT_THAT(rig.Apply(event::Submit{"three", "again", MakeJob("", 2)}),
              FailsWith(HasSubstr("different spec")));
  EXPECT_THAT(rig.controller.Jobs(), SizeIs(1));
}

TEST(Submission, LiveJobsCannotShareADirectory) {
  Rig rig;
  const std::string id = rig.Submit(MakeJob("", 1, kSaving));
  const event::Submit rival{"rival", "", MakeJob("", 1, kSaving)};
  EXPECT_THAT(rig.Apply(rival), FailsWith("checkpoint.directory: /runs/a is in use by job job1"));
  ASSERT_OK(rig.Command(id, Verb::kCancel));
  EXPECT_TRUE(std::holds_alternative<task::Release>(rig.tasks.back().work));
  EXPECT_OK(rig.Apply(rival));
}

TEST(Submission, JobsAreBounded) {
  Rig rig;
  const v1::JobSpec spec = MakeJob("", 1);
  for (size_t i = 0; i <= kMaxEndedJobs; ++i)
    ASSERT_OK(rig.Command(rig.Submit(spec), Verb::kCancel));
  EXPECT_THAT(rig.controller.Jobs(), SizeIs(kMaxEndedJobs));
  EXPECT_THAT(rig.Command("job1", Verb::kPause), FailsWith(HasSubstr("no job")));
}

TEST(Rendezvous, OtherRanksStartOnlyOnceRankZeroListensAndStepsOnceAllAreReady) {
  Rig rig;
  rig.AddWorkers(2);
  rig.Submit(MakeJob("dp: 2", 10));
  EXPECT_FALSE(rig.workers[2].assignment.has_spec());
  rig.Obey(1);
  EXPECT_EQ(rig.workers[2].assignment.spec().rendezvous_host(), "a");
  EXPECT_EQ(rig.workers[1].assignment.granted_step(), 0);
  rig.Obey(2);
  EXPECT_EQ(rig.workers[1].assignment.granted_step(), Progress::kMinWindow);
}

TEST(Rendezvous, TakenPortsAreRetriedABoundedNumberOfTimes) {
  Rig rig;
  rig.AddWorkers(1);
  const std::string id = rig.Submit(MakeJob("", 1));
  std::set<int> ports;
  while (rig.workers[1].assignment.has_spec()) {
    ASSERT_TRUE(ports.insert(rig.workers[1].assignment.spec().rendezvous_port()).second);
    rig.Fail(1, v1::Failure::REASON_ADDRESS_IN_USE, "taken");
    rig.Obey(1);
  }
  EXPECT_THAT(ports, SizeIs(kMaxPortTries));
  EXPECT_THAT(rig.Events(id, v1::JobEvent::KIND_ADDRESS_IN_USE), SizeIs(kMaxPortTries));
  EXPECT_THAT(rig.job(id).error(), HasSubstr("--rendezvous-ports"));
  EXPECT_EQ(rig.job(id).restarts(), 0);
}

TEST(Grants, OrdersFallOnTheirStepsAndTheLast) {
  Rig rig;
  rig.AddWorkers(2);
  const std::string id =
      rig.Submit(MakeJob("pp: 2", 10, "checkpoint: {directory: /runs/a, every_steps: 3}"));
  rig.Train(10);
  EXPECT_EQ(rig.job(id).state(), v1::Job::SUCCEEDED);
  for (const auto& [connection, worker] : rig.workers) {
    EXPECT_THAT(worker.evaluated, ElementsAre(4, 8, 10));
    EXPECT_THAT(worker.saved, ElementsAre(3, 6, 9, 10));
    EXPECT_TRUE(worker.assignment.ended_cleanly());
  }
  EXPECT_EQ(rig.controller.FindJob(id)->metrics().back().peak_memory_mib(), 2);
}

TEST(Grants, WindowFollowsTheSlowestRankAndTheStepTime) {
  Rig rig;
  rig.step_seconds = 1.0 / 64;
  rig.AddWorkers(2);
  rig.Submit(MakeJob("dp: 2", 1000));
  rig.Train(5);
  EXPECT_EQ(rig.workers[1].assignment.granted_step(), 5 + 32);
  for (int i = 0; i < 100; ++i) rig.Step(1);
  EXPECT_EQ(rig.workers[1].step, 5 + 32);
}

TEST(Steering, PauseSavesKeepsTheWorkersAndResumes) {
  Rig rig;
  rig.AddWorkers(2);
  const std::string id = rig.Submit(MakeJob("dp: 2", 20, kSaving));
  rig.Train(2);
  ASSERT_OK(rig.Command(id, Verb::kPause));
  EXPECT_EQ(rig.job(id).detail(), "pausing at step 6");
  rig.Train(20);
  EXPECT_EQ(rig.job(id).state(), v1::Job::PAUSED);
  EXPECT_EQ(rig.job(id).step(), 6);
  EXPECT_OK(rig.Command(id, Verb::kSave));
  ASSERT_OK(rig.Command(id, Verb::kResume));
  rig.Train(20);
  EXPECT_EQ(rig.job(id).state(), v1::Job::SUCCEEDED);
  EXPECT_EQ(rig.job(id).attempt(), 1);
  EXPECT_THAT(rig.on_disk, ElementsAre(6, 20));
  EXPECT_THAT(rig.Command(id, Verb::kPause), FailsWith(HasSubstr("SUCCEEDED")));
}

TEST(Steering, PausedJobTakesNoWorkers) {
  Rig rig;
  const std::string id = rig.Submit(MakeJob("", 2));
  ASSERT_OK(rig.Command(id, Verb::kPause));
  rig.AddWorkers(1);
  rig.Train(2);
  EXPECT_EQ(rig.job(id).attempt(), 0);
  EXPECT_THAT(rig.Command(id, Verb::kSave), FailsWith(HasSubstr("checkpoint.directory")));
  ASSERT_OK(rig.Command(id, Verb::kResume));
  rig.Train(2);
  EXPECT_EQ(rig.job(id).state(), v1::Job::SUCCEEDED);
}

TEST(Steering, CancelSavesWhereItStops) {
  Rig rig;
  rig.AddWorkers(2);
  const std::string id = rig.Submit(MakeJob("dp: 2", 20, kSaving));
  rig.Train(2);
  ASSERT_OK(rig.Command(id, Verb::kCancel));
  rig.Train(1);
  ASSERT_OK(rig.Command(id, Verb::kCancel));
  EXPECT_THAT(rig.Command(id, Verb::kResume), FailsWith(HasSubstr("being cancelled")));
  rig.Train(20);
  EXPECT_EQ(rig.job(id).state(), v1::Job::CANCELLED);
  EXPECT_EQ(rig.job(id).error(), "");
  EXPECT_THAT(rig.on_disk, ElementsAre(rig.job(id).step()));
  EXPECT_EQ(rig.job(id).step(), 6);
}

TEST(Steering, CancelEndsAStuckJobAtItsDeadline) {
  Rig rig;
  rig.AddWorkers(1);
  const std::string id = rig.Submit(MakeJob("", 20));
  rig.Train(2);
  ASSERT_OK(rig.Command(id, Verb::kCancel));
  rig.Wait(absl::Seconds(59));
  EXPECT_EQ(rig.job(id).state(), v1::Job::RUNNING);
  rig.Wait(absl::Seconds(1));
  EXPECT_EQ(rig.job(id).state(), v1::Job::CANCELLED);
  EXPECT_FALSE(rig.workers[1].assignment.ended_cleanly());
}

TEST(Checkpoints, JobSucceedsOnlyOnceItsLastIsCommitted) {
  Rig rig;
  rig.AddWorkers(1);
  const std::string id = rig.Submit(MakeJob("", 2, kSaving));
  rig.Settle();
  rig.disk_hangs = true;
  rig.Train(2);
  rig.Kill(1);
  EXPECT_EQ(rig.job(id).state(), v1::Job::RUNNING);
  rig.RunTask();
  EXPECT_EQ(rig.job(id).state(), v1::Job::SUCCEEDED);
  EXPECT_EQ(rig.job(id).restarts(), 0);
}

TEST(Checkpoints, FailedSaveWarnsAndAFailedLastSaveFailsTheJob) {
  Rig rig;
  rig.AddWorkers(1);
  const std::string id = rig.Submit(MakeJob("", 6, "checkpoint: {directory: /a, every_steps: 2}"));
  rig.disk_full = true;
  rig.Train(2);
  EXPECT_EQ(rig.job(id).warning(), "the save of step 2 failed: no space");
  rig.disk_full = false;
  rig.Train(2);
  EXPECT_EQ(rig.job(id).warning(), "");
  rig.disk_full = true;
  rig.Train(2);
  EXPECT_EQ(rig.job(id).state(), v1::Job::FAILED);
  EXPECT_EQ(rig.job(id).error(), "the save of step 6 failed: no space");
}

TEST(Checkpoints, FinishedDirectoryNeedsNoWorkers) {
  Rig rig;
  rig.on_disk = {12};
  const std::string id = rig.Submit(MakeJob("", 10, kSaving));
  rig.Settle();
  EXPECT_EQ(rig.job(id).state(), v1::Job::SUCCEEDED);
  EXPECT_EQ(rig.job(id).step(), 12);
}

TEST(Checkpoints, DamageFoundByARankFallsBack) {
  Rig rig;
  rig.on_disk = {2, 4};
  rig.AddWorkers(2);
  const std::string id = rig.Submit(MakeJob("dp: 2", 10, kSaving));
  rig.Settle();
  rig.Fail(1, v1::Failure::REASON_COMMUNICATION, "reset");
  rig.Fail(2, v1::Failure::REASON_CHECKPOINT_DAMAGED, "bad checksum");
  rig.Settle();
  EXPECT_EQ(rig.workers[1].assignment.spec().checkpoint(), "2");
  EXPECT_THAT(rig.Events(id, v1::JobEvent::KIND_WARNING), ElementsAre(HasSubstr("bad checksum")));
  EXPECT_EQ(rig.job(id).restarts(), 0);
}

TEST(Failures, ErrorIsTheCauseAndNotItsEcho) {
  Rig rig;
  rig.AddWorkers(3);
  const std::string id = rig.Submit(MakeJob("dp: 3", 10));
  rig.Train(1);
  rig.Fail(1, v1::Failure::REASON_COMMUNICATION, "reset");
  rig.Wait(kFailureGrace / 2);
  rig.Fail(3, v1::Failure::REASON_FATAL, "bad token");
  EXPECT_EQ(rig.job(id).error(), "rank 2 (worker w3 on a): bad token");
}

TEST(Failures, SaveThatWasUnderWayIsCommittedBeforeTheJobFails) {
  for (const bool peer_delivers : {true, false}) {
    Rig rig;
    rig.AddWorkers(2);
    const std::string id =
        rig.Submit(MakeJob("dp: 2", 10, "checkpoint: {directory: /a, every_steps: 2}"));
    rig.Train(1);
    rig.Step(1);
    rig.Fail(1, v1::Failure::REASON_FATAL, "bad token");
    if (peer_delivers) {
      rig.Step(2);
    } else {
      rig.Wait(kFailureGrace);
    }
    rig.Settle();
    EXPECT_THAT(rig.job(id).error(), HasSubstr("bad token"));
    EXPECT_EQ(rig.on_disk.contains(2), peer_delivers);
  }
}

TEST(Failures, EchoWithoutACauseRestarts) {
  Rig rig;
  rig.AddWorkers(2);
  const std::string id = rig.Submit(MakeJob("dp: 2", 10));
  rig.Train(1);
  rig.Fail(1, v1::Failure::REASON_COMMUNICATION, "timed out");
  rig.Wait(kFailureGrace);
  EXPECT_EQ(rig.job(id).state(), v1::Job::RECOVERING);
  EXPECT_THAT(rig.Events(id, v1::JobEvent::KIND_RESTARTED), ElementsAre(HasSubstr("timed out")));
}

TEST(Failures, SilentWorkerIsLostButNotWhenTheControllerStoodStill) {
  Rig rig;
  rig.AddWorkers(3);
  const std::string id =
      rig.Submit(MakeJob("dp: 2", 10, "checkpoint: {directory: /a, every_steps: 4}"));
  rig.Train(6);
  rig.Wait(absl::Seconds(1));
  rig.Jump(absl::Minutes(5));
  rig.Wait(absl::Seconds(9), /*silent=*/2);
  EXPECT_EQ(rig.job(id).state(), v1::Job::RUNNING);
  rig.Wait(absl::Seconds(1), /*silent=*/2);
  EXPECT_THAT(
      rig.Events(id, v1::JobEvent::KIND_RESTARTED),
      ElementsAre(AllOf(HasSubstr("rank 1 (worker w2 on a)"), HasSubstr("silent for 10s"))));
  rig.Settle();
  EXPECT_EQ(rig.job(id).step(), 4);
  rig.Train(6);
  EXPECT_EQ(rig.job(id).state(), v1::Job::SUCCEEDED);
}

TEST(Failures, RestartsWithoutANewCheckpointAreBounded) {
  Rig rig({.max_restarts = 2});
  const std::string id = rig.Submit(MakeJob("", 99, "checkpoint: {directory: /a, every_steps: 2}"));
  for (const int steps : {1, 1, 2, 1, 1}) {
    ASSERT_FALSE(rig.job(id).has_end_time());
    rig.AddWorkers(1);
    rig.Train(steps);
    rig.Kill(rig.workers.begin()->first);
  }
  EXPECT_THAT(rig.job(id).error(), HasSubstr("disconnected; giving up after 2 restarts"));
  EXPECT_EQ(rig.job(id).restarts(), 4);
}

TEST(Failures, NewStreamOfAWorkerReplacesItsOldOne) {
  Rig rig;
  rig.AddWorkers(1);
  const std::string id = rig.Submit(MakeJob("", 4));
  rig.Train(2);
  const v1::WorkerReport old = rig.workers[1].report;
  rig.workers[2] = {.report = old, .step = 2};
  rig.Report(2);
  ASSERT_OK(rig.Apply(event::Report{1, old}));
  ASSERT_OK(rig.Apply(event::Disconnected{1}));
  rig.Train(2);
  EXPECT_EQ(rig.job(id).state(), v1::Job::SUCCEEDED);
  EXPECT_EQ(rig.job(id).restarts(), 0);
}

TEST(History, RoutineEventsMakeRoomFirst) {
  Rig rig;
  rig.AddWorkers(2);
  const std::string id =
      rig.Submit(MakeJob("", 250, "checkpoint: {directory: /a, every_steps: 1}"));
  rig.Train(1);
  rig.Kill(1);
  rig.Train(250);
  EXPECT_THAT(rig.job(id).events(), SizeIs(kMaxEventsPerJob));
  EXPECT_THAT(rig.Events(id, v1::JobEvent::KIND_RESTARTED), SizeIs(1));
}

// Ranks run at random speeds, old reports come again, workers die and users interfere.
TEST(Property, AnyInterleavingEndsWithEachStepOnceAndOnlyCompleteCheckpoints) {
  constexpr int kSteps = 30;
  const v1::JobSpec spec = MakeJob("dp: 3", kSteps, "checkpoint: {directory: /a, every_steps: 7}");
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Rig rig({.max_restarts = 1000});
    rig.step_seconds = seed % 2 == 0 ? 1 : 0.05;
    rig.AddWorkers(4);
    const std::string id = rig.Submit(spec);
    std::vector<event::Report> sent;
    for (int i = 0; i < 400 && !rig.job(id).has_end_time(); ++i) {
      const ConnectionId who = std::next(rig.workers.begin(), random() % 4)->first;
      const auto dice = random() % 100;
      if (dice < 55) {
        rig.Obey(who);
        rig.Step(who);
        sent.push_back({who, rig.workers[who].report});
      } else if (dice < 75 && !sent.empty()) {
        const event::Report& late = sent[random() % sent.size()];
        if (rig.workers.contains(late.connection)) rig.Apply(late).IgnoreError();
      } else if (dice < 90 && !rig.tasks.empty()) {
        if (const auto* commit = std::get_if<task::Commit>(&rig.tasks.front().work)) {
          ASSERT_THAT(commit->results,
                      AllOf(SizeIs(3), Each(testing::Property(&v1::SaveResult::step,
                                                              commit->results[0].step()))));
        }
        rig.RunTask();
      } else if (dice >= 90 && dice < 99) {
        constexpr std::array kVerbs = {Verb::kPause, Verb::kResume, Verb::kResume, Verb::kSave};
        rig.Command(id, kVerbs[random() % kVerbs.size()]).IgnoreError();
      } else if (dice == 99) {
        rig.Kill(who);
        rig.AddWorkers(1);
      }
      if (rig.job(id).state() == v1::Job::PAUSED && rig.controller.FindJob(id)->has_attempt()) {
        ASSERT_EQ(rig.job(id).step(), rig.on_disk.empty() ? 0 : *rig.on_disk.rbegin());
      }
    }
    rig.Command(id, Verb::kResume).IgnoreError();
    rig.Train(kSteps + 2);
    ASSERT_EQ(rig.job(id).state(), v1::Job::SUCCEEDED);
    const std::deque<v1::StepMetrics>& metrics = rig.controller.FindJob(id)->metrics();
    ASSERT_THAT(metrics, SizeIs(kSteps));
    for (int step = 1; step <= kSteps; ++step) ASSERT_EQ(metrics[step - 1].step(), step);
    EXPECT_TRUE(rig.on_disk.contains(kSteps));
    EXPECT_THAT(rig.tasks, IsEmpty());
  }
}

}  // namespace
}  // namespace lockstep
