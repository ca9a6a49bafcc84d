// Receiving into a tensor that is not contiguous, for transports that move plain bytes.
#pragma once

#include <memory>

#include "worker/comm/communicator.h"

namespace lockstep {

inline Pending RecvStrided(Communicator& group, const at::Tensor& tensor, int peer) {
  const at::Tensor buffer = tensor.new_empty(tensor.sizes());
  return Pending([tensor, buffer, pending = std::make_shared<Pending>(group.Recv(buffer, peer))] {
    pending->Wait();
    tensor.copy_(buffer);
  });
}

}  // namespace lockstep
