// Whole jobs on the CUDA kernels, under the emulator.

#include <cmath>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/parity/harness.h"
#include "worker/kernels/table.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr const char* kShort = "training: {steps: 2}";

std::vector<std::string> WarningsOf(const v1::JobSpec& job) {
  std::vector<std::string> warnings;
  Train(job, {.warn = [&](const std::string& warning) { warnings.push_back(warning); }});
  return warnings;
}

TEST(Emulated, EveryKernelIsInUse) {
  ASSERT_FALSE(KernelVerdicts(c10::kCPU).empty());
  for (const KernelVerdict& verdict : KernelVerdicts(c10::kCPU)) {
    EXPECT_EQ(verdict.problem, "") << verdict.name;
  }
}

TEST(Emulated, EveryLayoutMatchesTheReference) {
  const std::string model = "model: {llama: {num_hidden_layers: 2, tie_word_embeddings: true}}";
  const std::vector<v1::StepMetrics> expected = ReferenceCurve(SmallJob(kLlama, {model, kShort}));
  std::vector<std::string> layouts = LayoutsOfUpToFourRanks();
  for (const char* more : {"tp: 2, sequence_parallel: true", "pp: 2, schedule: zbv",
                           "pp: 2, schedule: interleaved", "pp: 2, sequence_slices: [8, 4]"}) {
    layouts.push_back(absl::StrCat("parallelism: {", more, "}"));
  }
  for (const std::string& layout : layouts) {
    SCOPED_TRACE(layout);
    ExpectSameCurve(Train(SmallJob(kLlama, {model, kShort, layout})).steps, expected, 1e-5);
  }
}

TEST(Emulated, EveryModelMatchesTheReference) {
  for (const char* model : {kGpt2, kBert, kExperts}) {
    SCOPED_TRACE(model);
    ExpectMatchesReference(
        SmallJob(model, {kShort, model == kExperts ? "parallelism: {tp: 2, dp: 2, ep: 2}"
                                                   : "parallelism: {tp: 2, pp: 2}"}));
  }
}

TEST(Emulated, AVocabularyRunsOnAlignedRowsThatStayZeroAndAreNotSaved) {
  const v1::JobSpec job = SmallJob(kLlama, {kShort, "training: {precision: bf16}"});
  RunRanks({}, [&](Fabric& fabric) {
    Trainer trainer(job, fabric, BuiltInBlocks(), {});
    for (int step = 0; step < 2; ++step) trainer.Step(Marker(fabric.device()), /*evaluate=*/false);
    int64_t saved = 0;
    for (const Optimizer::Piece& piece : trainer.state().optimizer.DistinctState(0)) {
      if (piece.shard.name != "lm_head.weight") continue;
      saved += piece.values.numel();
      const at::Tensor after =
          piece.values.as_strided({(192 - 131) * 24}, {1}, piece.values.storage_offset() + saved);
      EXPECT_FALSE(after.any().item<bool>());
      after[-1] = NAN;
    }
    EXPECT_EQ(saved, 131 * 24);
    // The loss does not see the last row, but the product for the input's gradient does.
    const v1::StepMetrics step = trainer.Step(Marker(fabric.device()), /*evaluate=*/false).Read();
    EXPECT_TRUE(std::isfinite(step.loss()));
    EXPECT_TRUE(std::isnan(step.grad_norm()));
  });
}

TEST(Emulated, AJobIsToldOnceIfItsAttentionIsNotFused) {
  const auto job = [](int head_dim) {
    return SmallJob(
        kLlama,
        {kShort, absl::StrCat("model: {llama: {num_hidden_layers: 2, head_dim: ", head_dim, "}}"),
         "{training: {precision: bf16}, data: {attend_across_documents: false}}"});
  };
  EXPECT_THAT(WarningsOf(job(8)), IsEmpty());
  EXPECT_THAT(WarningsOf(job(6)),
              ElementsAre(AllOf(HasSubstr("quadratic"), HasSubstr("heads of 6 with documents"))));
}

}  // namespace
}  // namespace lockstep
