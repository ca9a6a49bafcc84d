// Reads tokens, keys and certificates, and finds their mistakes before a handshake would. No error
// quotes what a file holds.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/access/credentials.h"

namespace lockstep {

inline constexpr size_t kMinTokenBytes = 16;
inline constexpr size_t kMaxTokenBytes = 4096;
inline constexpr size_t kMaxSecretFileBytes = 1 << 20;

// Errors name `flag`.
absl::StatusOr<std::string> ReadSecretFile(std::string_view flag, const std::string& path);

// One token a line, and at least one. Errors name `source`.
absl::StatusOr<std::vector<std::string>> ParseTokens(std::string_view source,
                                                     std::string_view text);

// 256 random bits, in hexadecimal.
absl::StatusOr<std::string> NewToken();

// A PEM file with at least one certificate. No path gives no text.
absl::StatusOr<std::string> ReadCertificates(std::string_view flag, const std::string& path);

// The files of --tls-cert and --tls-key, which must belong together and be valid now. No paths give
// an empty identity.
absl::StatusOr<Identity> ReadIdentity(const std::string& certificate_path,
                                      const std::string& key_path);

// Whether the first certificate in `pem` is valid for the host `name`.
bool CertificateNames(std::string_view pem, std::string_view name);

// The OU entries of the subject of the first certificate in `pem`.
std::vector<std::string> OrganizationalUnits(std::string_view pem);

}  // namespace lockstep
