// The gRPC service for users. It checks the caller's role and a job's paths, and leaves the rest to
// the runtime.
#pragma once

#include <memory>

#include "common/access/credentials.h"
#include "common/access/path_policy.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace lockstep {

class Runtime;

// The arguments must outlive the result.
std::unique_ptr<grpc::Service> NewUserService(Runtime& runtime,
                                              const ServerCredentials& credentials,
                                              const PathPolicy& paths);

}  // namespace lockstep
