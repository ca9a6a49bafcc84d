// The gRPC service for users. It checks the caller's role and a job's paths, reads the config of a
// pretrained model, and leaves the rest to the runtime.
#pragma once

#include <memory>

#include "common/access/credentials.h"
#include "common/access/path_policy.h"
#include "common/hub/hub.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace lockstep {

class Runtime;

// The arguments must outlive the result.
std::unique_ptr<grpc::Service> NewUserService(Runtime& runtime,
                                              const ServerCredentials& credentials,
                                              const PathPolicy& paths, const HubSettings& hub);

}  // namespace lockstep
