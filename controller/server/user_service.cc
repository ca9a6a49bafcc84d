#include "controller/server/user_service.h"

#include <utility>

#include "common/base/status_macros.h"
#include "common/job/prepare.h"
#include "common/rpc/transport.h"
#include "controller/monitor/tensorboard.h"
#include "controller/server/runtime.h"
#include "lockstep/v1/controller.grpc.pb.h"

namespace lockstep {
namespace {

class UserService final : public v1::ControllerService::Service {
 public:
  UserService(Runtime& runtime, const ServerCredentials& credentials, const PathPolicy& paths,
              const HubSettings& hub)
      : runtime_(runtime), credentials_(credentials), paths_(paths), hub_(hub) {}

  grpc::Status SubmitJob(grpc::ServerContext* context, const v1::SubmitJobRequest* request,
                         v1::Job* job) override {
    return Answer(*context, Role::kAdmin, *job, [&] { return Submit(*request); });
  }

  grpc::Status GetJob(grpc::ServerContext* context, const v1::GetJobRequest* request,
                      v1::Job* job) override {
    return Answer(*context, Role::kReader, *job, [&] { return runtime_.GetJob(request->id()); });
  }

  grpc::Status ListJobs(grpc::ServerContext* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Answer(*context, Role::kReader, *response, [&] { return runtime_.ListJobs(*request); });
  }

  grpc::Status WatchJob(grpc::ServerContext* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::Job>* writer) override {
    const absl::Status allowed = AuthorizeCall(credentials_, *context, Role::kReader);
    if (!allowed.ok()) return ToGrpc(allowed);
    return ToGrpc(runtime_.WatchJob(
        *request, [writer](const v1::Job& job) { return writer->Write(job); },
        [context] { return context->IsCancelled(); }));
  }

  grpc::Status CancelJob(grpc::ServerContext* context, const v1::CancelJobRequest* request,
                         v1::Job* job) override {
    const auto verb = request->force() ? event::Command::kForceCancel : event::Command::kCancel;
    return Steer(*context, {request->id(), verb}, *job);
  }

  grpc::Status PauseJob(grpc::ServerContext* context, const v1::PauseJobRequest* request,
                        v1::Job* job) override {
    return Steer(*context, {request->id(), event::Command::kPause}, *job);
  }

  grpc::Status ResumeJob(grpc::ServerContext* context, const v1::ResumeJobRequest* request,
                         v1::Job* job) override {
    return Steer(*context, {request->id(), event::Command::kResume}, *job);
  }

  grpc::Status SaveCheckpoint(grpc::ServerContext* context,
                              const v1::SaveCheckpointRequest* request, v1::Job* job) override {
    return Steer(*context, {request->id(), event::Command::kSave}, *job);
  }

  grpc::Status ListWorkers(grpc::ServerContext* context, const v1::ListWorkersRequest* request,
                           v1::ListWorkersResponse* response) override {
    return Answer(*context, Role::kReader, *response,
                  [&] { return runtime_.ListWorkers(*request); });
  }

  grpc::Status ListMetrics(grpc::ServerContext* context, const v1::ListMetricsRequest* request,
                           v1::ListMetricsResponse* response) override {
    return Answer(*context, Role::kReader, *response,
                  [&] { return runtime_.ListMetrics(*request); });
  }

 private:
  template <typename Message, typename Work>
  grpc::Status Answer(const grpc::ServerContext& context, Role role, Message& response,
                      const Work& work) {
    const absl::Status allowed = AuthorizeCall(credentials_, context, role);
    if (!allowed.ok()) return ToGrpc(allowed);
    absl::StatusOr<Message> result = work();
    if (!result.ok()) return ToGrpc(result.status());
    response = *std::move(result);
    return grpc::Status::OK;
  }

  grpc::Status Steer(const grpc::ServerContext& context, const event::Command& command,
                     v1::Job& job) {
    return Answer(context, Role::kAdmin, job, [&] { return runtime_.Command(command); });
  }

  absl::StatusOr<v1::Job> Submit(v1::SubmitJobRequest request) {
    // First, because completing a job reads files that it names.
    RETURN_IF_ERROR(CheckJobPaths(request.spec(), paths_));
    RETURN_IF_ERROR(PrepareJob(*request.mutable_spec(), hub_));
    RETURN_IF_ERROR(CheckTensorboardDirectory(request.spec()));
    return runtime_.SubmitJob(request);
  }

  Runtime& runtime_;
  const ServerCredentials& credentials_;
  const PathPolicy& paths_;
  const HubSettings& hub_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewUserService(Runtime& runtime,
                                              const ServerCredentials& credentials,
                                              const PathPolicy& paths, const HubSettings& hub) {
  return std::make_unique<UserService>(runtime, credentials, paths, hub);
}

}  // namespace lockstep
