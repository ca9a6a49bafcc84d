// `lockstep run`, with its private controller and workers.
#include <csignal>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/checkpoint/names.h"
#include "tests/support/cluster.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;
using Steps = std::vector<v1::StepMetrics>;

constexpr int kEndless = 100'000'000;

std::vector<std::string> RunCommand(const TinyJob& job, const std::string& metrics,
                                    const std::string& worker = kWorkerProgram) {
  std::vector<std::string> command = {kCliProgram, "run",       job.Write(), "--metrics",
                                      metrics,     "--threads", "1"};
  if (worker != kWorkerProgram) command.push_back("--worker=" + worker);
  return command;
}

struct Trained : Outcome {
  Steps steps;
};

Trained Train(const TinyJob& job, const std::string& metrics = NewFolder() + "/steps.jsonl") {
  return {RunProgram(RunCommand(job, metrics)), ReadMetrics(metrics)};
}

// `steps` are the last ones of `reference`, bit for bit.
void ExpectSameEnding(const Steps& steps, const Steps& reference, size_t count) {
  ASSERT_THAT(steps, SizeIs(count));
  ASSERT_GE(reference.size(), count);
  for (size_t i = 0; i < count; ++i) {
    const v1::StepMetrics& expected = reference[reference.size() - count + i];
    EXPECT_EQ(steps[i].step(), expected.step());
    EXPECT_EQ(steps[i].loss(), expected.loss()) << "step " << expected.step();
    EXPECT_EQ(steps[i].grad_norm(), expected.grad_norm()) << "step " << expected.step();
    EXPECT_EQ(steps[i].learning_rate(), expected.learning_rate()) << "step " << expected.step();
  }
}

std::string ShardOf(const std::string& directory, int step) {
  for (const auto& entry : std::filesystem::directory_iterator(StepFolder(directory, step))) {
    if (entry.path().extension() == ".safetensors") return entry.path();
  }
  throw std::runtime_error("no shard in " + StepFolder(directory, step));
}

void Truncate(const std::string& path) {
  std::filesystem::resize_file(path, std::filesystem::file_size(path) / 2);
}

void FlipAByte(const std::string& path) {
  std::string bytes = ReadText(path);
  bytes[bytes.size() * 3 / 4] ^= 1;
  WriteText(path, bytes);
}

std::vector<pid_t> ChildrenOf(pid_t parent) {
  std::vector<pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    if (ReadText(entry.path() / "status").find(absl::StrCat("\nPPid:\t", parent, "\n")) !=
        std::string::npos) {
      children.push_back(std::stoi(entry.path().filename()));
    }
  }
  return children;
}

void AwaitGone(const std::vector<pid_t>& pids) {
  for (const pid_t pid : pids) {
    // A zombie has no command line.
    const std::string path = absl::StrCat("/proc/", pid, "/cmdline");
    Await([&] { return ReadText(path).empty(); }, [&] { return ReadText(path) + " still runs"; });
  }
}

void AwaitSteps(const std::string& metrics, int count) {
  Await([&] { return std::ranges::count(ReadText(metrics), '\n') >= count; },
        [&] { return absl::StrCat(count, " steps in ", metrics); });
}

TEST(Training, EightWorkersMatchOne) {
  const Trained one = Train({});
  const Trained eight = Train({.parallelism = "tp: 2, dp: 2, pp: 2"});
  ASSERT_THAT(one.steps, SizeIs(10)) << one.err;
  ASSERT_THAT(eight.steps, SizeIs(10)) << eight.err;
  EXPECT_EQ(eight.status, 0);
  EXPECT_EQ(eight.err, "");
  for (size_t i = 0; i < one.steps.size(); ++i) {
    EXPECT_NEAR(eight.steps[i].loss() / one.steps[i].loss(), 1, 1e-5);
    EXPECT_NEAR(eight.steps[i].grad_norm() / one.steps[i].grad_norm(), 1, 1e-5);
    EXPECT_EQ(eight.steps[i].has_validation_loss(), i == 9);
  }
  EXPECT_NEAR(eight.steps[9].validation_loss() / one.steps[9].validation_loss(), 1, 1e-5);
}

