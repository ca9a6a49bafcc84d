#include "worker/commands.h"

namespace lockstep {

void AddWorkerCommands([[maybe_unused]] CommandLine& line,
                       [[maybe_unused]] const BlockRegistry& registry) {}

}  // namespace lockstep
