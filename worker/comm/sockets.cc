#include "worker/comm/sockets.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <memory>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/checkpoint/file_system.h"

namespace lockstep {
namespace {

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// Null if there is no such host.
Resolved Resolve(const Address& address) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int code =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  return {code == 0 ? found : nullptr, freeaddrinfo};
}

int PortOf(int fd) {
  sockaddr_in6 address = {};  // IPv4 keeps its port at the same offset.
  socklen_t size = sizeof address;
  getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

// An IPv4 address in IPv6's form for it, since c10d connects with either kind of socket.
sockaddr_in6 AsIpv6(const sockaddr* address) {
  sockaddr_in6 wide = {};
  if (address->sa_family == AF_INET6) std::memcpy(&wide, address, sizeof wide);
  if (address->sa_family == AF_INET) {
    sockaddr_in narrow = {};
    std::memcpy(&narrow, address, sizeof narrow);
    wide.sin6_port = narrow.sin_port;
    wide.sin6_addr.s6_addr32[2] = htonl(0xffff);
    wide.sin6_addr.s6_addr32[3] = narrow.sin_addr.s_addr;
  }
  return wide;
}

bool IsConnectedTo(int fd, const sockaddr_in6& wanted) {
  sockaddr_storage storage = {};
  socklen_t size = sizeof storage;
  if (getpeername(fd, reinterpret_cast<sockaddr*>(&storage), &size) != 0) return false;
  const sockaddr_in6 peer = AsIpv6(reinterpret_cast<sockaddr*>(&storage));
  return peer.sin6_port == wanted.sin6_port &&
         IN6_ARE_ADDR_EQUAL(&peer.sin6_addr, &wanted.sin6_addr);
}

}  // namespace

int ListenOn(Address& address) {
  const std::string where = "the rendezvous address " + address.ToString();
  const Resolved resolved = Resolve(address);
  if (!resolved) {
    throw std::runtime_error(absl::StrCat("cannot resolve ", where, "; check --advertise-address"));
  }
  const int fd = socket(resolved->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
      bind(fd, resolved->ai_addr, resolved->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0) {
    address.port = PortOf(fd);
    return fd;
  }
  const int error = errno;
  if (fd >= 0) close(fd);
  if (error == EADDRINUSE) throw AddressInUseError(where + " is in use");
  throw std::runtime_error(absl::StrCat("cannot listen on ", where, ": ",
                                        std::generic_category().message(error),
                                        "; check --advertise-address"));
}

std::string Knock(const Address& address, std::chrono::milliseconds timeout) {
  const Resolved resolved = Resolve(address);
  if (!resolved) return "there is no such host";
  const Descriptor fd(socket(resolved->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd.get() >= 0 && connect(fd.get(), resolved->ai_addr, resolved->ai_addrlen) == 0) return "";
  int error = errno;
  if (error == EINPROGRESS) {
    pollfd waiting = {.fd = fd.get(), .events = POLLOUT};
    socklen_t size = sizeof error;
    error = ETIMEDOUT;
    if (poll(&waiting, 1, static_cast<int>(timeout.count())) > 0) {
      getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
  }
  return error == 0 ? "" : std::generic_category().message(error);
}

void CutConnectionsTo(const Address& address) {
  const Resolved resolved = Resolve(address);
  if (!resolved) return;
  const sockaddr_in6 wanted = AsIpv6(resolved->ai_addr);
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    int fd = -1;
    if (!absl::SimpleAtoi(entry->path().filename().string(), &fd)) continue;
    if (!IsConnectedTo(fd, wanted)) continue;
    // Its owner may close the number at any time, and another socket take it. A copy stays put.
    const Descriptor copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    if (IsConnectedTo(copy.get(), wanted)) shutdown(copy.get(), SHUT_RDWR);
  }
}

}  // namespace lockstep
