#include "common/rpc/transport.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/log/globals.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/access/guard.h"
#include "common/base/log.h"
#include "google/protobuf/message.h"
#include "grpc/health/v1/health.pb.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"

namespace lockstep {
namespace {

constexpr int kMaxRequestBytes = 4 << 20;
constexpr int kMaxResponseBytes = 64 << 20;
constexpr int kMaxHeaderBytes = 16 << 10;
constexpr int kMaxCallsAtOnce = 1024;  // Of users; the streams of workers take no thread.
constexpr size_t kMaxStatusBytes = 6000;
constexpr int kPingIntervalMs = 20'000;
constexpr int kPingTimeoutMs = 60'000;

// Every failure reaches the user as a status; gRPC's own lines would only repeat it, less clearly.
void SilenceGrpc() { absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal); }

// gRPC's own call credentials insist on TLS, which a controller on loopback need not have.
class TokenSender final : public grpc::experimental::ClientInterceptorFactoryInterface {
 public:
  explicit TokenSender(const std::string& token) : header_("Bearer " + token) {}

  grpc::experimental::Interceptor* CreateClientInterceptor(
      grpc::experimental::ClientRpcInfo* /*call*/) override {
    return new Interceptor(header_);
  }

 private:
  class Interceptor final : public grpc::experimental::Interceptor {
   public:
    explicit Interceptor(std::string header) : header_(std::move(header)) {}

    void Intercept(grpc::experimental::InterceptorBatchMethods* batch) override {
      if (batch->QueryInterceptionHookPoint(
              grpc::experimental::InterceptionHookPoints::PRE_SEND_INITIAL_METADATA)) {
        batch->GetSendInitialMetadata()->emplace("authorization", header_);
      }
      batch->Proceed();
    }

   private:
    std::string header_;
  };

  std::string header_;
};

std::shared_ptr<grpc::ChannelCredentials> ToGrpc(const ClientCredentials& credentials) {
  if (!credentials.tls) return grpc::InsecureChannelCredentials();
  return grpc::SslCredentials({.pem_root_certs = credentials.authorities,
                               .pem_private_key = credentials.identity.key,
                               .pem_cert_chain = credentials.identity.certificate});
}

std::shared_ptr<grpc::ServerCredentials> ToGrpc(const ServerCredentials& credentials) {
  if (!credentials.tls()) return grpc::InsecureServerCredentials();
  // A certificate is never required, since health checks and holders of tokens have none.
  grpc::SslServerCredentialsOptions options(credentials.client_authorities.empty()
                                                ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                                : GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = credentials.client_authorities;
  options.pem_key_cert_pairs = {{credentials.identity.key, credentials.identity.certificate}};
  return grpc::SslServerCredentials(options);
}

std::string_view View(const grpc::string_ref& text) { return {text.data(), text.size()}; }

}  // namespace

std::shared_ptr<grpc::Channel> NewChannel(const Address& address,
                                          const ClientCredentials& credentials) {
  SilenceGrpc();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingIntervalMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(kMaxResponseBytes);
  if (!credentials.server_name.empty()) arguments.SetSslTargetNameOverride(credentials.server_name);
  std::vector<std::unique_ptr<grpc::experimental::ClientInterceptorFactoryInterface>> interceptors;
  if (!credentials.token.empty()) {
    interceptors.push_back(std::make_unique<TokenSender>(credentials.token));
  }
  // The scheme keeps a host named `unix` or `dns` from being read as one.
  return grpc::experimental::CreateCustomChannelWithInterceptors(
      absl::StrCat("dns:///", address.ToString()), ToGrpc(credentials), arguments,
      std::move(interceptors));
}

// gRPC tells why a connection failed only in prose.
std::string_view TlsAdvice(const absl::Status& status, const ClientCredentials& credentials) {
  const auto says = [&](std::string_view words) {
    return absl::StrContainsIgnoreCase(status.message(), words);
  };
  if (!absl::IsUnavailable(status) || !says("failed to connect to all addresses")) return "";
  const bool hung_up = says("socket closed") || says("reset by peer") ||
                       says("end of TCP stream") || says("broken pipe") || says("HTTP/2") ||
                       says("alert");
  if (!credentials.tls) return hung_up ? "if it serves TLS, add --tls-ca or --tls" : "";
  if (says("certificate verify failed")) {
    return "its certificate has expired, or is not from an authority in --tls-ca";
  }
  if (says("not in peer certificate") || says("hostname")) {
    return "its certificate is for another name, which --tls-server-name can give";
  }
  if (says("wrong version number")) return "it does not serve TLS";
  if (hung_up && !credentials.identity.certificate.empty()) {
    return "it may not trust the authority of --tls-cert";
  }
  return says("handshake") ? "it may not serve TLS" : "";
}

absl::StatusOr<std::unique_ptr<grpc::Server>> StartServer(Address& address,
                                                          std::span<grpc::Service* const> services,
                                                          const ServerCredentials& credentials) {
  SilenceGrpc();
  google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  // By default two servers could share a port, and each would get some of the clients.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kPingIntervalMs / 2);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kPingTimeoutMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_METADATA_SIZE, kMaxHeaderBytes);
  builder.AddChannelArgument(GRPC_ARG_ABSOLUTE_MAX_METADATA_SIZE, kMaxHeaderBytes);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxCallsAtOnce));
  int port = 0;
  builder.AddListeningPort(address.ToString(), ToGrpc(credentials), &port);
  for (grpc::Service* service : services) builder.RegisterService(service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr || port == 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", address.ToString(),
                     ": the address is in use, or is not this machine's to use"));
  }
  address.port = port;
  return server;
}

absl::Status AuthorizeCall(const ServerCredentials& credentials,
                           const grpc::ServerContextBase& call, Role needed) {
  Caller caller;
  const auto header = call.client_metadata().find("authorization");
  if (header != call.client_metadata().end()) caller.authorization = View(header->second);
  const std::shared_ptr<const grpc::AuthContext> peer =
      credentials.client_authorities.empty() ? nullptr : call.auth_context();
  if (peer != nullptr) {
    const std::vector<grpc::string_ref> found =
        peer->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME);
    if (!found.empty()) caller.certificate = View(found.front());
  }
  return Authorize(credentials, caller, needed);
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          Printable(status.message(), kMaxStatusBytes)};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace lockstep
