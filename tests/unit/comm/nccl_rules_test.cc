// The mistakes that the parity tests would catch, most of which a CPU alone lets pass.

#include "ATen/ops/full.h"
#include "ATen/ops/zeros.h"
#include "gmock/gmock.h"
#include "tests/support/nccl_referee.h"
#include "tests/support/ranks.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

using Body = std::function<void(Fabric&)>;

void ExpectViolation(const Layout& layout, const std::string& message, const Body& body) {
  EXPECT_THAT([&] { RunRanks(layout, body); }, ThrowsMessage<NcclViolation>(HasSubstr(message)));
}

void ExpectOnlyNcclFails(const Layout& layout, const std::string& message, const Body& body) {
  EXPECT_NO_THROW(RunRanks(layout, body, {.nccl_rules = false}));
  ExpectViolation(layout, message, body);
}

TEST(NcclRules, MessagesMatchByOrderAlone) {
  ExpectOnlyNcclFails({.pp = 2}, "match by order alone", [](Fabric& fabric) {
    Communicator& group = fabric.Group(Axis::kPipeline);
    const at::Tensor ids = at::zeros({4}, at::kInt);
    const at::Tensor values = at::zeros({4});
    Pending first = group.rank() == 0 ? group.Send(ids, 1) : group.Recv(values, 0);
    Pending second = group.rank() == 0 ? group.Send(values, 1) : group.Recv(ids, 0);
    first.Wait();
    second.Wait();
  });
}

TEST(NcclRules, CollectivesMatchByOrderAlone) {
  ExpectViolation({.dp = 3}, "rank 2 is in a broadcast", [](Fabric& fabric) {
    Communicator& group = fabric.Group(Axis::kData);
    const at::Tensor tensor = at::zeros({4});
    (group.rank() < 2 ? group.AllReduce(tensor) : group.Broadcast(tensor, 0)).Wait();
  });
  ExpectViolation({.dp = 2}, "all-to-all", [](Fabric& fabric) {
    fabric.Group(Axis::kData).AllToAll(at::zeros({3}), at::zeros({3}), {1, 2}, {1, 2}).Wait();
  });
}

TEST(NcclRules, SendsBlock) {
  const auto swap = [](bool both_send_first) {
    return [=](Fabric& fabric) {
      Communicator& group = fabric.Group(Axis::kPipeline);
      const int peer = 1 - group.rank();
      const at::Tensor received = at::zeros({});
      Pending receiving;
      const bool sends_first = both_send_first || group.rank() == 0;
      if (!sends_first) receiving = group.Recv(received, peer);
      Pending sending = group.Send(at::full({}, 1.0 + group.rank()), peer);
      if (sends_first) receiving = group.Recv(received, peer);
      receiving.Wait();
      sending.Wait();
      EXPECT_EQ(received.item<float>(), 1 + peer);
    };
  };
  EXPECT_NO_THROW(RunRanks({.pp = 2}, swap(false)));
  ExpectOnlyNcclFails({.pp = 2}, "deadlock; rank 0 sends to rank 1", swap(true));
}

TEST(NcclRules, ASendNeedsItsReceive) {
  ExpectOnlyNcclFails({.pp = 2}, "rank 1 has finished", [](Fabric& fabric) {
    if (fabric.rank() == 0) fabric.Group(Axis::kPipeline).Send(at::zeros({1}), 1).Wait();
  });
}

TEST(NcclRules, CollectivesOfAllGroupsHaveOneOrder) {
  const auto reduce_in_both = [](bool crossed) {
    return [=](Fabric& fabric) {
      // No two ranks share both groups, so it takes all four to close the circle.
      const bool swapped = crossed && (fabric.rank() == 1 || fabric.rank() == 2);
      Pending first = fabric.Group(swapped ? Axis::kData : Axis::kTensor).AllReduce(at::zeros({1}));
      Pending second =
          fabric.Group(swapped ? Axis::kTensor : Axis::kData).AllReduce(at::zeros({1}));
      first.Wait();
      second.Wait();
    };
  };
  EXPECT_NO_THROW(RunRanks({.tp = 2, .dp = 2}, reduce_in_both(false)));
  ExpectOnlyNcclFails({.tp = 2, .dp = 2}, "deadlock", reduce_in_both(true));
}

TEST(NcclRules, AResultExistsOnlyAfterItsWait) {
  RunRanks({.dp = 2}, [](Fabric& fabric) {
    const at::Tensor sum = at::full({}, 1.0);
    Pending summing = fabric.Group(Axis::kData).AllReduce(sum);
    fabric.Group(Axis::kData).AllReduce(at::zeros({})).Wait();
    EXPECT_TRUE(sum.isnan().item<bool>());
    summing.Wait();
    EXPECT_EQ(sum.item<float>(), 2);
  });
}

TEST(NcclRules, ATensorInFlightIsLeftAlone) {
  ExpectOnlyNcclFails({.pp = 2}, "changed before the wait", [](Fabric& fabric) {
    Communicator& group = fabric.Group(Axis::kPipeline);
    const at::Tensor tensor = at::zeros({1});
    Pending moving = group.rank() == 0 ? group.Send(tensor, 1) : group.Recv(tensor, 0);
    if (group.rank() == 0) tensor.add_(1);
    moving.Wait();
  });
}

TEST(NcclRules, InPlaceMeansTheRanksOwnPart) {
  ExpectViolation({.dp = 2}, "overlaps", [](Fabric& fabric) {
    const at::Tensor whole = at::zeros({2, 3});
    fabric.Group(Axis::kData).AllGather(whole, whole[0]).Wait();
  });
}

}  // namespace
}  // namespace lockstep
