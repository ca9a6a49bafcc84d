// What every Communicator promises, on shared memory and on Gloo; then what shared memory adds.

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <barrier>
#include <csignal>
#include <deque>
#include <filesystem>
#include <fstream>
#include <latch>
#include <random>
#include <thread>

#include "ATen/ops/cat.h"
#include "ATen/ops/empty.h"
#include "ATen/ops/full.h"
#include "ATen/ops/zeros.h"
#include "gmock/gmock.h"
#include "tests/support/folder.h"
#include "tests/support/ranks.h"
#include "worker/comm/shared/group.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Several times what a ring holds, and no multiple of anything.
constexpr int64_t kLarge = 700'001;

// Small whole numbers, whose sums are exact in every dtype.
at::Tensor Numbers(int64_t count, int seed, at::ScalarType dtype = at::kFloat) {
  const at::Tensor numbers = at::empty({count}, at::kInt);
  std::minstd_rand random(seed + 1);
  std::generate_n(numbers.data_ptr<int>(), count, [&] { return random() % 16; });
  return numbers.to(dtype);
}

class Transports : public ::testing::TestWithParam<CpuTransport> {
 protected:
  static void Run(const Layout& layout, const std::function<void(Fabric&)>& body) {
    RunRanks(layout, body, {.transport = GetParam(), .nccl_rules = false});
  }
};

INSTANTIATE_TEST_SUITE_P(, Transports, ::testing::Values(CpuTransport::kAuto, CpuTransport::kGloo),
                         [](const auto& info) {
                           return info.param == CpuTransport::kGloo ? "Gloo" : "SharedMemory";
                         });

void CheckCollectives(Communicator& group, int64_t count, at::ScalarType dtype) {
  SCOPED_TRACE(::testing::Message() << group.size() << " ranks, " << count << " " << dtype);
  const int size = group.size();
  const at::Tensor all = Numbers(size * size * count, 0, dtype).view({size, size, count});
  const at::Tensor mine = all[group.rank()];
  const at::Tensor sum = all.sum(0, false, dtype);

  // All are in flight at once, and are awaited in another order.
  const at::Tensor reduced = mine.clone();
  const at::Tensor scattered = mine.clone();
  const at::Tensor part = mine.new_empty({count});
  const at::Tensor gathered = mine.new_zeros({size, count});
  const at::Tensor broadcast = mine.clone();
  gathered[group.rank()].copy_(mine[0]);
  std::vector<Pending> pending;
  pending.push_back(group.AllReduce(reduced));
  pending.push_back(group.ReduceScatter(scattered[group.rank()], scattered));
  pending.push_back(group.ReduceScatter(part, mine.clone()));
  pending.push_back(group.AllGather(gathered, gathered[group.rank()]));
  pending.push_back(group.Broadcast(broadcast, size - 1));
  for (; !pending.empty(); pending.pop_back()) pending.back().Wait();

  EXPECT_TRUE(reduced.equal(sum));
  EXPECT_TRUE(scattered[group.rank()].equal(sum[group.rank()]));
  EXPECT_TRUE(part.equal(sum[group.rank()]));
  EXPECT_TRUE(gathered.equal(all.select(1, 0)));
  EXPECT_TRUE(broadcast.equal(all[size - 1]));
}

TEST_P(Transports, CollectivesOfAnySizeAndDtype) {
  for (const int size : {2, 3, 5}) {
    Run({.dp = size}, [&](Fabric& fabric) {
      Communicator& group = fabric.Group(Axis::kData);
      EXPECT_EQ(fabric.backend().Describe().transport,
                GetParam() == CpuTransport::kGloo ? "gloo" : "shared-memory");
      for (const at::ScalarType dtype :
           {at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt, at::kByte}) {
        CheckCollectives(group, 1, dtype);
        CheckCollectives(group, 4099, dtype);
      }
      if (size < 5) CheckCollectives(group, kLarge / size, at::kFloat);
    });
  }
}

TEST_P(Transports, AllToAllWithUnevenAndEmptyParts) {
  Run({.dp = 3}, [](Fabric& fabric) {
    const auto part = [](int from, int to) {
      const int64_t rows = (from + 2 * to + 1) % 3 * 50'001;
      return Numbers(3 * rows, 3 * from + to).view({rows, 3});
    };
    std::vector<at::Tensor> given;
    std::vector<at::Tensor> taken;
    Shape given_rows;
    Shape taken_rows;
    for (int peer = 0; peer < 3; ++peer) {
      given_rows.push_back(given.emplace_back(part(fabric.rank(), peer)).size(0));
      taken_rows.push_back(taken.emplace_back(part(peer, fabric.rank())).size(0));
    }
    const at::Tensor output = at::cat(taken).fill_(-1);
    fabric.Group(Axis::kData).AllToAll(output, at::cat(given), taken_rows, given_rows).Wait();
    EXPECT_TRUE(output.equal(at::cat(taken)));
  });
}

