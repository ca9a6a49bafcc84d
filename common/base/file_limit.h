// For programs that hold more files or connections than the usual soft limit of 1,024 allows.
#pragma once

namespace lockstep {

// Raises this process's limit on open files as far as it may.
void RaiseFileLimit();

}  // namespace lockstep
