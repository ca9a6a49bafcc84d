// `lockstep doctor`: checks and measures a machine's devices and the links between them.
#pragma once

#include "common/base/command_line.h"

namespace lockstep {

void AddDoctorCommand(CommandLine& line);

}  // namespace lockstep
