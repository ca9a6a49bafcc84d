#include "controller/server/server.h"

#include <array>
#include <chrono>
#include <mutex>
#include <optional>
#include <utility>

#include "common/base/status_macros.h"
#include "common/rpc/transport.h"
#include "controller/server/runtime.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/server.h"
#include "lockstep/v1/controller.grpc.pb.h"
#include "lockstep/v1/worker.grpc.pb.h"

namespace lockstep {
namespace {

template <typename Message>
grpc::Status Answer(absl::StatusOr<Message> result, Message* response) {
  if (!result.ok()) return ToGrpc(result.status());
  *response = *std::move(result);
  return grpc::Status::OK;
}

class ControllerService final : public v1::ControllerService::Service {
 public:
  explicit ControllerService(Runtime& runtime) : runtime_(runtime) {}

  grpc::Status SubmitJob(grpc::ServerContext* /*context*/, const v1::SubmitJobRequest* request,
                         v1::Job* job) override {
    return Answer(runtime_.SubmitJob(*request), job);
  }

  grpc::Status GetJob(grpc::ServerContext* /*context*/, const v1::GetJobRequest* request,
                      v1::Job* job) override {
    return Answer(runtime_.GetJob(request->id()), job);
  }

  grpc::Status ListJobs(grpc::ServerContext* /*context*/, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Answer(runtime_.ListJobs(*request), response);
  }

  grpc::Status WatchJob(grpc::ServerContext* context, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::Job>* writer) override {
    return ToGrpc(runtime_.WatchJob(
        *request, [writer](const v1::Job& job) { return writer->Write(job); },
        [context] { return context->IsCancelled(); }));
  }

  grpc::Status CancelJob(grpc::ServerContext* /*context*/, const v1::CancelJobRequest* request,
                         v1::Job* job) override {
    const auto verb = request->force() ? event::Command::kForceCancel : event::Command::kCancel;
    return Answer(runtime_.Command({request->id(), verb}), job);
  }

  grpc::Status PauseJob(grpc::ServerContext* /*context*/, const v1::PauseJobRequest* request,
                        v1::Job* job) override {
    return Answer(runtime_.Command({request->id(), event::Command::kPause}), job);
  }

  grpc::Status ResumeJob(grpc::ServerContext* /*context*/, const v1::ResumeJobRequest* request,
                         v1::Job* job) override {
    return Answer(runtime_.Command({request->id(), event::Command::kResume}), job);
  }

  grpc::Status SaveCheckpoint(grpc::ServerContext* /*context*/,
                              const v1::SaveCheckpointRequest* request, v1::Job* job) override {
    return Answer(runtime_.Command({request->id(), event::Command::kSave}), job);
  }

  grpc::Status ListWorkers(grpc::ServerContext* /*context*/, const v1::ListWorkersRequest* request,
                           v1::ListWorkersResponse* response) override {
    return Answer(runtime_.ListWorkers(*request), response);
  }

  grpc::Status ListMetrics(grpc::ServerContext* /*context*/, const v1::ListMetricsRequest* request,
                           v1::ListMetricsResponse* response) override {
    return Answer(runtime_.ListMetrics(*request), response);
  }

 private:
  Runtime& runtime_;
};

// One worker's stream. It needs no thread, and deletes itself when gRPC is done with it.
class WorkerStream final : public grpc::ServerBidiReactor<v1::WorkerReport, v1::Assignment>,
                           public WorkerConnection {
 public:
  WorkerStream(grpc::CallbackServerContext& context, Runtime& runtime)
      : context_(context), runtime_(runtime), id_(runtime.Attach(*this)) {
    StartRead(&report_);
  }

  // An assignment is whole, so one that is still waiting can simply be replaced.
  void Send(v1::Assignment assignment) override {
    const std::scoped_lock lock(mutex_);
    next_ = std::move(assignment);
    if (!writing_) Continue();
  }

  // The pending read fails, which closes the stream.
  void Cancel() override { context_.TryCancel(); }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) {
      Close(grpc::Status::OK);
    } else if (report_.protocol() != v1::PROTOCOL_V1 || report_.worker().id().empty()) {
      Close({grpc::StatusCode::FAILED_PRECONDITION,
             "the worker and the controller speak different protocols; use the same release"});
    } else {
      runtime_.Report(id_, std::exchange(report_, {}));
      StartRead(&report_);
    }
  }

  void OnWriteDone(bool ok) override {
    const std::scoped_lock lock(mutex_);
    writing_ = false;
    if (!ok) next_.reset();
    Continue();
  }

  void OnDone() override { delete this; }

  void Close(grpc::Status status) {
    runtime_.Detach(id_);
    const std::scoped_lock lock(mutex_);
    final_status_ = std::move(status);
    if (!writing_) Continue();
  }

  // Needs `mutex_`, and no write under way.
  void Continue() {
    if (final_status_) {
      Finish(*final_status_);
    } else if (next_) {
      written_ = *std::move(next_);
      next_.reset();
      writing_ = true;
      StartWrite(&written_);
    }
  }

  grpc::CallbackServerContext& context_;
  Runtime& runtime_;
  v1::WorkerReport report_;

  std::mutex mutex_;
  bool writing_ = false;
  v1::Assignment written_;
  std::optional<v1::Assignment> next_;
  std::optional<grpc::Status> final_status_;

  const ConnectionId id_;
};

class WorkerService final : public v1::WorkerService::CallbackService {
 public:
  explicit WorkerService(Runtime& runtime) : runtime_(runtime) {}

  grpc::ServerBidiReactor<v1::WorkerReport, v1::Assignment>* Join(
      grpc::CallbackServerContext* context) override {
    return new WorkerStream(*context, runtime_);
  }

 private:
  Runtime& runtime_;
};

class GrpcServer final : public Server {
 public:
  GrpcServer(Address address, Runtime& runtime)
      : address_(std::move(address)), users_(runtime), workers_(runtime) {}

  // Streams never end by themselves, so they are cancelled at once.
  ~GrpcServer() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Listen() {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    const std::array<grpc::Service*, 2> services = {&users_, &workers_};
    ASSIGN_OR_RETURN(server_, StartServer(address_, services));
    return absl::OkStatus();
  }

  const Address& address() const override { return address_; }

 private:
  Address address_;
  ControllerService users_;
  WorkerService workers_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const Address& address, Runtime& runtime) {
  auto server = std::make_unique<GrpcServer>(address, runtime);
  RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace lockstep
