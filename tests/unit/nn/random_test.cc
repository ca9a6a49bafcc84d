#include "worker/nn/random.h"

#include <set>
#include <stdexcept>

#include "gtest/gtest.h"

namespace lockstep {
namespace {

RandomStreams StreamsOf(int rank, uint64_t position = 0) {
  return {/*seed=*/5, Mesh::Create({.tp = 2, .dp = 2, .pp = 2}).value(), rank, position};
}

TEST(RandomStreams, OneIsEqualAcrossATensorGroupAndOneDiffersOnEachRank) {
  std::set<uint64_t> shared;
  std::set<uint64_t> own;
  for (int rank = 0; rank < 8; ++rank) {
    EXPECT_EQ(StreamsOf(rank).NextSeed(kSharedStream), StreamsOf(rank ^ 1).NextSeed(kSharedStream));
    shared.insert(StreamsOf(rank).NextSeed(kSharedStream));
    own.insert(StreamsOf(rank).NextSeed(kRankStream));
  }
  EXPECT_EQ(shared.size(), 4U);
  EXPECT_EQ(own.size(), 8U);
}

TEST(RandomStreams, DrawingForkingAndAddingDisturbNoOtherStream) {
  RandomStreams busy = StreamsOf(0);
  busy.Add("mine", 1);
  std::set<uint64_t> seeds = {busy.NextSeed(kRankStream), busy.NextSeed(kRankStream),
                              busy.NextSeed("mine"), busy.Fork(1).NextSeed(kSharedStream),
                              busy.Fork(2).NextSeed(kSharedStream)};
  const uint64_t undisturbed = StreamsOf(0).NextSeed(kSharedStream);
  EXPECT_EQ(busy.NextSeed(kSharedStream), undisturbed);
  seeds.insert(undisturbed);
  EXPECT_EQ(seeds.size(), 6U);
}

TEST(RandomStreams, SavedStatesReplay) {
  RandomStreams streams = StreamsOf(3);
  streams.NextSeed(kRankStream);
  const RandomStreams::States saved = streams.states();
  EXPECT_EQ(streams.NextSeed(kRankStream), RandomStreams(saved).NextSeed(kRankStream));
}

TEST(RandomStreams, SplitsAreAFunctionOfTheirNumber) {
  RandomStreams streams = StreamsOf(3);
  const RandomStreams first = streams.Split();
  EXPECT_EQ(streams.states(), StreamsOf(3, /*position=*/1).states());
  EXPECT_NE(streams.Split().states(), first.states());
}

TEST(RandomStreams, NamesAreChecked) {
  EXPECT_THROW(StreamsOf(0).NextSeed("unknown"), std::invalid_argument);
  EXPECT_THROW(StreamsOf(0).Add("rank", 0), std::invalid_argument);
}

}  // namespace
}  // namespace lockstep