TEST(Training, RunResumedInWarmUpAndInDecayIsIdenticalToAnUnbrokenOne) {
  TinyJob job{.steps = 12,
              .parallelism = "dp: 2",
              .optimizer = "learning_rate: 3e-3, warmup_steps: 5, decay: cosine, decay_steps: 12"};
  const Trained unbroken = Train(job);
  const std::string directory = NewFolder() + "/new/run";
  const std::string metrics = directory + "/steps.jsonl";
  job.checkpoint = "directory: " + directory;
  for (const int steps : {3, 8, 12}) {
    job.steps = steps;
    const Trained part = Train(job, metrics);
    ASSERT_EQ(part.status, 0) << part.err;
  }
  ExpectSameEnding(ReadMetrics(metrics), unbroken.steps, 12);

  const Trained again = Train(job);
  EXPECT_EQ(again.status, 0);
  EXPECT_THAT(again.steps, IsEmpty());

  job.checkpoint = "resume_from: " + StepFolder(directory, 8);
  ExpectSameEnding(Train(job).steps, unbroken.steps, 4);
  job.checkpoint = "resume_from: " + directory;
  EXPECT_THAT(Train(job).err, HasSubstr("leaves nothing to train"));
  job.checkpoint += ", weights_only: true";
  const Trained tuned = Train(job);
  ASSERT_THAT(tuned.steps, SizeIs(12)) << tuned.err;
  EXPECT_LT(tuned.steps[0].loss(), unbroken.steps[0].loss() - 0.1);
}

TEST(Training, DamagedCheckpointsArePassedOverUntilNoneIsLeft) {
  const std::string directory = NewFolder();
  TinyJob job{.steps = 8, .checkpoint = "every_steps: 2, keep: 0, directory: " + directory};
  const Trained unbroken = Train(job);
  ASSERT_EQ(unbroken.status, 0) << unbroken.err;

  // One that is only verified, one that the controller sees through, and one that a rank loads.
  FlipAByte(ShardOf(directory, 8));
  Truncate(ShardOf(directory, 6));
  FlipAByte(ShardOf(directory, 4));
  const Trained resumed = Train(job);
  EXPECT_EQ(resumed.status, 0);
  EXPECT_THAT(resumed.err, AllOf(HasSubstr("step-00000008"), HasSubstr("step-00000006"),
                                 HasSubstr("step-00000004")));
  ExpectSameEnding(resumed.steps, unbroken.steps, 6);

  for (const int step : {4, 6, 8}) Truncate(ShardOf(directory, step));
  FlipAByte(ShardOf(directory, 2));
  const Trained failed = Train(job);
  EXPECT_EQ(failed.status, 1);
  EXPECT_THAT(failed.err, AllOf(HasSubstr("FAILED"), HasSubstr("damaged")));
  EXPECT_THAT(failed.steps, IsEmpty());
}

TEST(Training, KilledWorkerAndInterruptChangeNothing) {
  TinyJob job{.steps = kEndless,
              .parallelism = "pp: 2",
              .checkpoint = "every_steps: 4, directory: " + NewFolder()};
  const std::string metrics = NewFolder() + "/steps.jsonl";
  Process run(RunCommand(job, metrics));
  AwaitSteps(metrics, 6);
  for (const pid_t child : ChildrenOf(run.pid())) {
    if (ReadText(absl::StrCat("/proc/", child, "/cmdline")).find("worker-1") != std::string::npos) {
      kill(child, SIGKILL);
    }
  }
  run.AwaitOutput("attempt 2 starts");
  AwaitSteps(metrics, static_cast<int>(std::ranges::count(ReadText(metrics), '\n')) + 2);
  run.Signal(SIGINT);
  const Outcome stopped = run.Finish();
  EXPECT_EQ(stopped.status, 1);
  EXPECT_THAT(stopped.err, AllOf(HasSubstr("restart 1"), HasSubstr("CANCELLED")));

  job.steps = ReadMetrics(metrics).back().step() + 1;
  EXPECT_THAT(Train(job).steps, SizeIs(1));
  const Steps disturbed = ReadMetrics(metrics);
  ExpectSameEnding(disturbed, Train({.steps = job.steps - 1, .parallelism = "pp: 2"}).steps,
                   job.steps - 1);
}

