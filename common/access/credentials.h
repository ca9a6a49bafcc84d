// What a client shows a controller, and what a controller asks for. These hold secrets, so they
// have no way to be printed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

enum class Role : uint8_t {
  kReader,  // Sees jobs, workers and metrics.
  kWorker,  // Joins as a worker.
  kAdmin,   // Does all that, and submits and steers jobs.
};

// A certificate chain and its private key, in PEM. Both are empty, or neither.
struct Identity {
  std::string certificate;
  std::string key;
};

// By default: no TLS, and nothing to show.
struct ClientCredentials {
  bool tls = false;
  std::string authorities;  // PEM; empty to trust the system's.
  std::string server_name;  // What the certificate must name; empty for the address's host.
  Identity identity;
  std::string token;
};

// By default: no TLS, and everyone is an admin.
struct ServerCredentials {
  struct Token {
    std::string secret;
    Role role = Role::kReader;
  };

  Identity identity;
  std::string client_authorities;  // PEM.
  std::vector<Token> tokens;

  bool tls() const { return !identity.certificate.empty(); }
  bool authenticates() const { return !tokens.empty() || !client_authorities.empty(); }
};

}  // namespace lockstep
