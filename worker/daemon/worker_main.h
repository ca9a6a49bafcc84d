// The whole of a worker daemon but its engine: flags, signals, and the tie to the controller.
#pragma once

#include "worker/trainer/engine.h"

namespace lockstep {

// Call it from `main`, before any thread is started. `make_engine` is called in child processes,
// which may have run `main` again up to this call. Gives the exit status.
int WorkerMain(int argc, char** argv, const EngineFactory& make_engine);

}  // namespace lockstep
