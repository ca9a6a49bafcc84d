// Engines crash, freeze and hang, and their daemons stay, say what happened, and train on.
#include <sys/ptrace.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <set>

#include "absl/strings/str_cat.h"
#include "controller/cli/format.h"
#include "tests/support/cluster.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::SizeIs;

// Also expects that, in the end, the very daemons that began are there and idle.
class Engines : public testing::Test {
 protected:
  Engines() { WriteText(tiny_.trouble + "/pace", ""); }

  void TearDown() override {
    if (HasFailure()) return;
    cluster_.AwaitIdleWorkers(static_cast<int>(workers_.size()));
    EXPECT_EQ(WorkerIds(), workers_);
  }

  std::set<std::string> WorkerIds() const {
    const v1::ListWorkersResponse list = cluster_.client().ListWorkers().value();
    std::set<std::string> ids;
    for (const v1::Worker& worker : list.workers()) ids.insert(worker.id());
    return ids;
  }

  void Gather(int workers, const std::vector<std::string>& command) {
    // Addresses that differ keep the ranks on Gloo, as on separate hosts.
    for (int i = 0; i < workers; ++i) {
      std::vector<std::string> own = command;
      if (gloo_) own.push_back(absl::StrCat("--advertise-address=127.0.0.", i + 1));
      cluster_.AddWorker(own);
    }
    cluster_.AwaitIdleWorkers(workers);
    workers_ = WorkerIds();
  }

  // Returns once the job has done a few steps.
  v1::Job Start(int workers, const std::vector<std::string>& controller_flags = {},
                const std::string& teardown_timeout = "15s") {
    cluster_.StartController(controller_flags);
    Gather(workers, {kTroubledWorkerProgram, "--teardown-timeout", teardown_timeout});
    id_ = cluster_.Submit(tiny_);
    return cluster_.AwaitStep(id_, 12);
  }

  Process& WorkerOf(const v1::Job& job, int rank) {
    return cluster_.worker(job.ranks(rank).worker());
  }

  void Order(const Process& worker, const std::string& trouble) const {
    WriteText(absl::StrCat(tiny_.trouble, "/", worker.pid()), trouble);
  }

  // Waits for the job to train again, and gives the causes of its restarts.
  std::vector<std::string> Recover(const v1::Job& before) const {
    return EventsOf(cluster_.AwaitRecovery(id_, before.attempt()), v1::JobEvent::KIND_RESTARTED);
  }

  void ExpectStopping(int index) const {
    const v1::ListWorkersResponse list = cluster_.client().ListWorkers().value();
    EXPECT_EQ(list.workers(index).state(), v1::Worker::STOPPING) << FormatWorkers(list);
  }

  TinyJob tiny_ = {.steps = kEndless,
                   .parallelism = "dp: 2",
                   .checkpoint = "every_steps: 10, directory: " + NewFolder(),
                   .trouble = NewFolder()};
  bool gloo_ = false;
  Cluster cluster_;
  std::set<std::string> workers_;
  std::string id_;
};

TEST_F(Engines, CrashIsReportedWithItsSignalAndStackAndTheSpareTakesOver) {
  const v1::Job first = Start(3);
  Order(WorkerOf(first, 1), "crash");
  EXPECT_THAT(Recover(first),
              ElementsAre(ContainsRegex("rank 1 .*SIGSEGV.* in .*Misbehave.* < .*lockstep::")));
  EXPECT_THAT(WorkerOf(first, 1).err(), ContainsRegex("SIGSEGV.*Misbehave.*Trainer::Step"));
  const v1::Job ended = cluster_.Finish(id_);
  for (const v1::Rank& rank : ended.ranks()) EXPECT_NE(rank.worker(), first.ranks(1).worker());
  ExpectUndisturbedResult(ended, tiny_);
}

TEST_F(Engines, SurvivorThatCrashesWhileAbortingIsNotBlamed) {
  gloo_ = true;
  const v1::Job first = Start(2);
  // Its daemon is held back, or it would kill the engine before that could crash.
  Process& survivor = WorkerOf(first, 0);
  const pid_t engine = EngineOf(survivor.pid());
  survivor.Signal(SIGSTOP);
  kill(EngineOf(WorkerOf(first, 1).pid()), SIGKILL);
  cluster_.AwaitJob(id_, [](const v1::Job& job) { return job.restarts() > 0; });
  kill(engine, SIGABRT);
  AwaitGone({engine});
  survivor.Signal(SIGCONT);
  EXPECT_THAT(Recover(first), ElementsAre(ContainsRegex("rank 1 .*SIGKILL")));
  ExpectUndisturbedResult(cluster_.Finish(id_), tiny_);
}

TEST_F(Engines, FailureIsKnownBeforeTakingTheAttemptDownCanCrash) {
  const v1::Job first = Start(2);
  WriteText(tiny_.trouble + "/teardown", "crash");
  Order(WorkerOf(first, 1), "hog");
  const v1::Job failed = cluster_.AwaitEnd(id_);
  EXPECT_THAT(failed.error(), AllOf(testing::StartsWith("rank 1"), HasSubstr("out of memory")));
  EXPECT_EQ(failed.restarts(), 0);
}

