#include "worker/data/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csetjmp>
#include <csignal>
#include <cstring>

#include "absl/strings/str_format.h"

namespace lockstep {
namespace {

// Where this thread goes on if the copy that it is making faults. A signal handler has no other
// way to learn that.
thread_local std::atomic<sigjmp_buf*> fault_exit = nullptr;

void OnBusError(int number);

// Returns the action that the handler replaced.
const struct sigaction& InstallBusErrorHandler() {
  static const struct sigaction previous = [] {
    struct sigaction action = {};
    action.sa_handler = OnBusError;
    action.sa_flags = SA_NODEFER;  // So that jumping out leaves the signal unblocked.
    struct sigaction replaced = {};
    sigaction(SIGBUS, &action, &replaced);
    return replaced;
  }();
  return previous;
}

void OnBusError(int number) {
  if (sigjmp_buf* target = fault_exit.exchange(nullptr)) siglongjmp(*target, 1);
  sigaction(number, &InstallBusErrorHandler(), nullptr);
  raise(number);
}

bool CopyUnlessFaulting(const uint8_t* from, std::span<uint8_t> to) {
  sigjmp_buf target;
  if (sigsetjmp(target, /*savemask=*/0) != 0) return false;
  fault_exit = &target;
  std::memcpy(to.data(), from, to.size());
  fault_exit = nullptr;
  return true;
}

}  // namespace

absl::StatusOr<std::unique_ptr<MappedFile>> MappedFile::Open(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe waits for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot be opened");
  std::unique_ptr<MappedFile> file(new MappedFile(descriptor));

  struct stat info = {};
  if (fstat(descriptor, &info) != 0) return absl::ErrnoToStatus(errno, "cannot be read");
  if (S_ISDIR(info.st_mode)) return absl::InvalidArgumentError("is a folder, not a file");
  if (!S_ISREG(info.st_mode)) return absl::InvalidArgumentError("is not a regular file");
  if (info.st_size == 0) return file;

  InstallBusErrorHandler();
  void* data = mmap(nullptr, info.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot be mapped");
  file->data_ = data;
  file->size_ = info.st_size;
  return file;
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
  close(descriptor_);
}

absl::Status MappedFile::Read(int64_t offset, std::span<uint8_t> bytes) const {
  if (offset < 0 || std::ssize(bytes) > size_ - offset) {
    return absl::OutOfRangeError(
        absl::StrFormat("has no %d bytes at position %d", bytes.size(), offset));
  }
  if (bytes.empty()) return absl::OkStatus();
  const bool copied = CopyUnlessFaulting(static_cast<const uint8_t*>(data_) + offset, bytes);

  // The rest of the page in which a truncated file ends reads as zeros, without a fault.
  struct stat info = {};
  if (fstat(descriptor_, &info) != 0) return absl::ErrnoToStatus(errno, "cannot be read");
  if (info.st_size < size_) {
    return absl::DataLossError(
        absl::StrFormat("was truncated from %d to %d bytes while in use", size_, info.st_size));
  }
  if (!copied) return absl::DataLossError(absl::StrFormat("cannot be read at position %d", offset));
  return absl::OkStatus();
}

}  // namespace lockstep
