// Decides who may do what, alike for RPCs and for the status page.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "common/access/credentials.h"

namespace lockstep {

// What came with a request. Either may be empty.
struct Caller {
  // The header: `Bearer TOKEN`, or `Basic` with the token as password, as a browser sends it.
  std::string_view authorization;
  // In PEM. The handshake must have verified it against the client authorities.
  std::string_view certificate;
};

// A token's role is that of the list that holds it, and a certificate's is its OU. A caller with
// both has the roles of both, but a wrong token is never overlooked. UNAUTHENTICATED for a
// stranger, and PERMISSION_DENIED for another role than `needed` or admin.
absl::Status Authorize(const ServerCredentials& server, const Caller& caller, Role needed);

}  // namespace lockstep