TEST_P(Transports, SendsAnyDtypeShapeAndStrides) {
  Run({.pp = 2}, [](Fabric& fabric) {
    Communicator& group = fabric.Group(Axis::kPipeline);
    for (const at::ScalarType dtype : {at::kBool, at::kChar, at::kShort, at::kLong, at::kHalf,
                                       at::kBFloat16, at::kDouble, at::kComplexFloat}) {
      const at::Tensor cube = Noise({3, 4, 5}, 0).mul(9).relu().to(dtype);
      for (const at::Tensor& sent :
           {cube, cube.permute({2, 0, 1}), cube.slice(1, 1, 4, 2), cube[1][2][3],
            cube[0][0].expand({2, 5}), cube.slice(0, 0, 0), cube.conj()}) {
        if (group.rank() == 0) {
          group.Send(sent, 1).Wait();
          continue;
        }
        Shape doubled = sent.sizes().vec();
        doubled.push_back(2);
        const at::Tensor strided = cube.new_zeros(doubled).select(-1, 1);
        group.Recv(strided, 0).Wait();
        EXPECT_TRUE(strided.equal(sent)) << dtype << sent.sizes();
      }
    }
  });
}

TEST_P(Transports, OperationsFinishWhileAPeerIsBusyElsewhere) {
  std::latch finished(1);
  Run({.dp = 3}, [&](Fabric& fabric) {
    Communicator& group = fabric.Group(Axis::kData);
    const at::Tensor sum = at::full({kLarge}, 1.0);
    const at::Tensor received = at::empty({kLarge});
    Pending summing = group.AllReduce(sum);
    Pending sending = group.Send(Numbers(kLarge, group.rank()), (group.rank() + 1) % 3);
    Pending receiving = group.Recv(received, (group.rank() + 2) % 3);
    if (group.rank() != 0) finished.wait();
    summing.Wait();
    sending.Wait();
    receiving.Wait();
    if (group.rank() == 0) finished.count_down();
    EXPECT_TRUE(sum.eq(3).all().item<bool>());
    EXPECT_TRUE(received.equal(Numbers(kLarge, (group.rank() + 2) % 3)));
  });
}

TEST_P(Transports, AbortEndsAWaitForAPeerThatNeverComes) {
  std::latch joined(3);
  std::latch over(1);
  Run({.dp = 3}, [&](Fabric& fabric) {
    joined.arrive_and_wait();  // Rank 0's abort would also end the others' rendezvous.
    if (fabric.rank() != 0) {
      over.wait();
      return;
    }
    EXPECT_TRUE(fabric.Healthy());
    Pending sum = fabric.Group(Axis::kData).AllReduce(at::full({4}, 1.0));
    const std::jthread aborter([&] { fabric.Abort(); });
    EXPECT_THROW(sum.Wait(), CommunicationError);
    EXPECT_THROW(fabric.Group(Axis::kData).AllReduce(at::full({4}, 1.0)).Wait(),
                 CommunicationError);
    EXPECT_FALSE(fabric.Healthy());
    over.count_down();
  });
}

TEST(SharedMemory, SumsInTheOrderOfTheRanksAndRoundsOnce) {
  const auto body = [](Fabric& fabric) {
    for (const int64_t count : {101, 30'001}) {  // In one round, and in two.
      for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
        const at::Tensor terms = Noise({4, count}, 1).to(dtype);
        const at::Tensor wide = terms.to(at::kFloat);
        const at::Tensor sum = terms[fabric.rank()].clone();
        fabric.Group(Axis::kData).AllReduce(sum).Wait();
        EXPECT_TRUE(sum.equal(wide[0].add(wide[1]).add(wide[2]).add(wide[3]).to(dtype)));
      }
    }
  };
  RunRanks({.dp = 4}, body, {.nccl_rules = false});
}

TEST(SharedMemory, ManyRanksKeepToARandomProgram) {
  constexpr int kRanks = 8;
  const auto body = [](Fabric& fabric) {
    std::minstd_rand random(1);  // The same on every rank.
    std::deque<std::tuple<Pending, at::Tensor, int>> flying;
    for (int i = 0; i < 300 || !flying.empty(); ++i) {
      if (i < 300) {
        Communicator& group = fabric.Group(random() % 2 ? Axis::kTensor : Axis::kWorld);
        const int64_t count = 1 + random() % (int64_t{1} << random() % 18);
        const at::Tensor tensor = at::full({count}, i, at::kInt);
        const int shift = random() % group.size();
        if (shift > 0) {
          const at::Tensor buffer = at::zeros({count}, at::kInt);
          flying.emplace_back(group.Send(tensor, (group.rank() + shift) % group.size()), tensor, i);
          flying.emplace_back(
              group.Recv(buffer, (group.rank() + group.size() - shift) % group.size()), buffer, i);
        } else {
          flying.emplace_back(group.AllReduce(tensor), tensor, i * group.size());
        }
      }
      for (const size_t keep = random() % 6; flying.size() > keep; flying.pop_front()) {
        auto& [pending, tensor, expected] = flying.front();
        pending.Wait();
        ASSERT_TRUE(tensor.eq(expected).all().item<bool>());
      }
    }
  };
  RunRanks({.tp = 2, .dp = kRanks / 2}, body, {.nccl_rules = false});
}

