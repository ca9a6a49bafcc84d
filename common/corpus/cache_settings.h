// Where a worker keeps tokenized text, and how it has more made.
#pragma once

#include <chrono>
#include <string>

namespace lockstep {

struct TokenCacheSettings {
  std::string folder;
  // The `lockstep` command. A child process tokenizes, so that the libraries for it, their memory
  // and their crashes stay out of the worker.
  std::string program;
  // Gets progress and a summary, unless it is negative.
  int progress_fd = -1;
  // After this long without a sign of life, a process that is tokenizing the same source is
  // taken for frozen, and its work is taken over.
  std::chrono::milliseconds patience = std::chrono::seconds(30);
};

// From LOCKSTEP_CACHE, XDG_CACHE_HOME or HOME, and LOCKSTEP_PROGRAM, this program's folder or PATH.
// For `main`.
TokenCacheSettings ReadTokenCacheSettings();

// Tells the workers that this program starts, wherever they are, that it is `lockstep`. For `main`.
void ExportLockstepProgram();

}  // namespace lockstep
