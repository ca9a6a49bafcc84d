#include "worker/comm/shared/segment.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"

namespace lockstep {
namespace {

std::string HostIdentity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", unknown);
  return absl::StrCat(boot, " ", network, " ", geteuid());
}

// An abstract address, which is no file and goes with its socket.
sockaddr_un AddressOf(const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

// A datagram that carries one file descriptor.
struct Envelope {
  char text = 0;
  iovec body = {&text, 1};
  alignas(cmsghdr) char control[CMSG_LEN(sizeof(int))] = {};
  msghdr message = {
      .msg_iov = &body, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

bool SendFile(int socket, int file, const std::string& to) {
  sockaddr_un address = AddressOf(to);
  Envelope envelope;
  envelope.message.msg_name = &address;
  envelope.message.msg_namelen = sizeof address;
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_len = sizeof envelope.control;
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &file, sizeof file);
  return sendmsg(socket, &envelope.message, MSG_DONTWAIT) == 1;
}

// Any process of the host can write to the socket, so only a file of this user's counts.
int ReceiveFile(int socket, size_t bytes) {
  for (;;) {
    Envelope envelope;
    if (recvmsg(socket, &envelope.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0) return -1;
    const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
    if (header == nullptr || header->cmsg_type != SCM_RIGHTS) continue;
    int file = -1;
    std::memcpy(&file, CMSG_DATA(header), sizeof file);
    struct stat about = {};
    if (fstat(file, &about) == 0 && about.st_uid == geteuid() &&
        std::cmp_equal(about.st_size, bytes)) {
      return file;
    }
    close(file);
  }
}

// `failed` names the system call that has just failed on this rank, if any.
absl::Status AllSucceeded(const TextExchange& exchange, const char* failed) {
  const std::vector<std::string> problems =
      exchange(failed ? absl::StrCat(failed, ": ", std::generic_category().message(errno)) : "");
  const auto first = std::ranges::find_if_not(problems, &std::string::empty);
  if (first == problems.end()) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("on rank ", first - problems.begin(), ", ", *first));
}

}  // namespace

absl::StatusOr<Segment> ShareSegment(const TextExchange& exchange, int rank, size_t bytes,
                                     const std::string& place) {
  std::random_device random;
  const std::string name = absl::StrCat("lockstep-", random(), "-", random());
  const sockaddr_un address = AddressOf(name);
  const int socket = ::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  int file = -1;
  const absl::Cleanup close_both = [&] {
    if (socket >= 0) close(socket);
    if (file >= 0) close(file);
  };
  const bool bound =
      socket >= 0 && bind(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  RETURN_IF_ERROR(AllSucceeded(exchange, bound ? nullptr : "binding a Unix socket"));

  const std::string here = absl::StrCat(HostIdentity(), " ", place, "\n");
  const std::vector<std::string> ranks = exchange(here + name);
  if (!std::ranges::all_of(ranks, [&](const auto& other) { return other.starts_with(here); })) {
    return absl::NotFoundError("the ranks are not in one place");
  }

  const auto create_and_send = [&]() -> const char* {
    file = memfd_create("lockstep-group", MFD_CLOEXEC);
    if (file < 0) return "memfd_create";
    if (ftruncate(file, static_cast<off_t>(bytes)) != 0) return "ftruncate";
    for (size_t peer = 1; peer < ranks.size(); ++peer) {
      if (!SendFile(socket, file, ranks[peer].substr(here.size()))) return "sendmsg";
    }
    return nullptr;
  };
  RETURN_IF_ERROR(AllSucceeded(exchange, rank == 0 ? create_and_send() : nullptr));

  Segment segment;
  const auto receive_and_map = [&]() -> const char* {
    if (rank != 0) file = ReceiveFile(socket, bytes);
    if (file < 0) return "recvmsg";
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (data == MAP_FAILED) return "mmap";
    segment.reset(static_cast<std::byte*>(data), [bytes](void* mapped) { munmap(mapped, bytes); });
    return nullptr;
  };
  RETURN_IF_ERROR(AllSucceeded(exchange, receive_and_map()));
  return segment;
}

}  // namespace lockstep
