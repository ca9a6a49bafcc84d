#include "common/access/flags.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/access/secrets.h"
#include "common/base/status_macros.h"

namespace lockstep {
namespace {

struct TokenKind {
  Role role;
  const char* flag;
  const char* variable;  // With `_FILE` added, it stands for the flag.
  const char* help;
};

constexpr TokenKind kAdminToken = {Role::kAdmin, "--token-file", "LOCKSTEP_TOKEN",
                                   "Tokens that may do everything, one a line"};
constexpr std::array<TokenKind, 3> kTokenKinds = {
    {kAdminToken,
     {Role::kReader, "--read-token-file", "LOCKSTEP_READ_TOKEN", "Tokens that may only look"},
     {Role::kWorker, "--worker-token-file", "LOCKSTEP_WORKER_TOKEN",
      "Tokens that may only join as workers"}}};

constexpr const char* kTlsVariable = "LOCKSTEP_TLS";
constexpr const char* kAuthorityVariable = "LOCKSTEP_TLS_CA";
constexpr const char* kServerNameVariable = "LOCKSTEP_TLS_SERVER_NAME";
constexpr const char* kCertificateVariable = "LOCKSTEP_TLS_CERT";
constexpr const char* kKeyVariable = "LOCKSTEP_TLS_KEY";

void AddToken(CommandLine::Command& command, const TokenKind& kind, std::string_view help,
              TokenSetting& source) {
  command.Option(kind.flag, source.file, "FILE", absl::StrCat(help, "; or set ", kind.variable))
      .FromEnvironment(absl::StrCat(kind.variable, "_FILE"));
  if (const char* text = std::getenv(kind.variable)) source.text = text;
}

absl::StatusOr<std::vector<std::string>> LoadTokens(const TokenKind& kind,
                                                    const TokenSetting& source) {
  if (source.file.empty() && source.text.empty()) return std::vector<std::string>();
  if (source.file.empty()) return ParseTokens(kind.variable, source.text);
  ASSIGN_OR_RETURN(const std::string text, ReadSecretFile(kind.flag, source.file));
  return ParseTokens(absl::StrCat(kind.flag, ": ", source.file), text);
}

bool IsOnThisMachine(const Address& address) {
  const absl::StatusOr<Address> numeric = ResolveAddress(address);
  return numeric.ok() && IsLoopback(numeric->host);
}

}  // namespace

void ClientFlags::AddTo(CommandLine::Command command) {
  AddToken(command, kAdminToken, "The token to show the controller", token);
  command.Flag("--tls", tls, "Use TLS and trust the system's authorities")
      .FromEnvironment(kTlsVariable)
      .Option("--tls-ca", tls_ca, "FILE", "Use TLS and trust these authorities")
      .FromEnvironment(kAuthorityVariable)
      .Option("--tls-server-name", tls_server_name, "NAME",
              "The name in the controller's certificate (default: its host)")
      .FromEnvironment(kServerNameVariable)
      .Option("--tls-cert", tls_cert, "FILE", "The client certificate to show the controller")
      .FromEnvironment(kCertificateVariable)
      .Option("--tls-key", tls_key, "FILE", "Its private key")
      .FromEnvironment(kKeyVariable)
      .Flag("--insecure", insecure, "Allow sending the token to another machine without TLS");
}

absl::StatusOr<ClientCredentials> ClientFlags::Load(const Address& controller) const {
  ClientCredentials credentials = {
      .tls = tls || !tls_ca.empty() || !tls_server_name.empty() || !tls_cert.empty(),
      .server_name = tls_server_name};
  ASSIGN_OR_RETURN(credentials.authorities, ReadCertificates("--tls-ca", tls_ca));
  ASSIGN_OR_RETURN(credentials.identity, ReadIdentity(tls_cert, tls_key));
  ASSIGN_OR_RETURN(const std::vector<std::string> tokens, LoadTokens(kAdminToken, token));
  if (tokens.empty()) return credentials;
  if (!credentials.tls && !insecure && !IsOnThisMachine(controller)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--controller: the token would travel to ", controller.ToString(),
                     " in the clear; add --tls-ca or --tls, or --insecure to accept that"));
  }
  credentials.token = tokens.front();
  return credentials;
}

