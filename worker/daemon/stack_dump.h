// Makes a process say where it was when it crashed, or when it was found to be stuck.
#pragma once

#include <sys/types.h>

namespace lockstep {

// From here on, a thread that crashes writes its stack to `file`, a function to a line, before the
// process dies of the signal. The file takes the place of standard input. Call it on the main
// thread.
void DumpStackOnCrash(int file);

// Makes such a process write its main thread's stack and die, even if it has been stopped.
void RequestStackDump(pid_t pid);

}  // namespace lockstep
