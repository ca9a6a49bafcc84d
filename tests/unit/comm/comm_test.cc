#include <thread>

#include "ATen/ops/arange.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/full.h"
#include "gmock/gmock.h"
#include "tests/support/ranks.h"
#include "worker/comm/exchange.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(Fabric, GroupsFollowTheMesh) {
  RunRanks({.tp = 2, .dp = 2, .pp = 2, .ep = 2}, [](Fabric& fabric) {
    for (const Axis axis :
         {Axis::kTensor, Axis::kData, Axis::kPipeline, Axis::kExpert, Axis::kExpertData}) {
      std::vector<std::string> expected;
      for (const int rank : fabric.mesh().Group(axis, fabric.rank()))
        expected.emplace_back(rank, 'x');
      EXPECT_EQ(AllGatherText(fabric.Group(axis), at::kCPU, std::string(fabric.rank(), 'x')),
                expected);
    }
  });
}

TEST(Fabric, ReportsATakenPortAndAbortsARendezvous) {
  const std::unique_ptr<Backend> backend = NewCpuBackend("127.0.0.1");
  const Mesh mesh = Mesh::Create({.dp = 2}).value();
  Fabric first(*backend, mesh, 0, "first");
  const int port = first.Listen("127.0.0.1", 0);
  EXPECT_THROW(Fabric(*backend, mesh, 0, "second").Listen("127.0.0.1", port), AddressInUseError);

  const std::jthread aborter([&] { first.Abort(); });
  EXPECT_THROW(first.Join("127.0.0.1", port), CommunicationError);
}

TEST(BroadcastKeyed, GivesEveryRankTheSourcesTensors) {
  RunRanks({.tp = 2, .dp = 2}, [](Fabric& fabric) {
    const int source = fabric.mesh().SourceRank(Axis::kTensor, fabric.rank());
    const KeyedTensors expected = {{"matrix", at::arange(6).add(source).view({2, 3}).t()},
                                   {"scalar", at::full({}, source, at::kLong)},
                                   {"empty", at::empty({0, 7}, at::kLong)}};
    const KeyedTensors result =
        BroadcastKeyed(fabric.Group(Axis::kTensor), at::kCPU, {"scalar", "empty", "matrix"},
                       fabric.rank() == source ? expected : KeyedTensors(), at::kLong);
    for (const auto& [key, tensor] : expected) EXPECT_TRUE(result.at(key).equal(tensor)) << key;
  });
}

TEST(BroadcastKeyed, AWrongDtypeOrKeyFailsOnEveryRank) {
  RunRanks({.tp = 4}, [](Fabric& fabric) {
    const auto broadcast = [&](const std::string& key) {
      BroadcastKeyed(fabric.Group(Axis::kTensor), at::kCPU, {key}, {{"a", Noise({2}, 0)}},
                     at::kLong);
    };
    EXPECT_THAT([&] { broadcast("a"); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("a is Double, not Long")));
    EXPECT_THAT([&] { broadcast("b"); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("has no b")));
  });
}

TEST(OnAnyRank, CombinesFlags) {
  RunRanks({.dp = 2}, [](Fabric& fabric) {
    EXPECT_THAT(OnAnyRank(fabric.Group(Axis::kWorld), at::kCPU, {fabric.rank() == 1, false, true}),
                ElementsAre(true, false, true));
  });
}

}  // namespace
}  // namespace lockstep
