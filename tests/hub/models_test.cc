// Published models against transformers. tests/pretrained does the same on small random ones.
#include <filesystem>

#include "gtest/gtest.h"
#include "tests/pretrained/comparison.h"

namespace lockstep {
namespace {

constexpr const char* kGpt2 = "openai-community/gpt2";
constexpr const char* kBert = "google-bert/bert-base-uncased";
constexpr const char* kSmol = "HuggingFaceTB/SmolLM2-135M-Instruct";
constexpr const char* kBothSplits = "tp: 2, pp: 2";

TEST(PublishedModelTest, Bert) { ExpectSameLogits(kBert, {kBothSplits}); }

TEST(PublishedModelTest, SmolLm2) {
  ExpectSameLogits(kSmol, {kBothSplits});
  ExpectSameGreedyText(kSmol,
                       "<|im_start|>user\nWhat is gravity?<|im_end|>\n<|im_start|>assistant\n", 32);
}

TEST(PublishedModelTest, Gpt2) {
  ExpectSameLogits(kGpt2, {kBothSplits});
  ExpectSameGreedyText(kGpt2, "In a café in Zürich, the old man said:", 32);
}

TEST(PublishedModelTest, TenStepsFromGpt2) {
  const std::string folder =
      ExpectSameTraining({.model = kGpt2,
                          .without_dropout = "gpt2: {resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0}",
                          .layout = "tp: 2",
                          .learning_rate = "3e-5",
                          .batch_size = 1});
  std::filesystem::remove_all(folder);  // It holds 2 GB.
}

}  // namespace
}  // namespace lockstep
