#include "worker/commands.h"

#include "worker/doctor/command.h"
#include "worker/generate/generate_command.h"

namespace lockstep {

void AddWorkerCommands(CommandLine& line, const BlockRegistry& registry) {
  AddGenerateCommand(line, registry);
  AddDoctorCommand(line);
}

}  // namespace lockstep
