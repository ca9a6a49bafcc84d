#include "worker/daemon/worker_main.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "common/base/command_line.h"
#include "common/base/log.h"
#include "common/base/signals.h"
#include "common/base/status_macros.h"
#include "worker/daemon/agent.h"
#include "worker/daemon/connection.h"
#include "worker/daemon/host.h"

namespace lockstep {
namespace {

constexpr size_t kMaxNameBytes = 128;
constexpr int kMaxThreads = 1024;
constexpr absl::Duration kExitGrace = absl::Seconds(5);

struct Flags {
  std::string controller{kDefaultControllerAddress};
  std::string device = "auto";
  int threads = 0;
  std::string name;
  std::string advertise_address;
  bool quiet = false;
};

absl::Status CheckFlags(const Flags& flags) {
  std::string_view index = flags.device;
  const bool is_gpu = absl::ConsumePrefix(&index, "cuda:") && !index.empty() &&
                      std::ranges::all_of(index, absl::ascii_isdigit);
  if (flags.device != "auto" && flags.device != "cpu" && !is_gpu) {
    return absl::InvalidArgumentError(
        absl::StrCat("--device: '", flags.device, "' is not auto, cpu or cuda:N"));
  }
  if (flags.name.size() > kMaxNameBytes || flags.name != Printable(flags.name) ||
      flags.name.find('\n') != std::string::npos) {
    return absl::InvalidArgumentError(
        absl::StrCat("--name: must be one line of at most ", kMaxNameBytes, " bytes of text"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> AdvertisedAddress(const Flags& flags, const Address& controller) {
  if (!flags.advertise_address.empty()) {
    const absl::StatusOr<Address> address = ResolveAddress({flags.advertise_address});
    if (address.ok() && address->host != "0.0.0.0" && address->host != "::") return address->host;
    return absl::InvalidArgumentError(absl::StrCat(
        "--advertise-address: '", flags.advertise_address, "' is not one host's name or number"));
  }
  // A worker may start before the network, or before the controller's name exists.
  for (bool first = true;; first = false) {
    absl::StatusOr<std::string> host = LocalHostTowards(controller);
    if (host.ok()) return host;
    if (first) Log(absl::StrCat("--controller: ", host.status().message(), "; waiting"));
    absl::SleepFor(absl::Seconds(1));
  }
}

v1::Worker DescribeSelf(const Flags& flags, const std::string& address, const Engine& engine) {
  std::random_device random;
  const std::vector<int> cores = AllowedCores();
  const int core_count = static_cast<int>(cores.size());
  v1::Worker self;
  self.set_id(absl::StrFormat("%08x%08x", random(), random()));
  self.set_host(Printable(HostName()));
  self.set_pid(getpid());
  self.set_name(flags.name.empty() ? absl::StrCat(self.host(), "-", self.pid()) : flags.name);
  self.set_address(address);
  self.set_device(engine.device());
  self.set_cores(std::min(core_count, CoreQuota().value_or(core_count)));
  self.set_core_set(FormatCoreSet(cores));
  self.set_threads(flags.threads);
  for (const std::string& kind : engine.block_kinds()) self.add_block_kinds(kind);
  return self;
}

absl::Status Work(const Flags& flags, const EngineFactory& make_engine) {
  RETURN_IF_ERROR(CheckFlags(flags));
  ASSIGN_OR_RETURN(const Address controller, ParseAddress("--controller", flags.controller));
  ASSIGN_OR_RETURN(const std::string address, AdvertisedAddress(flags, controller));
  BlockStopSignals();
  IgnoreWriteSignals();
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine, make_engine({flags.device, address}));
  Agent agent(*engine, DescribeSelf(flags, address, *engine), flags.quiet);

  absl::Status status;
  absl::Notification idle;
  std::jthread network([&](const std::stop_token& stop) {
    status = StayConnected(controller, agent, flags.quiet, stop);
    agent.Stop();
  });
  // Leaving the controller first makes it see a worker that left, not its peers' failures.
  const StopSignalWatcher watcher([&idle, source = network.get_stop_source()] {
    source.request_stop();
    if (idle.WaitForNotificationWithTimeout(kExitGrace)) return;
    Log("the attempt does not stop; exiting without it");
    std::_Exit(1);
  });
  agent.Run();
  idle.Notify();
  network.join();
  return status;
}

}  // namespace

int WorkerMain(int argc, char** argv, const EngineFactory& make_engine) {
  Flags flags;
  CommandLine line("lockstep-worker", "Lends one device to a controller, for job after job.",
                   R"(Examples:
  lockstep-worker --controller 127.0.0.1:7470 --device cpu --threads 4
  lockstep-worker --controller head:7470 --device cuda:3 --name node1-gpu3)");
  line.root()
      .Option("--controller", flags.controller, "HOST:PORT", "The controller; it may start later")
      .FromEnvironment("LOCKSTEP_CONTROLLER")
      .Option("--device", flags.device, "DEVICE", "auto, cpu or cuda:N")
      .Option("--threads", flags.threads, 1, kMaxThreads,
              "Threads for tensor operations (default: a share of the host's cores)")
      .Option("--name", flags.name, "NAME", "A label (default: HOST-PID)")
      .Option("--advertise-address", flags.advertise_address, "HOST",
              "Where other workers reach this one (default: its address towards the controller)")
      .Flag("--quiet", flags.quiet, "Log only errors")
      .Action([&] { return Work(flags, make_engine); });
  if (make_engine.add_commands) make_engine.add_commands(line);
  return line.Run(argc, argv);
}

}  // namespace lockstep
