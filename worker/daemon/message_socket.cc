#include "worker/daemon/message_socket.h"

#include <sys/socket.h>

#include <utility>

#include "google/protobuf/util/delimited_message_util.h"

namespace lockstep {

MessageSocket::MessageSocket(Descriptor socket)
    : socket_(std::move(socket)), input_(socket_.get()) {}

bool MessageSocket::Send(const google::protobuf::MessageLite& message) {
  const std::scoped_lock lock(sending_);
  return google::protobuf::util::SerializeDelimitedToFileDescriptor(message, socket_.get());
}

bool MessageSocket::Receive(google::protobuf::MessageLite& message) {
  message.Clear();
  return google::protobuf::util::ParseDelimitedFromZeroCopyStream(&message, &input_, nullptr);
}

void MessageSocket::Close() { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace lockstep