TEST_F(Engines, CrashOrHangAfterACleanEndCostsOnlyTheEngine) {
  tiny_.steps = 12;
  tiny_.parallelism = tiny_.checkpoint = "";
  WriteText(tiny_.trouble + "/teardown", "crash");
  Start(1, {}, /*teardown_timeout=*/"1s");
  EXPECT_EQ(cluster_.AwaitEnd(id_).state(), v1::Job::SUCCEEDED);
  cluster_.worker(0).AwaitOutput("SIGSEGV");

  WriteText(tiny_.trouble + "/teardown", "hang");
  EXPECT_EQ(cluster_.AwaitEnd(cluster_.Submit(tiny_)).state(), v1::Job::SUCCEEDED);
  cluster_.worker(0).AwaitOutput("--teardown-timeout, 1s; its stack");
}

TEST_F(Engines, FrozenOneIsNamedAndKilledWhileItsWorkerGoesOnReporting) {
  const v1::Job first = Start(2, {"--worker-timeout", "6s"});
  const pid_t frozen = EngineOf(WorkerOf(first, 1).pid());
  kill(frozen, SIGSTOP);
  const v1::Job held = cluster_.AwaitJob(id_, [](const v1::Job& job) {
    return job.ranks(0).health() == v1::Rank::WAITING && job.ranks(1).health() == v1::Rank::SILENT;
  });
  EXPECT_THAT(held.detail(),
              AllOf(ContainsRegex("rank 1 [^;]* is frozen"), HasSubstr("rank 0 only waits")));
  EXPECT_THAT(Recover(first), ElementsAre(ContainsRegex("rank 1 .*frozen for 6s at step")));
  AwaitGone({frozen});
  EXPECT_THAT(WorkerOf(first, 1).err(), ContainsRegex("is frozen; its stack:.*EngineMain"));
  ExpectUndisturbedResult(cluster_.Finish(id_), tiny_);
}

TEST_F(Engines, AllOfAJobsDieAtOnceAndThenTheirStandbysToo) {
  tiny_.parallelism = "dp: 2, pp: 2";
  v1::Job job = Start(4);
  for (const bool standbys : {false, true}) {
    std::vector<pid_t> victims;
    for (int i = 0; i < 4; ++i) {
      const pid_t daemon = cluster_.worker(i).pid();
      for (const pid_t pid : standbys ? ChildrenOf(daemon) : std::vector{EngineOf(daemon)}) {
        victims.push_back(pid);
      }
    }
    ASSERT_THAT(victims, SizeIs(standbys ? 8 : 4));
    // Stopped first, so that no daemon has replaced one before its turn has come.
    for (const int signal : {SIGSTOP, SIGKILL}) {
      for (const pid_t pid : victims) kill(pid, signal);
    }
    job = cluster_.AwaitRecovery(id_, job.attempt());
  }
  EXPECT_THAT(EventsOf(job, v1::JobEvent::KIND_RESTARTED),
              ElementsAre(HasSubstr("SIGKILL"), HasSubstr("SIGKILL")));
  ExpectUndisturbedResult(cluster_.Finish(id_), tiny_);
}

TEST_F(Engines, ProgramThatStartsThreadsOfItsOwnKeepsThemInEachEngine) {
  tiny_.parallelism = "";
  cluster_.StartController();
  cluster_.AddWorker({"/usr/bin/env", "WITH_THREADS=1", kTroubledWorkerProgram});
  cluster_.AwaitIdleWorkers(1);
  workers_ = WorkerIds();
  Order(cluster_.worker(0), "parallel");
  id_ = cluster_.Submit(tiny_);
  const v1::Job job = cluster_.AwaitStep(id_, 3);
  kill(EngineOf(cluster_.worker(0).pid()), SIGKILL);
  EXPECT_THAT(Recover(job), ElementsAre(HasSubstr("SIGKILL")));
  cluster_.Finish(id_);
}

TEST_F(Engines, StopSignalToEveryProcessOfAWorkerStillDrainsIt) {
  const v1::Job first = Start(3);
  Process& leaving = WorkerOf(first, 1);
  const std::vector<pid_t> children = ChildrenOf(leaving.pid());
  for (const pid_t child : children) kill(child, SIGTERM);
  leaving.Signal(SIGTERM);
  EXPECT_EQ(leaving.Finish().status, 0);
  for (const pid_t child : children) EXPECT_NE(kill(child, 0), 0);
  workers_.erase(first.ranks(1).worker_id());
  EXPECT_THAT(Recover(first), SizeIs(0));
  cluster_.Finish(id_);
}

