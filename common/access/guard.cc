#include "common/access/guard.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/access/secrets.h"

namespace lockstep {
namespace {

std::string_view RoleName(Role role) {
  if (role == Role::kAdmin) return "admin";
  return role == Role::kWorker ? "worker" : "reader";
}

std::string TokenIn(std::string_view header) {
  const std::string_view value =
      absl::StripAsciiWhitespace(header.substr(std::min(header.find(' '), header.size())));
  if (absl::StartsWithIgnoreCase(header, "Bearer ")) return std::string(value);
  std::string user_and_password;
  if (!absl::StartsWithIgnoreCase(header, "Basic ") ||
      !absl::Base64Unescape(value, &user_and_password)) {
    return "";
  }
  return user_and_password.substr(user_and_password.find(':') + 1);
}

// The time that this takes tells nothing of how much of a guess is right.
std::optional<Role> RoleOfToken(const ServerCredentials& server, const std::string& token) {
  std::optional<Role> role;
  for (const ServerCredentials::Token& known : server.tokens) {
    if (known.secret.size() == token.size() &&
        CRYPTO_memcmp(known.secret.data(), token.data(), token.size()) == 0) {
      role = known.role;
    }
  }
  return role;
}

std::vector<Role> RolesOfCertificate(std::string_view pem) {
  std::vector<Role> roles;
  for (const std::string& unit : OrganizationalUnits(pem)) {
    for (const Role role : {Role::kReader, Role::kWorker, Role::kAdmin}) {
      if (unit == RoleName(role)) roles.push_back(role);
    }
  }
  return roles;
}

absl::Status Stranger(const ServerCredentials& server) {
  return absl::UnauthenticatedError(absl::StrCat(
      "the controller asks for ",
      server.tokens.empty() ? "" : "a token (--token-file or LOCKSTEP_TOKEN)",
      server.tokens.empty() || server.client_authorities.empty() ? "" : " or ",
      server.client_authorities.empty() ? "" : "a client certificate (--tls-cert and --tls-key)"));
}

}  // namespace

absl::Status Authorize(const ServerCredentials& server, const Caller& caller, Role needed) {
  if (!server.authenticates()) return absl::OkStatus();
  const bool certified = !caller.certificate.empty() && !server.client_authorities.empty();
  std::vector<Role> roles;
  if (certified) roles = RolesOfCertificate(caller.certificate);
  if (!caller.authorization.empty() && !server.tokens.empty()) {
    const std::optional<Role> role = RoleOfToken(server, TokenIn(caller.authorization));
    if (!role) return absl::UnauthenticatedError("the controller does not know this token");
    roles.push_back(*role);
  }
  if (roles.empty() && !certified) return Stranger(server);
  if (roles.empty()) {
    return absl::PermissionDeniedError(
        "the client certificate has no role: its subject needs OU=admin, OU=reader or OU=worker");
  }
  if (std::ranges::count(roles, needed) + std::ranges::count(roles, Role::kAdmin) > 0) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(absl::StrCat("this needs the ", RoleName(needed),
                                                  " role, and the caller has the ",
                                                  RoleName(roles.back()), " role"));
}

}  // namespace lockstep
