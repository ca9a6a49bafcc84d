#include "controller/monitor/monitor.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "controller/monitor/http_server.h"
#include "controller/monitor/site.h"
#include "controller/monitor/tensorboard.h"

namespace lockstep {
namespace {

constexpr const char* kFlag = "--http-listen";
constexpr const char* kDefaultAddress = "127.0.0.1:9470";

class RunningMonitor final : public Monitor {
 public:
  RunningMonitor(Runtime& runtime, const PathPolicy& paths)
      : runtime_(runtime), tensorboard_(runtime, paths) {}

  absl::Status Serve(const MonitorFlags& flags, const ServerFlags& access,
                     const ServerCredentials& credentials) {
    ASSIGN_OR_RETURN(const Address named,
                     ParseAddress(kFlag, flags.listen.empty() ? kDefaultAddress : flags.listen));
    ASSIGN_OR_RETURN(const Address address, ResolveAddress(named));
    RETURN_IF_ERROR(access.CheckExposure(kFlag, address, credentials));

    std::vector<std::string> names = flags.host_names;
    names.push_back(named.host);
    std::array<char, HOST_NAME_MAX + 1> machine{};
    if (gethostname(machine.data(), machine.size() - 1) == 0) names.emplace_back(machine.data());
    site_.emplace(runtime_, credentials, std::move(names));

    const auto answer = [this](const WebRequest& request) { return site_->Answer(request); };
    auto server = HttpServer::Start(address, credentials, answer);
    if (flags.listen.empty() && absl::IsUnavailable(server.status())) {
      server = HttpServer::Start({address.host, 0}, credentials, answer);
    }
    if (!server.ok()) {
      return {server.status().code(), absl::StrCat(kFlag, ": ", server.status().message())};
    }
    server_ = *std::move(server);
    url_ = absl::StrCat(credentials.tls() ? "https://" : "http://", server_->address().ToString(),
                        "/");
    return absl::OkStatus();
  }

  std::string url() const override { return url_; }

 private:
  Runtime& runtime_;
  TensorboardWriter tensorboard_;
  std::optional<Site> site_;
  std::unique_ptr<HttpServer> server_;
  std::string url_;
};

}  // namespace

void MonitorFlags::AddTo(CommandLine::Command command) {
  command
      .Option(
          kFlag, listen, "HOST:PORT",
          absl::StrCat("Where to serve the status page, /metrics and /healthz, or off (default: ",
                       kDefaultAddress, ", or else a free port)"))
      .Option("--http-host", host_names, "NAME",
              "Another name under which browsers reach the page; may be repeated");
}

absl::StatusOr<std::unique_ptr<Monitor>> Monitor::Start(const MonitorFlags& flags,
                                                        const ServerFlags& access,
                                                        const ServerCredentials& credentials,
                                                        const PathPolicy& paths, Runtime& runtime) {
  auto monitor = std::make_unique<RunningMonitor>(runtime, paths);
  if (flags.listen != "off") RETURN_IF_ERROR(monitor->Serve(flags, access, credentials));
  return monitor;
}

}  // namespace lockstep
