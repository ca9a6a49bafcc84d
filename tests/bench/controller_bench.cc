// Times GetJob while simulated workers, each with a connection of its own, run jobs on a real
// controller. They report steps and heartbeats as real ones do, and compute nothing.
//
//   controller_bench HOST:PORT SPEC_JSON WORKERS JOBS STEP_MS SECONDS
//
// Prints one line of JSON. controller.py runs it.
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <map>
#include <mutex>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "google/protobuf/json/json.h"
#include "grpcpp/create_channel.h"
#include "lockstep/v1/controller.grpc.pb.h"
#include "lockstep/v1/worker.grpc.pb.h"
#include "worker/daemon/pacing.h"

namespace lockstep {
namespace {

constexpr int kWorkersPerHost = 8;
constexpr absl::Duration kCallInterval = absl::Milliseconds(10);
constexpr absl::Duration kStartTimeout = absl::Minutes(2);

[[noreturn]] void Fail(std::string_view why) {
  std::cerr << why << "\n";
  std::_Exit(1);
}

std::shared_ptr<grpc::Channel> OwnConnection(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

class SimulatedWorker final : public grpc::ClientBidiReactor<v1::WorkerReport, v1::Assignment> {
 public:
  SimulatedWorker(const std::string& address, int index) : stub_(OwnConnection(address)) {
    report_.set_protocol(v1::PROTOCOL_V1);
    v1::Worker& self = *report_.mutable_worker();
    self.set_id(absl::StrFormat("%016x", index));
    self.set_name(absl::StrCat("simulated-", index));
    self.set_host(absl::StrCat("host-", index / kWorkersPerHost));
    self.set_address("127.0.0.1");
    self.set_device(absl::StrCat("cuda:", index % kWorkersPerHost));
    self.set_cores(1);
    context_.set_wait_for_ready(true);
    stub_.async()->Join(&context_, this);
    StartRead(&incoming_);
    const std::scoped_lock lock(mutex_);
    Send();
    StartCall();
  }

  // When, within each step's time, it reports. A job's ranks end their steps together, and hold the
  // news back as real workers do. Jobs know nothing of one another's timing.
  absl::Duration Phase(absl::Duration step) {
    const std::scoped_lock lock(mutex_);
    const auto thousandths = std::hash<std::string>()(report_.attempt().job_id()) % 1000;
    const auto delay = ReportDelay(rank_, ranks_, absl::ToChronoNanoseconds(step));
    return (step * thousandths / 1000 + absl::FromChrono(delay)) % step;
  }

  // A step's time has passed. Heartbeats come no more often, so this stands for those too.
  void Tick() {
    const std::scoped_lock lock(mutex_);
    if (report_.has_attempt() && step_ < report_.attempt().heard().granted_step()) {
      v1::StepMetrics& metrics = *report_.mutable_attempt()->add_steps();
      metrics.set_step(++step_);
      metrics.set_loss(1.0 / step_);
      metrics.set_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
      v1::Activity& activity = *report_.mutable_attempt()->mutable_activity();
      activity.set_step(step_ + 1);
      activity.set_operation("forward and backward");
    }
    Send();
  }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) Fail("the controller dropped a worker");
    if (incoming_.has_spec()) Follow(incoming_);
    StartRead(&incoming_);
  }

  void OnWriteDone(bool ok) override {
    if (!ok) Fail("the controller dropped a worker");
    const std::scoped_lock lock(mutex_);
    writing_ = false;
    if (has_news_) Send();
  }

  void Follow(const v1::Assignment& assignment) {
    const std::scoped_lock lock(mutex_);
    const bool is_new = !report_.has_attempt();
    v1::AttemptReport& attempt = *report_.mutable_attempt();
    attempt.set_job_id(assignment.spec().job_id());
    attempt.set_attempt(assignment.spec().attempt());
    attempt.set_listening(true);
    attempt.set_ready(true);
    attempt.mutable_heard()->set_granted_step(assignment.granted_step());
    attempt.mutable_heard()->set_acknowledged_step(assignment.acknowledged_step());
    auto& steps = *attempt.mutable_steps();
    steps.erase(steps.begin(), std::ranges::upper_bound(steps, assignment.acknowledged_step(), {},
                                                        &v1::StepMetrics::step));
    if (!is_new) return;
    rank_ = assignment.spec().rank();
    ranks_ = assignment.spec().job().parallelism().dp();
    Send();
  }

