// The commands that need libtorch. The lockstep-worker beside this program runs them.
#pragma once

#include <string_view>

#include "common/base/command_line.h"

namespace lockstep {

// Only for the help: their options are the worker's to parse.
void ListWorkerCommands(CommandLine& line);

bool IsWorkerCommand(std::string_view name);

// Replaces this process with the worker, given the same arguments. Returns only if that fails, with
// the exit status.
int HandOverToWorker(char** argv);

}  // namespace lockstep
