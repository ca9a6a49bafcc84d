#include "worker/generate/sampler.h"

#include <cmath>
#include <vector>

#include "gtest/gtest.h"

namespace lockstep {
namespace {

// `shares` are relative, for tokens with the probabilities 0.1, 0.4, 0.2 and 0.3.
void ExpectShares(const Sampling& sampling, const std::vector<double>& shares) {
  constexpr int kDraws = 20000;
  std::vector<float> logits;
  for (const float probability : {0.1F, 0.4F, 0.2F, 0.3F})
    logits.push_back(500 + std::log(probability));
  std::vector<double> counts(logits.size());
  for (int i = 0; i < kDraws; ++i) ++counts.at(SampleToken(logits, sampling, i).value());
  const double total = shares[0] + shares[1] + shares[2] + shares[3];
  for (size_t id = 0; id < shares.size(); ++id) {
    EXPECT_NEAR(counts[id] / kDraws, shares[id] / total, shares[id] == 0 ? 0 : 0.015)
        << "token " << id;
  }
}

TEST(SamplerTest, TemperatureSharpensTheDistribution) {
  ExpectShares({.temperature = 1}, {1, 4, 2, 3});
  ExpectShares({.temperature = 0.5}, {1, 16, 4, 9});
  ExpectShares({.temperature = 1e-300}, {0, 1, 0, 0});
  ExpectShares({.temperature = 0}, {0, 1, 0, 0});
}

TEST(SamplerTest, TopKAndThenTopPKeepTheLikeliest) {
  ExpectShares({.temperature = 1, .top_k = 3}, {0, 4, 2, 3});
  ExpectShares({.temperature = 1, .top_k = 99, .top_p = 0.75}, {0, 4, 2, 3});
  ExpectShares({.temperature = 1, .top_k = 3, .top_p = 0.75}, {0, 4, 0, 3});
  ExpectShares({.temperature = 1, .top_p = 0}, {0, 1, 0, 0});
}

TEST(SamplerTest, RefusesLogitsThatAreNotFinite) {
  EXPECT_FALSE(SampleToken(std::vector<float>{1, NAN}, {}, 0).ok());
}

}  // namespace
}  // namespace lockstep
