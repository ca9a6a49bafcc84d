#include "gmock/gmock.h"
#include "nlohmann/json.hpp"
#include "tests/support/process.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

TEST(Doctor, MeasuresAHealthyMachine) {
  const Outcome outcome = RunProgram({kCliProgram, "doctor", "--json", "--threads", "1"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const nlohmann::json report = nlohmann::json::parse(outcome.out);
  EXPECT_EQ(report.at("ok"), true);
  EXPECT_EQ(report.at("checks").size(), 6);
  EXPECT_EQ(report.at("device"), "cpu");
  EXPECT_EQ(report.at("backend"), "shared-memory");
  EXPECT_EQ(report.at("threads"), 1);
  EXPECT_TRUE(report.at("versions").contains("libtorch"));
  for (const char* path :
       {"/devices", "/memory_bytes", "/baseline_memory_bytes", "/memory_bandwidth",
        "/matmul_flops/fp32", "/matmul_flops/bf16", "/matmul_flops/fp16", "/link_bandwidth",
        "/link_latency", "/collective_bandwidth/send", "/tokens_per_second", "/mfu"}) {
    EXPECT_GT(report.at(nlohmann::json::json_pointer(path)).get<double>(), 0) << path;
  }
}

TEST(Doctor, RunsOnlyTheChosenChecks) {
  const Outcome outcome = RunProgram({kCliProgram, "doctor", "--check", "collectives"});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("2 ranks over shared-memory"));
  EXPECT_THAT(outcome.out, Not(HasSubstr("tokens/s")));
  EXPECT_EQ(RunProgram({kCliProgram, "doctor", "--check", "pulse"}).status, 2);
  EXPECT_EQ(RunProgram({kCliProgram, "doctor", "--device", "tpu"}).status, 2);
}

TEST(Doctor, SaysWhyACheckFails) {
  const Outcome outcome = RunProgram({kCliProgram, "doctor", "--json", "--device", "cuda:0"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("the check device failed: --device cuda:0: this worker was"));
  EXPECT_EQ(nlohmann::json::parse(outcome.out).at("ok"), false);
}

}  // namespace
}  // namespace lockstep
