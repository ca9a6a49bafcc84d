// The subcommands of a worker program. `lockstep` hands them over, since it has no libtorch.
#pragma once

#include "common/base/command_line.h"
#include "worker/models/registry.h"

namespace lockstep {

// Models can use the kinds of block in `registry`.
void AddWorkerCommands(CommandLine& line, const BlockRegistry& registry);

}  // namespace lockstep
