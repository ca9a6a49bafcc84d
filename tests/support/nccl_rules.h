// Makes groups of CPU ranks as strict as NCCL's, so that what would hang or race on GPUs fails.
//
// A referee checks the order of the operations. Results exist only after Wait, which on a GPU is
// the event that orders them: until then they are NaN, and to change a tensor is a violation.
#pragma once

#include <memory>

#include "tests/support/nccl_referee.h"
#include "worker/comm/backend.h"

namespace lockstep {

// The backend of the world's rank `rank`, whose groups still move their bytes through `inner`'s.
std::unique_ptr<Backend> UnderNcclRules(std::unique_ptr<Backend> inner, NcclReferee& referee,
                                        int rank);

}  // namespace lockstep
