// The gRPC service for workers: one stream each.
#pragma once

#include <memory>

#include "common/access/credentials.h"

namespace grpc {
class Service;
}  // namespace grpc

namespace lockstep {

class Runtime;

// The arguments must outlive the result.
std::unique_ptr<grpc::Service> NewWorkerService(Runtime& runtime,
                                                const ServerCredentials& credentials);

}  // namespace lockstep
