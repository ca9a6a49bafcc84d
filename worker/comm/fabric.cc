#include "worker/comm/fabric.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/hash.h"
#include "torch/csrc/distributed/c10d/PrefixStore.hpp"
#include "torch/csrc/distributed/c10d/TCPStore.hpp"

namespace lockstep {
namespace {

// Rank 0 is listening before the others are told to connect, so they need not wait for long.
constexpr std::chrono::seconds kConnectTimeout{10};
constexpr std::chrono::seconds kRendezvousTimeout{120};

// TCPStore would listen on every interface, and report a taken port only in prose.
int Bind(const std::string& host, int port) {
  const std::string where = absl::StrCat("the rendezvous address ", host, ":", port);
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw std::runtime_error(absl::StrCat("cannot resolve ", where, ": ", gai_strerror(code),
                                          "; check --advertise-address"));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> address(found, freeaddrinfo);
  const int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
      bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0) {
    return fd;
  }
  const int error = errno;
  if (fd >= 0) close(fd);
  if (error == EADDRINUSE) throw AddressInUseError(where + " is in use");
  throw std::runtime_error(absl::StrCat("cannot listen on ", where, ": ",
                                        std::generic_category().message(error),
                                        "; check --advertise-address"));
}

int PortOf(int fd) {
  sockaddr_in6 address = {};  // IPv4 keeps its port at the same offset.
  socklen_t size = sizeof address;
  getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

}  // namespace

struct Fabric::Rendezvous {
  Rendezvous(const std::string& host, int port, std::optional<int> listener)
      : store(c10::make_intrusive<c10d::TCPStore>(
            host, c10d::TCPStoreOptions{.port = static_cast<uint16_t>(port),
                                        .isServer = listener.has_value(),
                                        .waitWorkers = false,
                                        .timeout = kConnectTimeout,
                                        .masterListenFd = listener})) {
    // NCCL connects at a group's first operation, to which a peer may come much later.
    store->setTimeout(kCommunicationTimeout);
  }

  c10::intrusive_ptr<c10d::Store> store;
};

Fabric::Fabric(Backend& backend, const Mesh& mesh, int rank, std::string key)
    : backend_(backend), mesh_(mesh), rank_(rank), key_(std::move(key)) {}

// A process group's destructor would wait for operations that a failure has left in flight.
Fabric::~Fabric() { Abort(); }

int Fabric::Listen(const std::string& host, int port) {
  const int listener = Bind(host, port);
  port = PortOf(listener);
  rendezvous_ = std::make_unique<Rendezvous>(host, port, listener);
  return port;
}

void Fabric::Join(const std::string& host, int port) {
  try {
    if (!rendezvous_) rendezvous_ = std::make_unique<Rendezvous>(host, port, std::nullopt);
  } catch (const c10::Error& error) {
    throw CommunicationError(
        absl::StrCat("cannot reach rank 0 at ", host, ":", port,
                     ", which its --advertise-address sets: ", error.what_without_backtrace()));
  }
  for (const Axis axis : {Axis::kWorld, Axis::kTensor, Axis::kData, Axis::kPipeline, Axis::kExpert,
                          Axis::kExpertData}) {
    Group(axis);
  }
}

void Fabric::Meet(const std::string& name, int count) {
  const auto deadline = std::chrono::steady_clock::now() + kRendezvousTimeout;
  std::chrono::microseconds pause(100);
  for (int64_t present = rendezvous_->store->add(name, 1); present < count;
       present = rendezvous_->store->add(name, 0)) {
    if (aborted_) throw CommunicationError("the attempt was ended");
    if (std::chrono::steady_clock::now() > deadline) {
      throw CommunicationError(absl::StrCat("only ", present, " of ", count, " ranks came within ",
                                            kRendezvousTimeout.count(), " s"));
    }
    std::this_thread::sleep_for(pause);
    pause = std::min<std::chrono::microseconds>(2 * pause, std::chrono::milliseconds(20));
  }
}

Communicator& Fabric::Group(const std::vector<int>& ranks) {
  if (const auto found = groups_.find(ranks); found != groups_.end()) return *found->second;
  std::unique_ptr<Communicator> group = NewSoloCommunicator();
  if (const int size = static_cast<int>(ranks.size()); size > 1) {
    const std::string name = absl::StrCat(key_, "/", Hash(0, absl::StrJoin(ranks, ",")));
    try {
      // Connecting cannot be aborted, so it starts only when every member is there.
      Meet(name, size);
      group =
          backend_.Connect(c10::make_intrusive<c10d::PrefixStore>(name, rendezvous_->store),
                           static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin()), size);
    } catch (const c10::Error& error) {
      throw CommunicationError(absl::StrCat("rendezvous failed: ", error.what_without_backtrace()));
    } catch (const std::runtime_error& error) {
      throw CommunicationError(absl::StrCat("rendezvous failed: ", error.what()));
    }
  }
  const std::scoped_lock lock(mutex_);
  if (aborted_) backend_.Abort({group.get()});
  return *(groups_[ranks] = std::move(group));
}

bool Fabric::Healthy() {
  const std::scoped_lock lock(mutex_);
  return !aborted_ && std::ranges::none_of(groups_, [&](const auto& entry) {
    return backend_.HasFailed(*entry.second);
  });
}

void Fabric::Abort() {
  const std::scoped_lock lock(mutex_);
  if (aborted_.exchange(true)) return;
  std::vector<Communicator*> groups;
  groups.reserve(groups_.size());
  for (const auto& [ranks, group] : groups_) groups.push_back(group.get());
  backend_.Abort(groups);
}

}  // namespace lockstep
