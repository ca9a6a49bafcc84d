// The engine that trains with libtorch.
#pragma once

#include "worker/models/registry.h"
#include "worker/trainer/engine.h"

namespace lockstep {

// For WorkerMain. Jobs can use the kinds of block in `registry`.
EngineFactory TorchEngineFactory(BlockRegistry registry);

}  // namespace lockstep
