// lockstep generate: continues a prompt.
#pragma once

#include "common/base/command_line.h"
#include "worker/models/registry.h"

namespace lockstep {

void AddGenerateCommand(CommandLine& line, const BlockRegistry& registry);

}  // namespace lockstep
