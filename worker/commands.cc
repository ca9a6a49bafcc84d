#include "worker/commands.h"

#include "worker/generate/generate_command.h"

namespace lockstep {

void AddWorkerCommands(CommandLine& line, const BlockRegistry& registry) {
  AddGenerateCommand(line, registry);
}

}  // namespace lockstep
