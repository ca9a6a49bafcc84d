// All the ways to watch a controller besides its RPCs, and their flags.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/access/flags.h"
#include "common/base/command_line.h"

namespace lockstep {

class Runtime;

struct MonitorFlags {
  std::string listen;  // Empty for the default, or `off`.
  std::vector<std::string> host_names;

  void AddTo(CommandLine::Command command);
};

// Serves the site and writes TensorBoard's files until it is destroyed.
class Monitor {
 public:
  // An address that was asked for must be free. The default one gives way to a free port. `runtime`
  // must outlive the result.
  static absl::StatusOr<std::unique_ptr<Monitor>> Start(const MonitorFlags& flags,
                                                        const ServerFlags& access,
                                                        const ServerCredentials& credentials,
                                                        const PathPolicy& paths, Runtime& runtime);

  virtual ~Monitor() = default;

  // Of the status page; empty if it is off.
  virtual std::string url() const = 0;
};

}  // namespace lockstep
