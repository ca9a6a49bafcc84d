// `lockstep export`: writes a checkpoint as a Hugging Face folder.
#pragma once

#include "common/base/command_line.h"

namespace lockstep {

void AddExport(CommandLine& line);

}  // namespace lockstep
