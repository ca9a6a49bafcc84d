// The whole of a worker daemon but its engine: flags, signals, and the tie to the controller.
#pragma once

#include "worker/trainer/engine.h"

namespace lockstep {

// Call it from `main`, before any thread is started. Attempts run on the calling thread, so that
// allocator arenas and thread pools are reused from job to job. Gives the exit status.
int WorkerMain(int argc, char** argv, const EngineFactory& make_engine);

}  // namespace lockstep
