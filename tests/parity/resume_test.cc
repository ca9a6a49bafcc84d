// Any checkpoint loads anywhere, and training goes on as if it had not stopped.

#include "absl/strings/str_format.h"
#include "gmock/gmock.h"
#include "tests/parity/harness.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Changes = std::vector<std::string>;

Changes operator+(Changes changes, const std::string& more) {
  changes.push_back(more);
  return changes;
}

TrainingRun TrainTo(int step, const char* model, const Changes& changes,
                    const Trainer::Start& start = {}) {
  return Train(SmallJob(model, changes + absl::StrFormat("training: {steps: %d}", step)), start);
}

TrainingRun SaveAt(int step, const char* model, const Changes& changes,
                   const Trainer::Start& start = {}) {
  return TrainTo(step, model, changes + ("checkpoint: {directory: " + FreshPath() + "}"), start);
}

// The last steps of `whole`, as many as `part` has.
std::vector<v1::StepMetrics> Tail(const TrainingRun& whole, const TrainingRun& part) {
  EXPECT_FALSE(part.steps.empty());
  return {whole.steps.end() - std::ssize(part.steps), whole.steps.end()};
}

TEST(Resume, EveryLayoutLoadsIntoEveryOther) {
  const Changes base = {"model: {llama: {tie_word_embeddings: true, num_hidden_layers: 2}}",
                        "data: {shuffle: true}"};
  const TrainingRun unbroken = TrainTo(3, kLlama, base);
  const Changes layouts = LayoutsOfUpToFourRanks();
  for (size_t from = 0; from < layouts.size(); ++from) {
    const TrainingRun saved = SaveAt(1, kLlama, base + layouts[from]);
    for (const auto& [name, fresh] : saved.initial) {
      if (name.starts_with("model/") || name.starts_with("optimizer/")) {
        ASSERT_FALSE(saved.final.at(name).equal(fresh)) << name;
      }
    }
    for (size_t to = 0; to < layouts.size(); ++to) {
      SCOPED_TRACE(layouts[from] + " into " + layouts[to]);
      // Each layout also trains on from one other, and is trained on by one.
      const bool go_on = to == (from + 5) % layouts.size();
      const TrainingRun loaded =
          TrainTo(go_on ? 3 : 1, kLlama, base + layouts[to], {saved.checkpoint});
      ExpectSameState(loaded.initial, saved.final, {"model/", "optimizer/", "trainer/"});
      if (go_on) ExpectSameCurve(loaded.steps, Tail(unbroken, loaded), 1e-5);
    }
  }
}

TEST(Resume, TheSameLayoutGoesOnBitForBitAfterAnyNumberOfStops) {
  // The stops fall in the warm-up and in the decay, and the data wraps around between them.
  for (const char* precision : {"fp32", "bf16", "fp16"}) {
    SCOPED_TRACE(precision);
    const Changes changes = {
        "model: {gpt2: {resid_pdrop: 0.1, embd_pdrop: 0.1, attn_pdrop: 0.1}}",
        "data: {shuffle: true}", "parallelism: {tp: 2, dp: 3, zero_stage: 1}",
        absl::StrFormat(
            "training: {micro_batch_size: 4, precision: %s, loss_scale: {growth_interval: 3}}",
            precision)};
    const TrainingRun unbroken = TrainTo(10, kGpt2, changes);
    TrainingRun run = SaveAt(2, kGpt2, changes);
    for (const int stop : {5, 10}) {
      run = SaveAt(stop, kGpt2, changes, {run.checkpoint});
      for (const v1::StepMetrics& step : run.steps) {
        EXPECT_EQ(step.learning_rate(), unbroken.steps[step.step() - 1].learning_rate());
      }
    }
    ExpectSameCurve(run.steps, Tail(unbroken, run), 0);
    ExpectSameState(run.final, unbroken.final);
  }
}

TEST(Resume, ExpertsSchedulesAndEmptyStagesMakeNoDifference) {
  const Changes layouts = {
      "parallelism: {dp: 4, ep: 2, zero_stage: 1}", "parallelism: {tp: 2, pp: 2, schedule: zbv}",
      "parallelism: {dp: 4, ep: 4}",
      "parallelism: {pp: 3, placement: {embedding: 0, layer.0: 0, layer.1: 2, head: 2}}",
      "parallelism: {dp: 2, ep: 2, pp: 2, schedule: interleaved, zero_stage: 1}"};
  const Changes base = {"optimizer: {name: sgd, momentum: 0.9, learning_rate: 0.1}",
                        "training: {micro_batch_size: 3, freeze: ['*.k_proj.*', lm_head.weight]}"};
  TrainingRun run = SaveAt(1, kExperts, base);
  for (int step = 2; const std::string& layout : layouts) {
    SCOPED_TRACE(layout);
    const TrainingRun next = SaveAt(step++, kExperts, base + layout, {run.checkpoint});
    ExpectSameState(next.initial, run.final, {"model/", "optimizer/", "trainer/"});
    run = next;
  }
  ExpectSameCurve(run.steps, Tail(TrainTo(6, kExperts, base), run), 1e-5);
}

