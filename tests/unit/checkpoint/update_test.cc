// A snapshot is copied while the next step computes, so that step must leave the state alone until
// it has said that it is about to update it.
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/job/reader.h"
#include "gtest/gtest.h"
#include "tests/support/folder.h"
#include "tests/support/ranks.h"
#include "worker/trainer/trainer.h"

namespace lockstep {
namespace {

TEST(Update, NothingThatIsSavedChangesBeforeItIsAnnounced) {
  const std::string text = NewFolder() + "/text";
  std::ofstream(text) << std::string(500, 'a');
  // In fp16 with ZeRO, the state has master weights and a loss scale, and weights are gathered.
  const v1::JobSpec job = ReadJob(absl::StrFormat(R"(
model: {llama: {vocab_size: 256, hidden_size: 16, intermediate_size: 32, num_hidden_layers: 1,
                num_attention_heads: 2}}
data: {train: [{path: "%s"}], sequence_length: 8}
parallelism: {dp: 2, zero_stage: 1}
training: {steps: 3, global_batch_size: 4, micro_batch_size: 1, precision: fp16})",
                                                  text))
                              .value();
  RunRanks({.dp = 2}, [&](Fabric& fabric) {
    std::vector<StateEntry> saved;
    std::vector<at::Tensor> copies;
    int updates = 0;
    const auto expect_unchanged = [&] {
      ++updates;
      for (size_t i = 0; i < saved.size(); ++i) {
        EXPECT_TRUE(saved[i].tensor.equal(copies[i])) << saved[i].shard.name;
      }
    };
    Trainer trainer(job, fabric, BuiltInBlocks(), {.before_update = expect_unchanged});
    for (int step = 1; step <= job.training().steps(); ++step) {
      trainer.Step(Marker(fabric.device()), /*evaluate=*/false);
      EXPECT_EQ(updates, step);
      saved = trainer.EntriesToSave();
      copies.clear();
      for (const StateEntry& entry : saved) copies.push_back(entry.tensor.clone());
    }
  });
}

}  // namespace
}  // namespace lockstep
