#include "controller/server/server.h"

#include <array>
#include <chrono>
#include <utility>

#include "common/base/status_macros.h"
#include "common/rpc/transport.h"
#include "controller/server/user_service.h"
#include "controller/server/worker_service.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/server.h"

namespace lockstep {
namespace {

class GrpcServer final : public Server {
 public:
  GrpcServer(Address address, Runtime& runtime, ServerCredentials credentials, PathPolicy paths,
             HubSettings hub)
      : address_(std::move(address)),
        credentials_(std::move(credentials)),
        paths_(std::move(paths)),
        hub_(std::move(hub)),
        users_(NewUserService(runtime, credentials_, paths_, hub_)),
        workers_(NewWorkerService(runtime, credentials_)) {}

  // Streams never end by themselves, so they are cancelled at once.
  ~GrpcServer() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Listen() {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    const std::array<grpc::Service*, 2> services = {users_.get(), workers_.get()};
    ASSIGN_OR_RETURN(server_, StartServer(address_, services, credentials_));
    return absl::OkStatus();
  }

  const Address& address() const override { return address_; }

 private:
  Address address_;
  const ServerCredentials credentials_;
  const PathPolicy paths_;
  const HubSettings hub_;
  std::unique_ptr<grpc::Service> users_;
  std::unique_ptr<grpc::Service> workers_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const Address& address, Runtime& runtime,
                                                      const ServerCredentials& credentials,
                                                      const PathPolicy& paths,
                                                      const HubSettings& hub) {
  auto server = std::make_unique<GrpcServer>(address, runtime, credentials, paths, hub);
  RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace lockstep