TEST_F(Engines, NoChildOutlivesAKilledDaemonEvenIfItIsFrozen) {
  cluster_.StartController();
  Gather(2, {kFakeWorkerProgram});
  // The second gets children that are new runs of the program.
  const std::vector<pid_t> forks = ChildrenOf(cluster_.worker(1).pid());
  for (const pid_t child : forks) kill(child, SIGKILL);
  AwaitGone(forks);
  for (int i = 0; i < 2; ++i) cluster_.AwaitStep(cluster_.Submit({.name = "stuck"}), 2);
  for (int i = 0; i < 2; ++i) {
    const std::vector<pid_t> children = ChildrenOf(cluster_.worker(i).pid());
    ASSERT_THAT(children, SizeIs(2));
    // The kernel wakes a stopped process whose group is orphaned. These are held regardless.
    for (const pid_t child : children) {
      ASSERT_EQ(ptrace(PTRACE_SEIZE, child, nullptr, nullptr), 0);
      ASSERT_EQ(ptrace(PTRACE_INTERRUPT, child, nullptr, nullptr), 0);
    }
    cluster_.worker(i).Signal(SIGKILL);
    AwaitGone(children);
  }
  workers_.clear();
}

TEST_F(Engines, BlockedDriverSilencesNobodyAndItsRankIsBlamed) {
  cluster_.StartController({"--worker-timeout", "3s"});
  Gather(2, {kFakeWorkerProgram});
  id_ = cluster_.Submit(
      {.name = "driver", .parallelism = "dp: 2", .recovery = "step_timeout_seconds: 5"});
  const v1::Job ended = cluster_.AwaitEnd(id_);
  EXPECT_EQ(ended.state(), v1::Job::SUCCEEDED);
  EXPECT_THAT(EventsOf(ended, v1::JobEvent::KIND_RESTARTED),
              ElementsAre(ContainsRegex("rank 1 [^;]* is behind[^;]*driver blocked; rank 0 only")));
}

TEST_F(Engines, WorkerTakesNoJobWhileItsDeviceCannotBeOpened) {
  const std::string fault = NewFolder() + "/fault";
  cluster_.StartController();
  Gather(1, {"/usr/bin/env", "FAKE_DEVICE_FAULT=" + fault, kFakeWorkerProgram});
  id_ = cluster_.Submit({.steps = kEndless});
  const v1::Job first = cluster_.AwaitStep(id_, 2);
  WriteText(fault, "");
  kill(EngineOf(cluster_.worker(0).pid()), SIGKILL);
  cluster_.worker(0).AwaitOutput("will keep trying: the device has fallen off the bus");
  cluster_.AwaitJob(id_, [](const v1::Job& job) { return job.restarts() > 0; });
  ExpectStopping(0);
  WriteText(fault, "freeze");
  cluster_.worker(0).AwaitOutput("--device cpu: its engine has not opened it in 10");
  std::filesystem::remove(fault);
  EXPECT_THAT(Recover(first), SizeIs(1));
  cluster_.Finish(id_);
}

TEST_F(Engines, WorkerTakesNoJobWhileItsKilledEngineLingers) {
  cluster_.StartController();
  Gather(1, {kFakeWorkerProgram, "--teardown-timeout", "200ms"});
  id_ = cluster_.Submit({.name = "stuck"});
  cluster_.AwaitStep(id_, 2);
  // Its parent cannot reap a process until its tracer has.
  const pid_t engine = EngineOf(cluster_.worker(0).pid());
  ASSERT_EQ(ptrace(PTRACE_SEIZE, engine, nullptr, nullptr), 0);
  ASSERT_OK(cluster_.client().Cancel(id_, /*force=*/true));
  cluster_.worker(0).AwaitOutput(absl::StrCat("pid ", engine, ", was killed and has not gone"));
  ExpectStopping(0);
  waitpid(engine, nullptr, __WALL);
}

TEST_F(Engines, WarningsReachTheJobOnceAndOutlastTheController) {
  cluster_.StartController();
  Gather(2, {kFakeWorkerProgram});
  const TinyJob tiny = {.name = "warn", .parallelism = "dp: 2"};
  const std::string text = R"(a kernel was replaced \xff)";
  id_ = cluster_.Submit(tiny);
  EXPECT_THAT(cluster_.Cli({"watch", id_}).err, ContainsRegex("^warning: rank .*was replaced"));
  cluster_.RestartController();
  const v1::Job job = cluster_.client().Get(id_).value();
  ASSERT_THAT(job.warnings(), SizeIs(16));
  EXPECT_EQ(job.warnings(0), text);
  EXPECT_THAT(job.warnings(1), AllOf(testing::StartsWith("0xx"), SizeIs(403)));
  EXPECT_THAT(EventsOf(job, v1::JobEvent::KIND_WARNING), SizeIs(16));
  EXPECT_THAT(cluster_.Cli({"status", id_}).out, ContainsRegex("Warning +a kernel was replaced"));

  const Outcome run =
      RunProgram({kCliProgram, "run", tiny.Write(), "--worker", kFakeWorkerProgram});
  EXPECT_EQ(run.status, 0);
  ASSERT_THAT(run.err, HasSubstr(text));
  EXPECT_THAT(run.err.substr(run.err.find(text) + 1), Not(HasSubstr(text)));
}

}  // namespace
}  // namespace lockstep