TEST(SharedMemory, RanksInUnlikeOperationsGetAnError) {
  const auto body = [](Fabric& fabric) {
    fabric.Group(Axis::kData).AllReduce(at::zeros({3 + fabric.rank()})).Wait();
  };
  EXPECT_THAT([&] { RunRanks({.dp = 2}, body, {.nccl_rules = false}); },
              ThrowsMessage<CommunicationError>(HasSubstr("all-reduce of Float were due")));
}

// Two ranks meet through files, so that they may be processes.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectPair(
    const std::string& folder, int rank, const std::string& place = "",
    std::chrono::milliseconds timeout = std::chrono::minutes(2)) {
  int round = 0;
  const auto exchange = [&](const std::string& mine) {
    const std::string stem = folder + "/" + std::to_string(round++) + "-";
    const std::string own = stem + std::to_string(rank);
    std::ofstream(own + ".new") << mine;
    std::filesystem::rename(own + ".new", own);
    std::vector<std::string> texts(2);
    for (int peer = 0; peer < 2; ++peer) {
      const std::string path = stem + std::to_string(peer);
      while (!std::filesystem::exists(path)) usleep(1000);
      std::ifstream file(path);
      std::getline(file, texts[peer], '\0');
    }
    return texts;
  };
  return ConnectSharedMemory(exchange, rank, 2, place, timeout);
}

int MappedSegments() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    count += line.ends_with("/memfd:lockstep-group (deleted)") ? 1 : 0;
  }
  return count;
}

TEST(SharedMemory, NoticesAKilledPeerAndLeavesNothing) {
  const std::string folder = NewFolder();
  const at::Tensor word = at::full({1}, 7.0);
  const pid_t child = fork();
  if (child == 0) {
    const std::unique_ptr<Communicator> group = ConnectPair(folder, 0).value();
    group->Send(word, 1).Wait();
    raise(SIGKILL);
  }
  {
    const std::unique_ptr<Communicator> group = ConnectPair(folder, 1).value();
    ASSERT_EQ(waitpid(child, nullptr, 0), child);
    EXPECT_EQ(MappedSegments(), 1);
    const at::Tensor last_word = at::zeros({1});
    group->Recv(last_word, 0).Wait();
    EXPECT_TRUE(last_word.equal(word));
    EXPECT_THAT([&] { group->AllReduce(word).Wait(); },
                ThrowsMessage<CommunicationError>(HasSubstr("rank 0 of the group has died")));
  }
  EXPECT_EQ(MappedSegments(), 0);
}

TEST(SharedMemory, GivesUpOnASilentPeerWhichThenLearnsOfIt) {
  const std::string folder = NewFolder();
  std::unique_ptr<Communicator> silent;
  std::jthread connecting([&] { silent = ConnectPair(folder, 1).value(); });
  const auto group = ConnectPair(folder, 0, "", std::chrono::milliseconds(50)).value();
  connecting.join();
  EXPECT_THAT([&] { group->Recv(at::empty({1}), 1).Wait(); },
              ThrowsMessage<CommunicationError>(
                  HasSubstr("rank 1 of the group has not answered for 0.05 s")));
  EXPECT_THAT([&] { silent->Send(at::zeros({kLarge}), 0).Wait(); },
              ThrowsMessage<CommunicationError>(HasSubstr("rank 0 of the group has left")));
}

TEST(SharedMemory, IsNotForRanksInAnotherNetworkNamespace) {
  const std::string folder = NewFolder();
  const auto in_new_namespace = [](const std::function<bool()>& body) {
    const pid_t child = fork();
    if (child == 0) _exit(unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0 && body() ? 0 : 1);
    return child;
  };
  const auto succeeded = [](pid_t child) {
    int status = 0;
    return waitpid(child, &status, 0) == child && status == 0;
  };
  if (!succeeded(in_new_namespace([] { return true; }))) {
    GTEST_SKIP() << "this user cannot make namespaces";
  }
  // Two children, which differ in nothing else.
  const pid_t one = in_new_namespace([&] { return IsNotFound(ConnectPair(folder, 0).status()); });
  const pid_t two = in_new_namespace([&] { return IsNotFound(ConnectPair(folder, 1).status()); });
  EXPECT_TRUE(succeeded(one));
  EXPECT_TRUE(succeeded(two));
}

TEST(SharedMemory, GivesWayToGlooInGroupsThatSpanAddresses) {
  const auto on_two_hosts = [](std::unique_ptr<Backend> /*backend*/, int rank) {
    return NewCpuBackend(rank < 2 ? "127.0.0.1" : "127.0.0.2");
  };
  std::barrier all(4);
  const auto body = [&](Fabric& fabric) {
    CheckCollectives(fabric.Group(Axis::kTensor), 5, at::kFloat);
    CheckCollectives(fabric.Group(Axis::kData), 5, at::kFloat);
    all.arrive_and_wait();
    EXPECT_EQ(MappedSegments(), 4);  // Each rank's tensor-parallel group.
  };
  RunRanks({.tp = 2, .dp = 2}, body, {.nccl_rules = false, .adapt = on_two_hosts});
}

}  // namespace
}  // namespace lockstep