TEST(Resume, AnotherPrecisionStartsFromTheBestWeights) {
  const std::string name = "lm_head.weight";
  const TrainingRun half =
      SaveAt(2, kLlama, {"training: {precision: bf16}", "parallelism: {tp: 2}"});
  const at::Tensor master = half.final.at("master/" + name);

  const TrainingRun full =
      SaveAt(2, kLlama, {"parallelism: {dp: 2, zero_stage: 1}"}, {half.checkpoint});
  EXPECT_TRUE(full.initial.at("model/" + name).equal(master));
  ExpectSameState(full.initial, half.final, {"optimizer/"});

  const TrainingRun other = TrainTo(
      3, kLlama, {"training: {precision: fp16, loss_scale: {initial: 8}}"}, {full.checkpoint});
  EXPECT_TRUE(other.initial.at("master/" + name).equal(master));
  EXPECT_TRUE(other.initial.at("model/" + name).equal(master.to(at::kHalf)));
  EXPECT_EQ(other.steps.at(0).loss_scale(), 8);
}

TEST(Resume, RandomStreamsAreRestoredInTheSameLayoutAndDerivedInAnother) {
  const TrainingRun saved = SaveAt(2, kLlama, {"parallelism: {tp: 2}"});
  const auto loaded = [&](const char* layout) {
    return TrainTo(2, kLlama, {layout, "seed: 99"}, {saved.checkpoint}).initial;
  };
  ExpectSameState(loaded("parallelism: {tp: 2}"), saved.final, {"random/"});
  ExpectSameState(loaded("parallelism: {dp: 2}"),
                  TrainTo(2, kLlama, {"parallelism: {dp: 2}", "seed: 99"}).final, {"random/"});
}

TEST(Resume, AnotherBatchSizeGoesOnAtTheNextSample) {
  // With a rate of zero, a step's loss depends on its samples alone.
  const Changes still = {"optimizer: {learning_rate: 0, min_learning_rate: 0}",
                         "data: {shuffle: true}"};
  const TrainingRun saved = SaveAt(1, kLlama, still + "training: {global_batch_size: 12}");
  const Changes smaller = still + "training: {global_batch_size: 4}";
  EXPECT_EQ(TrainTo(2, kLlama, smaller, {saved.checkpoint}).steps.at(0).loss(),
            TrainTo(4, kLlama, smaller).steps.at(3).loss());
}

TEST(Resume, WeightsOnlyStartsAtStepOne) {
  const TrainingRun saved = SaveAt(3, kLlama, {"optimizer: {name: sgd}"});
  const Changes layout = {"parallelism: {dp: 2, pp: 2, zero_stage: 1}"};
  const TrainingRun run = TrainTo(1, kLlama, layout, {saved.checkpoint, /*weights_only=*/true});
  ExpectSameState(run.initial, saved.final, {"model/"});
  ExpectSameState(run.initial, TrainTo(1, kLlama, layout).initial,
                  {"optimizer/", "trainer/", "random/"});
  EXPECT_EQ(run.steps.at(0).step(), 1);

  EXPECT_THAT([&] { TrainTo(4, kLlama, layout, {saved.checkpoint}); },
              ThrowsMessage<std::invalid_argument>(
                  AllOf(HasSubstr("optimizer/exp_avg/lm_head.weight"), HasSubstr("weights_only"))));
}

TEST(Resume, AModelThatDoesNotFitIsRefusedWithTheTensorsThatDiffer) {
  const TrainingRun saved = SaveAt(1, kLlama, {});
  for (const auto& [change, message] : std::vector<std::pair<std::string, std::string>>{
           {"vocab_size: 200",
            "lm_head.weight: [131, 24] in the checkpoint, but [200, 24] in this model"},
           {"num_hidden_layers: 5", "model.layers.4.mlp.up_proj.weight: not in the checkpoint"},
           {"num_hidden_layers: 3", "model.layers.3.mlp.up_proj.weight: not in this model"},
           {"tie_word_embeddings: true", "lm_head.weight: not in this model"}}) {
    const Changes changes = {"model: {llama: {" + change + "}}", "parallelism: {tp: 2, pp: 2}"};
    EXPECT_THAT([&] { TrainTo(2, kLlama, changes, {saved.checkpoint}); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(message)));
  }
}

}  // namespace
}  // namespace lockstep
