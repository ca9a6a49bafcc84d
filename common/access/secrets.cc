#include "common/access/secrets.h"

#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <memory>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"

namespace lockstep {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<BIO> OpenText(std::string_view text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

// By default OpenSSL would ask on the terminal.
int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*context*/) { return -1; }

Owned<X509> FirstCertificate(std::string_view pem) {
  return {PEM_read_bio_X509(OpenText(pem).get(), nullptr, NoPassphrase, nullptr), X509_free};
}

absl::Status BadFile(std::string_view flag, const std::string& path, std::string_view fault) {
  return absl::InvalidArgumentError(absl::StrCat(flag, ": ", path, " ", fault));
}

}  // namespace

absl::StatusOr<std::string> ReadSecretFile(std::string_view flag, const std::string& path) {
  std::string text(kMaxSecretFileBytes + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  if (file) file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) {
    // Without the path, which by mistake may be the secret itself.
    return absl::InvalidArgumentError(
        absl::StrCat(flag, ": cannot read the file: ", std::generic_category().message(errno)));
  }
  if (!file.eof()) {
    return BadFile(flag, path, absl::StrCat("has more than ", kMaxSecretFileBytes, " bytes"));
  }
  return text.substr(0, file.gcount());
}

absl::StatusOr<std::vector<std::string>> ParseTokens(std::string_view source,
                                                     std::string_view text) {
  std::vector<std::string> tokens;
  for (const std::string_view line : absl::StrSplit(text, '\n', absl::SkipWhitespace())) {
    const std::string_view token = absl::StripAsciiWhitespace(line);
    if (token.size() < kMinTokenBytes || token.size() > kMaxTokenBytes ||
        !std::ranges::all_of(token, absl::ascii_isgraph)) {
      return absl::InvalidArgumentError(
          absl::StrCat(source, ": a token has ", kMinTokenBytes, " to ", kMaxTokenBytes,
                       " ASCII characters and no spaces; `openssl rand -hex 32` makes one"));
    }
    tokens.emplace_back(token);
  }
  if (tokens.empty()) return absl::InvalidArgumentError(absl::StrCat(source, ": holds no token"));
  return tokens;
}

absl::StatusOr<std::string> NewToken() {
  constexpr int kBytes = 32;
  std::string bytes(kBytes, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), kBytes) != 1) {
    return absl::UnavailableError("the system gives no random numbers for a token");
  }
  return absl::BytesToHexString(bytes);
}

absl::StatusOr<std::string> ReadCertificates(std::string_view flag, const std::string& path) {
  if (path.empty()) return "";
  ASSIGN_OR_RETURN(std::string pem, ReadSecretFile(flag, path));
  if (FirstCertificate(pem) == nullptr) return BadFile(flag, path, "holds no PEM certificate");
  return pem;
}

absl::StatusOr<Identity> ReadIdentity(const std::string& certificate_path,
                                      const std::string& key_path) {
  if (certificate_path.empty() != key_path.empty()) {
    return absl::InvalidArgumentError("--tls-cert and --tls-key: give both or neither");
  }
  Identity identity;
  if (key_path.empty()) return identity;
  ASSIGN_OR_RETURN(identity.certificate, ReadCertificates("--tls-cert", certificate_path));
  ASSIGN_OR_RETURN(identity.key, ReadSecretFile("--tls-key", key_path));
  const Owned<X509> certificate = FirstCertificate(identity.certificate);
  const Owned<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(OpenText(identity.key).get(), nullptr, NoPassphrase, nullptr),
      EVP_PKEY_free);
  if (key == nullptr) {
    return BadFile("--tls-key", key_path, "holds no PEM private key without a passphrase");
  }
  if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    return BadFile("--tls-key", key_path, absl::StrCat("is not the key of ", certificate_path));
  }
  if (X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0) {
    return BadFile("--tls-cert", certificate_path, "has expired");
  }
  if (X509_cmp_current_time(X509_get0_notBefore(certificate.get())) > 0) {
    return BadFile("--tls-cert", certificate_path, "is not valid yet, by this machine's clock");
  }
  return identity;
}

bool CertificateNames(std::string_view pem, std::string_view name) {
  const Owned<X509> certificate = FirstCertificate(pem);
  return certificate != nullptr && !name.empty() &&
         X509_check_host(certificate.get(), name.data(), name.size(), 0, nullptr) == 1;
}

std::vector<std::string> OrganizationalUnits(std::string_view pem) {
  std::vector<std::string> units;
  const Owned<X509> certificate = FirstCertificate(pem);
  if (certificate == nullptr) return units;
  const X509_NAME* subject = X509_get_subject_name(certificate.get());
  for (int i = -1; (i = X509_NAME_get_index_by_NID(subject, NID_organizationalUnitName, i)) >= 0;) {
    const ASN1_STRING* unit = X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, i));
    units.emplace_back(reinterpret_cast<const char*>(ASN1_STRING_get0_data(unit)),
                       ASN1_STRING_length(unit));
  }
  return units;
}

}  // namespace lockstep
