// What only real worker processes can show: their memory, and a user's own worker program.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tests/support/cluster.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

std::vector<v1::StepMetrics> Train(const std::string& job,
                                   const std::string& worker = kWorkerProgram) {
  const std::string metrics = NewFolder() + "/steps.jsonl";
  const Outcome outcome = RunProgram(
      {kCliProgram, "run", job, "--metrics", metrics, "--threads", "1", "--worker", worker});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return ReadMetrics(metrics);
}

TEST(CustomWorker, TheExampleTrainsTheSameInItsLayoutAsOnOneWorker) {
  const std::string example = "deploy/examples/custom_worker/";
  const std::string folder = NewFolder();
  WriteText(folder + "/main.cc", ReadText(example + "main.cc"));
  const std::string job = ReadText(example + "job.yaml");
  const std::string single = absl::StrReplaceAll(job, {{"tp: 2, pp: 2", "tp: 1, pp: 1"}});
  ASSERT_NE(single, job);
  WriteText(folder + "/job.yaml", single);

  const std::vector<v1::StepMetrics> steps = Train(example + "job.yaml", example + "worker");
  const std::vector<v1::StepMetrics> expected = Train(folder + "/job.yaml", example + "worker");
  ASSERT_EQ(steps.size(), 20U);
  ASSERT_EQ(expected.size(), 20U);
  EXPECT_LT(steps.back().loss(), 0.8 * steps.front().loss());
  for (size_t i = 0; i < 10; ++i) {
    EXPECT_NEAR(steps[i].loss() / expected[i].loss(), 1, 1e-5) << "step " << i + 1;
    EXPECT_NEAR(steps[i].grad_norm() / expected[i].grad_norm(), 1, 1e-5) << "step " << i + 1;
  }
}

TEST(Memory, AResumedRunPeaksWithinATenthOfAFreshOne) {
  const std::string folder = NewFolder();
  WriteText(folder + "/text", std::string(1000, 'a'));
  // Some 17M parameters, so that their state is most of a worker's memory.
  const auto peak = [&](const std::string& rest) {
    WriteText(folder + "/job.yaml", absl::StrCat(R"(
model: {llama: {vocab_size: 256, hidden_size: 512, intermediate_size: 2048, num_hidden_layers: 4}}
data: {train: [{path: text}], sequence_length: 8}
)",
                                                 rest));
    return Train(folder + "/job.yaml").at(0).peak_memory_mib();
  };
  peak(
      "training: {steps: 1, global_batch_size: 2}\nparallelism: {tp: 2}\ncheckpoint: {directory: "
      "saved}");
  const std::string layout =
      "training: {steps: 2, global_batch_size: 2}\nparallelism: {dp: 2, zero_stage: 1}\n";
  const double fresh = peak(layout);
  EXPECT_GT(fresh, 200);
  EXPECT_LE(peak(layout + "checkpoint: {resume_from: saved}"), 1.1 * fresh);
}

}  // namespace
}  // namespace lockstep
