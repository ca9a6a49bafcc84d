// Training in 16 and 8 bits against the fp64 reference, tensor by tensor. It runs on the CPU's
// kernels, and on CUDA's under the emulator.

#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/parity/harness.h"

namespace lockstep {
namespace {

struct Case {
  const char* name;
  const char* model;
  const char* more = "{}";
};

// Rounding can flip a token's choice of experts, which changes their gradients by a whole token's
// share. Here each token takes all of them, so that the result is continuous.
const auto kCases = std::to_array<Case>({
    {"Llama", kLlama,
     "model: {llama: {head_dim: 8, num_attention_heads: 8, num_key_value_heads: 4}}"},
    {"Gpt2", kGpt2},
    {"Bert", kBert},
    {"Experts", kExperts, "model: {llama: {intermediate_size: 16, num_experts_per_tok: 4}}"},
});

// After one step the momentum is the gradient.
v1::JobSpec OneStep(const Case& given, const std::string& precision, const std::string& layout) {
  return SmallJob(given.model,
                  {given.more, layout,
                   "training: {steps: 1, micro_batch_size: 2, precision: " + precision + "}",
                   precision == "fp16" ? "training: {loss_scale: {initial: 256}}" : "{}",
                   "optimizer: {name: sgd, momentum: 0.9, weight_decay: 0, clip_grad_norm: 0}"});
}

// The largest of the tensors' relative errors, each of which must be within `tolerance`.
double GradientError(const v1::JobSpec& job, const NamedState& expected, double tolerance) {
  SCOPED_TRACE(job.parallelism().ShortDebugString());
  const NamedState state = Train(job).final;
  const auto size = [](const at::Tensor& x) { return x.square().mean().sqrt().item<double>(); };
  double worst = 0;
  for (const auto& [name, gradient] : expected) {
    // A bias of the keys moves all scores alike, so its gradient is zero but for rounding.
    const at::Tensor& scale = name.ends_with("key.bias")
                                  ? expected.at(name.substr(0, name.size() - 4) + "weight")
                                  : gradient;
    const double error = size(state.at("optimizer/momentum/" + name) - gradient) / size(scale);
    EXPECT_LT(error, tolerance) << name;
    worst = std::max(worst, error);
  }
  return worst;
}

std::vector<std::string> LayoutsFor(const Case& given) {
  std::vector<std::string> layouts = {
      "{}", "parallelism: {tp: 2, pp: 2, schedule: zb-h1, sequence_parallel: true}",
      "{parallelism: {tp: 2, dp: 2, zero_stage: 1}, training: {recompute: true}}"};
  if (given.model == kExperts) layouts.emplace_back("parallelism: {dp: 2, ep: 2, pp: 2}");
  if (given.model == kLlama) layouts.emplace_back("parallelism: {pp: 2, sequence_slices: [8, 4]}");
  return layouts;
}

class Precisions : public ::testing::TestWithParam<Case> {};

INSTANTIATE_TEST_SUITE_P(, Precisions, ::testing::ValuesIn(kCases),
                         [](const auto& info) { return info.param.name; });

// Eight times the relative error of one rounding, for the dozens that a gradient has been through.
TEST_P(Precisions, EachGradientIsWithinAFewRoundings) {
  for (const auto& [precision, rounding] : {std::pair("bf16", 0x1p-8), {"fp16", 0x1p-11}}) {
    SCOPED_TRACE(precision);
    const NamedState expected = ReferenceGradients(OneStep(GetParam(), precision, "{}"));
    for (const std::string& layout : LayoutsFor(GetParam())) {
      GradientError(OneStep(GetParam(), precision, layout), expected, 8 * rounding);
    }
  }
}

TEST(Fp8, EachGradientIsWithinItsCoarserRounding) {
  for (const Case& given : std::span(kCases).first(3)) {
    SCOPED_TRACE(given.name);
    const NamedState expected = ReferenceGradients(OneStep(given, "fp8", "{}"));
    for (const std::string& layout : LayoutsFor(given)) {
      // Three roundings of e5m2. The lower bound shows that the products are not in bf16.
      EXPECT_GT(GradientError(OneStep(given, "fp8", layout), expected, 3 * 0x1p-3), 0.05);
    }
  }
}

// A cast that outlived its step would train on the first step's weights, or on those before a load.
TEST(Fp8, LearnsAsBf16DoesAndResumesExactly) {
  const auto job = [](const std::string& precision, int steps) {
    return SmallJob(
        kLlama,
        {absl::StrCat("training: {micro_batch_size: 6, steps: ", steps, ", precision: ", precision,
                      "}"),
         "{parallelism: {dp: 2, zero_stage: 1}, checkpoint: {directory: " + FreshPath() + "}}"});
  };
  const TrainingRun whole = Train(job("fp8", 8));
  const TrainingRun coarse = Train(job("bf16", 8));
  const double learned = coarse.steps.front().loss() - coarse.steps.back().loss();
  EXPECT_NEAR(whole.steps.back().loss(), coarse.steps.back().loss(), 0.05 * learned);
  ExpectSameState(Train(job("fp8", 8), {.checkpoint = Train(job("fp8", 4)).checkpoint}).final,
                  whole.final);
}

TEST(Fp8, IsRefusedForExperts) {
  EXPECT_THAT([] { SmallJob(kExperts, {"training: {precision: fp8}"}); },
              ::testing::ThrowsMessage<std::runtime_error>(
                  ::testing::HasSubstr("training.precision: experts cannot")));
}

}  // namespace
}  // namespace lockstep
