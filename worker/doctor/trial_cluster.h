// A private controller and its workers on loopback: the programs beside this one, driven through
// the `lockstep` command as a user would. Errors are exceptions.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/base/subprocess.h"
#include "lockstep/v1/cluster.pb.h"
#include "worker/doctor/comparison.h"

namespace lockstep {

struct TrialDevices {
  int gpus = 0;   // None means the CPU. If there are too few, workers share them.
  int first = 0;  // The GPU of the first worker.
  int threads = 1;
};

class TrialCluster {
 public:
  // Returns once the workers have joined.
  TrialCluster(const TrialDevices& devices, int workers);

  // For the jobs' files. It is removed with the cluster.
  const std::filesystem::path& folder() const { return folder_.path; }

  // Gives the id of the job, which is YAML with paths relative to folder().
  std::string Submit(const std::string& job);
  // Gives the job once `condition` holds. Throws if it ends first, or a worker does on its own.
  v1::Job Await(const std::string& id, const std::string& what,
                const std::function<bool(const v1::Job&)>& condition);
  void Cancel(const std::string& id);
  Steps Metrics(const std::string& id);

  // Signals the worker's daemon and all that it has started, as the loss of its host would.
  void Strike(const std::string& worker, int signal);
  // Puts a new worker in the place of one that was struck.
  void Replace(const std::string& worker) { Start(worker); }

 private:
  struct Folder {
    Folder();
    ~Folder();

    std::filesystem::path path;
  };
  struct Daemon {
    std::vector<std::string> command;
    std::vector<std::string> settings;
    std::unique_ptr<Subprocess> process;
    bool struck = false;
  };

  void Start(const std::string& name);
  void AwaitIdleWorkers();
  // `state` says, for the error, how things stand.
  void Poll(const std::string& what, const std::function<bool()>& done,
            const std::function<std::string()>& state);
  // Gives the standard output of `lockstep`.
  std::string Run(std::vector<std::string> arguments);

  Folder folder_;
  std::vector<std::string> access_;
  std::string address_;
  std::map<std::string, Daemon> daemons_;  // The controller, and the workers by their names.
};

}  // namespace lockstep
