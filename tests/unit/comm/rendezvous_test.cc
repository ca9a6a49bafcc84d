// How joining ends when it cannot succeed, and what a rank is seen to wait for.
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "gmock/gmock.h"
#include "worker/comm/fabric.h"
#include "worker/comm/timeline.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr const char* kHost = "127.0.0.1";

TEST(Rendezvous, AddressWhereNothingAnswersIsNamedWithItsFlag) {
  const std::unique_ptr<Backend> backend = NewCpuBackend(kHost);
  Address vacated = {kHost, 0};
  const int listener = ListenOn(vacated);
  shutdown(listener, SHUT_RDWR);
  Fabric fabric(*backend, Mesh::Create({.dp = 2}).value(), 1, "key");
  EXPECT_THAT([&] { fabric.Join(kHost, vacated.port); },
              ThrowsMessage<UnreachableError>(AllOf(HasSubstr("rank 0 at " + vacated.ToString()),
                                                    HasSubstr("--advertise-address"))));
  close(listener);
}

TEST(Timeline, TellsWaitingFromWork) {
  const auto pause = std::chrono::milliseconds(20);
  const auto start = std::chrono::steady_clock::now();
  Timeline timeline(c10::kCPU);
  EXPECT_FALSE(timeline.Now());
  timeline.BeginStep(7, "reading");
  timeline.Begin("forward");
  std::this_thread::sleep_for(pause);
  timeline.Waiting("all-reduce", [&] {
    EXPECT_THAT(*timeline.Now(), testing::FieldsAre(7, "all-reduce", true, testing::Gt(start)));
    std::this_thread::sleep_for(pause);
  });
  EXPECT_THAT(*timeline.Now(), testing::FieldsAre(7, "forward", false, testing::Gt(start + pause)));
  timeline.BeginStep(8, "reading");

  const std::chrono::duration<double> all = std::chrono::steady_clock::now() - start;
  EXPECT_THAT(timeline.TakeBusySeconds(7),
              AllOf(testing::Ge(0.02), testing::Le(all.count() - 0.02)));
  EXPECT_EQ(timeline.TakeBusySeconds(7), 0);
}

}  // namespace
}  // namespace lockstep