  void Send() {
    has_news_ = writing_;
    if (writing_) return;
    writing_ = true;
    outgoing_ = report_;
    StartWrite(&outgoing_);
  }

  v1::WorkerService::Stub stub_;
  grpc::ClientContext context_;
  v1::Assignment incoming_;
  std::mutex mutex_;
  v1::WorkerReport report_;
  v1::WorkerReport outgoing_;
  int rank_ = 0;
  int ranks_ = 1;
  int step_ = 0;
  bool writing_ = false;
  bool has_news_ = false;
};

v1::Job GetJob(v1::ControllerService::Stub& stub, const std::string& id) {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + kStartTimeout));
  v1::GetJobRequest request;
  request.set_id(id);
  v1::Job job;
  const grpc::Status status = stub.GetJob(&context, request, &job);
  if (!status.ok()) Fail(status.error_message());
  if (job.has_end_time() || job.restarts() > 0) Fail("a job was disturbed: " + job.error());
  return job;
}

std::vector<std::string> StartJobs(v1::ControllerService::Stub& stub, const char* spec, int count) {
  v1::SubmitJobRequest request;
  const absl::Status parsed =
      google::protobuf::json::JsonStringToMessage(spec, request.mutable_spec());
  if (!parsed.ok()) Fail(parsed.message());
  std::vector<std::string> ids;
  for (int i = 0; i < count; ++i) {
    grpc::ClientContext context;
    v1::Job job;
    const grpc::Status status = stub.SubmitJob(&context, request, &job);
    if (!status.ok()) Fail(status.error_message());
    ids.push_back(job.id());
  }
  const absl::Time deadline = absl::Now() + kStartTimeout;
  for (const std::string& id : ids) {
    while (GetJob(stub, id).step() < 1) {
      if (absl::Now() > deadline) Fail("a job does not start: " + GetJob(stub, id).detail());
      absl::SleepFor(10 * kCallInterval);
    }
  }
  return ids;
}

// Calls keep to a timetable and are timed from it, so a stall counts for each call that it delays.
void Measure(v1::ControllerService::Stub& stub, const std::vector<std::string>& ids,
             absl::Duration length) {
  const int first_step = GetJob(stub, ids[0]).step();
  std::vector<double> milliseconds;
  const absl::Time start = absl::Now();
  for (absl::Time due = start; due < start + length; due += kCallInterval) {
    absl::SleepFor(due - absl::Now());
    GetJob(stub, ids[milliseconds.size() % ids.size()]);
    milliseconds.push_back(absl::ToDoubleMilliseconds(absl::Now() - due));
  }
  std::ranges::sort(milliseconds);
  std::cout << absl::StrFormat(
                   R"({"calls": %d, "median_ms": %f, "p99_ms": %f, "max_ms": %f, "steps": %d})",
                   milliseconds.size(), milliseconds[milliseconds.size() / 2],
                   milliseconds[milliseconds.size() * 99 / 100], milliseconds.back(),
                   GetJob(stub, ids[0]).step() - first_step)
            << "\n"
            << std::flush;
}

[[noreturn]] void Simulate(const std::string& address, int count, absl::Duration step) {
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  std::deque<SimulatedWorker> workers;
  for (int i = 0; i < count; ++i) workers.emplace_back(address, i);
  for (absl::Time start = absl::Now();; start += step) {
    std::multimap<absl::Duration, SimulatedWorker*> order;
    for (SimulatedWorker& worker : workers) order.emplace(worker.Phase(step), &worker);
    for (const auto& [phase, worker] : order) {
      absl::SleepFor(start + phase - absl::Now());
      worker->Tick();
    }
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  if (argc != 7) lockstep::Fail("see the top of controller_bench.cc for the arguments");
  // In one process, answers would queue behind the workers' messages for gRPC's threads.
  if (fork() == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    lockstep::Simulate(argv[1], std::stoi(argv[3]), absl::Milliseconds(std::stoi(argv[5])));
  }
  lockstep::v1::ControllerService::Stub stub(lockstep::OwnConnection(argv[1]));
  lockstep::Measure(stub, lockstep::StartJobs(stub, argv[2], std::stoi(argv[4])),
                    absl::Seconds(std::stoi(argv[6])));
}
