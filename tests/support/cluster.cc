#include "tests/support/cluster.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/job/reader.h"
#include "controller/cli/format.h"
#include "gtest/gtest.h"

namespace lockstep {

std::string TinyJob::Write() const {
  const std::string root = std::filesystem::current_path();
  return WriteText(
      NewFolder() + "/job.yaml",
      absl::StrFormat(R"(
name: %s
seed: 1
model:
  llama: {vocab_size: 256, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2,
          num_attention_heads: 4, num_key_value_heads: 2}
data:
  train: [{path: "%s"}]
  validation: [{path: "%s/proto/lockstep/v1/metrics.proto"}]
  sequence_length: 32
parallelism: {%s}
training: {steps: %d, global_batch_size: 8, micro_batch_size: 2}
optimizer: {%s}
checkpoint: {%s}
)",
                      name, train.empty() ? root + "/proto/lockstep/v1/job.proto" : train, root,
                      parallelism, steps, optimizer, checkpoint));
}

std::vector<v1::StepMetrics> ReadMetrics(const std::string& path) {
  std::vector<v1::StepMetrics> steps;
  for (const std::string_view line : absl::StrSplit(ReadText(path), '\n', absl::SkipEmpty())) {
    steps.push_back(FromJson<v1::StepMetrics>(std::string(line)));
  }
  return steps;
}

std::vector<std::string> EventsOf(const v1::Job& job, v1::JobEvent::Kind kind) {
  std::vector<std::string> messages;
  for (const v1::JobEvent& event : job.events()) {
    if (event.kind() == kind) messages.push_back(event.message());
  }
  return messages;
}

HeldPort::HeldPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  std::random_device random;
  for (int tries = 0; tries < 100; ++tries) {
    port_ = 10000 + static_cast<int>(random() % 9000);
    const sockaddr_in address{AF_INET, htons(port_), {htonl(INADDR_LOOPBACK)}};
    if (bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
        listen(socket_.get(), 1) == 0) {
      return;
    }
  }
  throw std::runtime_error("found no free port");
}

Cluster::Cluster() : address_(absl::StrCat("127.0.0.1:", HeldPort().port())) {}

Cluster::~Cluster() {
  if (!testing::Test::HasFailure() && std::uncaught_exceptions() == 0) return;
  if (controller_) std::cerr << "--- controller\n" << controller_->err();
  for (const Process& worker : workers_) std::cerr << "--- worker\n" << worker.err();
}

void Cluster::StartController(const std::vector<std::string>& flags) {
  std::vector<std::string> command = {kControllerProgram, "--listen", address_, "--state-dir",
                                      state_dir_};
  command.insert(command.end(), flags.begin(), flags.end());
  if (std::ranges::count(flags, "--rendezvous-ports") == 0) {
    const int first = HeldPort().port();
    command.push_back(absl::StrCat("--rendezvous-ports=", first, "-", first + 19));
  }
  controller_.emplace(command).AwaitOutput("Listening on");
  client_ = std::make_unique<Client>(ParseAddress("", address_).value());
}

void Cluster::AddWorkers(int count, const std::string& program) {
  for (int i = 0; i < count; ++i) {
    workers_.emplace_back(std::vector<std::string>{program, "--controller", address_, "--device",
                                                   "cpu", "--threads", "1", "--name",
                                                   absl::StrCat("worker-", workers_.size())});
  }
}

void Cluster::AwaitIdleWorkers(int count) const {
  v1::ListWorkersResponse list;
  Await(
      [&] {
        list = client_->ListWorkers().value_or(v1::ListWorkersResponse());
        return list.workers_size() == count &&
               std::ranges::count(list.workers(), v1::Worker::IDLE, &v1::Worker::state) == count;
      },
      [&] { return FormatWorkers(list); });
}

Outcome Cluster::Cli(std::vector<std::string> arguments) const {
  arguments.insert(arguments.begin(), kCliProgram);
  arguments.push_back("--controller=" + address_);
  return RunProgram(arguments);
}

Outcome Cluster::Grpcurl(const std::string& method, const std::string& json) const {
  const bool qualified = method.find('/') != std::string::npos;
  return RunProgram({"external/cpu/bin/grpcurl", "-plaintext", "-d", json, address_,
                     qualified ? method : "lockstep.v1.ControllerService/" + method});
}

std::string Cluster::Submit(const TinyJob& job) const {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = ReadJobFile(job.Write()).value();
  return client_->Submit(request).value().id();
}

v1::Job Cluster::AwaitJob(const std::string& id,
                          const std::function<bool(const v1::Job&)>& condition) const {
  v1::Job job;
  Await(
      [&] {
        job = client_->Get(id).value();
        return job.has_end_time() || condition(job);
      },
      [&] { return FormatJob(job); });
  return job;
}

v1::Job Cluster::AwaitStep(const std::string& id, int step) const {
  return AwaitJob(id, [step](const v1::Job& job) { return job.step() >= step; });
}

v1::Job Cluster::AwaitEnd(const std::string& id) const {
  return AwaitJob(id, [](const v1::Job&) { return false; });
}

}  // namespace lockstep
