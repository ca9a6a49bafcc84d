#include "worker/daemon/connection.h"

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/rpc/transport.h"
#include "grpcpp/channel.h"
#include "lockstep/v1/worker.grpc.pb.h"

namespace lockstep {
namespace {

constexpr absl::Duration kRejoinDelay = absl::Milliseconds(100);

// One stream, from waiting for the controller until it breaks.
absl::Status Join(v1::WorkerService::Stub& stub, Agent& agent, const std::stop_token& stop,
                  const std::function<void()>& on_joined) {
  grpc::ClientContext context;
  context.set_wait_for_ready(true);
  const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
  const auto stream = stub.Join(&context);
  {
    const std::jthread writer([&](const std::stop_token& stop_writing) {
      while (stream->Write(agent.Report()) && agent.AwaitNews(stop_writing)) {
      }
    });
    v1::Assignment assignment;
    for (bool first = true; stream->Read(&assignment); first = false) {
      if (first) on_joined();
      agent.OnAssignment(std::exchange(assignment, {}));
    }
  }
  return FromGrpc(stream->Finish());
}

}  // namespace

absl::Status StayConnected(const Address& controller, Agent& agent, const std::stop_token& stop) {
  const auto say = [&](std::string_view what) {
    agent.Say(absl::StrCat(what, " the controller at ", controller.ToString()));
  };
  v1::WorkerService::Stub stub(NewChannel(controller));
  say("waiting for");
  while (true) {
    bool joined = false;
    const absl::Status status = Join(stub, agent, stop, [&] {
      joined = true;
      say("joined");
    });
    agent.OnDisconnected();
    if (stop.stop_requested()) return absl::OkStatus();
    if (absl::IsFailedPrecondition(status) || absl::IsUnimplemented(status)) {
      return absl::FailedPreconditionError(absl::StrCat(
          "--controller: ", controller.ToString(), " refuses this worker: ", status.ToString()));
    }
    if (joined) say("lost, and waiting for,");
    absl::SleepFor(kRejoinDelay);
  }
}

}  // namespace lockstep
