// A private controller and its workers, as child processes.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/subprocess.h"
#include "controller/cli/client.h"

namespace lockstep {

struct LocalClusterOptions {
  std::string controller_program;
  std::string worker_program;
  int workers = 1;
  std::string device = "auto";  // Or `cpu` or `cuda`.
  int threads = 0;              // Zero divides the cores among the workers.
};

// Not thread-safe, except for client(). The processes end with it, and also with the thread that
// started them.
class LocalCluster {
 public:
  // Returns once every worker has joined, or soon after `interrupted` gives true.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(
      const LocalClusterOptions& options, const std::function<bool()>& interrupted);
  ~LocalCluster();

  const Client& client() const { return *client_; }

  // Starts a new worker for each that has ended. Fails once that has happened too often.
  absl::Status ReplaceDeadWorkers();
  // Gives the workers time to finish with their job, such as to write its trace.
  void AwaitIdleWorkers() const;

 private:
  explicit LocalCluster(LocalClusterOptions options) : options_(std::move(options)) {}

  absl::Status StartController();
  absl::StatusOr<std::unique_ptr<Subprocess>> StartWorker(size_t index) const;
  absl::StatusOr<v1::ListWorkersResponse> GrowTo(int workers,
                                                 const std::function<bool()>& interrupted);

  LocalClusterOptions options_;
  Address address_;
  std::vector<std::string> environment_;
  std::unique_ptr<Subprocess> controller_;
  std::unique_ptr<Client> client_;
  std::vector<std::unique_ptr<Subprocess>> workers_;
  int attempt_of_last_death_ = 0;
  int deaths_in_attempt_ = 0;
};

}  // namespace lockstep