// Root can write anywhere, but not below a file.
TEST(Run, UnwritableDirectoryFailsBeforeStepOne) {
  const std::string directory = WriteText(NewFolder() + "/file", "") + "/run";
  const std::string metrics = NewFolder() + "/steps.jsonl";
  const Outcome outcome = RunProgram(
      RunCommand({.checkpoint = "directory: " + directory}, metrics, kFakeWorkerProgram));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("checkpoint.directory"));
  EXPECT_EQ(ReadText(metrics), "");
}

TEST(Run, MetricsHoldEveryStepOnceAndExactly) {
  const std::string metrics = WriteText(NewFolder() + "/steps.jsonl", "{\"step\":1}\n{\"step\":2");
  const Outcome outcome = RunProgram(RunCommand(
      {.name = "nan", .steps = 300, .parallelism = "dp: 2"}, metrics, kFakeWorkerProgram));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  const Steps steps = ReadMetrics(metrics);
  ASSERT_THAT(steps, SizeIs(300));
  for (int step = 1; step <= 300; ++step) {
    EXPECT_EQ(steps[step - 1].step(), step);
    if (step != 3) {
      EXPECT_EQ(steps[step - 1].loss(), 1.0 / (step + 2));
    }
  }
  EXPECT_THAT(ReadText(metrics), HasSubstr(R"("loss":"NaN","grad_norm":"Infinity")"));
}

TEST(Run, KilledRunLeavesNoProcess) {
  const std::string metrics = NewFolder() + "/steps.jsonl";
  Process run(RunCommand({.steps = kEndless, .parallelism = "dp: 2"}, metrics, kFakeWorkerProgram));
  AwaitSteps(metrics, 1);
  const std::vector<pid_t> children = ChildrenOf(run.pid());
  EXPECT_THAT(children, SizeIs(3));
  run.Signal(SIGKILL);
  AwaitGone(children);
}

TEST(Run, SecondInterruptEndsAStuckJob) {
  const std::string metrics = NewFolder() + "/steps.jsonl";
  Process run(RunCommand({.name = "stuck"}, metrics, kFakeWorkerProgram));
  AwaitSteps(metrics, 2);
  run.Signal(SIGINT);
  run.AwaitOutput("interrupt again");
  run.Signal(SIGINT);
  EXPECT_THAT(run.Finish().err, testing::EndsWith("CANCELLED at step 2\n"));
}

TEST(Run, WorkersThatKeepDyingOrNeverStartFailTheRun) {
  const std::string metrics = NewFolder() + "/steps.jsonl";
  const Outcome crashed = RunProgram(RunCommand({.name = "crash"}, metrics, kFakeWorkerProgram));
  EXPECT_EQ(crashed.status, 1);
  EXPECT_THAT(crashed.err, HasSubstr("giving up after 5 restarts"));
  const Outcome missing = RunProgram(RunCommand({}, metrics, "/no/such/worker"));
  EXPECT_EQ(missing.status, 1);
  EXPECT_THAT(missing.err, HasSubstr("/no/such/worker"));
  EXPECT_THAT(RunProgram(RunCommand({}, metrics, "/bin/false")).err, HasSubstr("before it joined"));
}

TEST(Run, BlockKindThatTheWorkerLacksIsAnInvalidJob) {
  const std::string job = WriteText(NewFolder() + "/job.yaml", R"(
model:
  graph:
    vocab_size: 256
    blocks: [{name: all, kind: unheard_of, inputs: {tokens: tokens, targets: targets}}]
    loss: all
data: {train: [{path: job.yaml}]}
training: {steps: 1}
)");
  const Outcome outcome = RunProgram({kCliProgram, "run", job, "--worker", kFakeWorkerProgram});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("model.graph.blocks[0].kind"), HasSubstr("pretend")));
}

}  // namespace
}  // namespace lockstep
