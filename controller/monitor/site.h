// What the controller answers over HTTP: the status page and its data, Prometheus metrics and a
// health check. Nothing here changes anything.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/access/credentials.h"
#include "controller/monitor/http_server.h"

namespace lockstep {

class Runtime;

// Thread-safe.
class Site {
 public:
  // `host_names` are answered besides numeric addresses, `localhost` and the certificate's names.
  // `runtime` must outlive this.
  Site(Runtime& runtime, ServerCredentials credentials, std::vector<std::string> host_names);

  WebResponse Answer(const WebRequest& request) const;

 private:
  bool IsOwnHost(std::string_view header) const;
  absl::StatusOr<WebResponse> Admit(const WebRequest& request) const;
  absl::StatusOr<WebResponse> Route(const WebRequest& request) const;

  Runtime& runtime_;
  ServerCredentials credentials_;
  std::vector<std::string> host_names_;
};

}  // namespace lockstep
