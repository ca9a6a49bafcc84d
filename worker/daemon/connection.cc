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

// One stream, until it breaks. It fails at once if there is no connection, and so tells why.
absl::Status Join(v1::WorkerService::Stub& stub, Agent& agent, const std::stop_token& stop,
                  const std::function<void()>& on_joined) {
  grpc::ClientContext context;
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

absl::Status StayConnected(const Address& controller, const ClientCredentials& credentials,
                           Agent& agent, const std::stop_token& stop) {
  const auto say = [&](std::string_view what) {
    agent.Say(absl::StrCat(what, " the controller at ", controller.ToString()), /*is_error=*/false);
  };
  v1::WorkerService::Stub stub(NewChannel(controller, credentials));
  say("waiting for");
  for (std::string last_obstacle;;) {
    bool joined = false;
    const absl::Status status = Join(stub, agent, stop, [&] {
      joined = true;
      say("joined");
    });
    agent.OnDisconnected();
    if (stop.stop_requested()) return absl::OkStatus();
    if (absl::IsFailedPrecondition(status) || absl::IsUnimplemented(status) ||
        absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status)) {
      return absl::FailedPreconditionError(absl::StrCat(
          "--controller: ", controller.ToString(), " refuses this worker: ", status.ToString()));
    }
    if (joined) say("lost, and waiting for,");
    // These may pass, as when a certificate is renewed, so the worker stays.
    const std::string_view obstacle =
        absl::IsResourceExhausted(status) ? status.message() : TlsAdvice(status, credentials);
    if (!joined && !obstacle.empty() && std::exchange(last_obstacle, obstacle) != obstacle) {
      agent.Say(
          absl::StrCat("cannot join the controller at ", controller.ToString(), ": ", obstacle),
          /*is_error=*/true);
    }
    absl::SleepFor(kRejoinDelay);
  }
}

}  // namespace lockstep
