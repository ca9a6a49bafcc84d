// The engine that trains with libtorch.
#pragma once

#include <memory>

#include "worker/models/registry.h"
#include "worker/trainer/engine.h"

namespace lockstep {

class Backend;

// On a backend that is open already.
std::unique_ptr<Engine> NewTorchEngine(std::unique_ptr<Backend> backend, BlockRegistry registry,
                                       EngineOptions options);

// For WorkerMain. Jobs can use the kinds of block in `registry`.
EngineFactory TorchEngineFactory(BlockRegistry registry);

}  // namespace lockstep