void ServerFlags::AddTo(CommandLine::Command command) {
  command.Option("--tls-cert", tls_cert, "FILE", "Serve TLS with this certificate chain")
      .Option("--tls-key", tls_key, "FILE", "Its private key")
      .Option("--tls-client-ca", tls_client_ca, "FILE",
              "Accept client certificates from these authorities; their OU is the role");
  for (const TokenKind& kind : kTokenKinds) {
    AddToken(command, kind, kind.help, tokens[static_cast<size_t>(kind.role)]);
  }
  command.Flag("--insecure", insecure,
               "Allow an address that other machines can reach, without TLS and authentication");
}

absl::StatusOr<ServerCredentials> ServerFlags::Load() const {
  ServerCredentials credentials;
  ASSIGN_OR_RETURN(credentials.identity, ReadIdentity(tls_cert, tls_key));
  ASSIGN_OR_RETURN(credentials.client_authorities,
                   ReadCertificates("--tls-client-ca", tls_client_ca));
  if (!tls_client_ca.empty() && !credentials.tls()) {
    return absl::InvalidArgumentError("--tls-client-ca: needs --tls-cert and --tls-key");
  }
  for (const TokenKind& kind : kTokenKinds) {
    ASSIGN_OR_RETURN(const std::vector<std::string> secrets,
                     LoadTokens(kind, tokens[static_cast<size_t>(kind.role)]));
    for (const std::string& secret : secrets) {
      if (std::ranges::any_of(credentials.tokens, [&](const ServerCredentials::Token& known) {
            return known.secret == secret && known.role != kind.role;
          })) {
        return absl::InvalidArgumentError(
            absl::StrCat(kind.flag, ": has a token that another role has too"));
      }
      credentials.tokens.push_back({secret, kind.role});
    }
  }
  return credentials;
}

absl::Status ServerFlags::CheckExposure(std::string_view flag, const Address& address,
                                        const ServerCredentials& credentials) const {
  if (insecure || IsLoopback(address.host) || (credentials.tls() && credentials.authenticates())) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      flag, ": other machines can reach ", address.ToString(), ", so it needs ",
      credentials.tls() ? "" : "TLS (--tls-cert and --tls-key)",
      credentials.tls() || credentials.authenticates() ? "" : " and ",
      credentials.authenticates() ? "" : "authentication (--token-file or --tls-client-ca)",
      "; or add --insecure if everyone on that network may use this controller"));
}

void PathFlags::AddTo(CommandLine::Command command) {
  command
      .Option("--allow-read", readable, "DIR",
              "Confine jobs, and let them read below this folder; may be repeated")
      .Option("--allow-write", writable, "DIR",
              "Confine jobs, and let them read and write below this folder; may be repeated");
}

absl::StatusOr<PathPolicy> PathFlags::Load(const std::vector<std::string>& private_paths) const {
  ASSIGN_OR_RETURN(PathPolicy policy, PathPolicy::Create(readable, writable));
  if (!policy.confines()) return policy;
  for (const std::string& path : private_paths) {
    std::error_code ignored;
    if (path.empty() || !policy.CheckRead(std::filesystem::absolute(path, ignored)).ok()) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "--allow-read and --allow-write: jobs could read ", path, "; keep it in another folder"));
  }
  return policy;
}

std::vector<std::string> PrivateClusterEnvironment(const std::string& token) {
  std::vector<std::string> settings;
  for (const char* variable : {kTlsVariable, kAuthorityVariable, kServerNameVariable,
                               kCertificateVariable, kKeyVariable}) {
    settings.push_back(absl::StrCat(variable, "="));
  }
  for (const TokenKind& kind : kTokenKinds) {
    settings.push_back(absl::StrCat(kind.variable, "=", kind.role == Role::kAdmin ? token : ""));
    settings.push_back(absl::StrCat(kind.variable, "_FILE="));
  }
  return settings;
}

}  // namespace lockstep
