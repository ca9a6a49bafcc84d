#include "worker/daemon/worker_main.h"
#include "worker/trainer/torch_engine.h"

int main(int argc, char** argv) {
  return lockstep::WorkerMain(argc, argv, lockstep::TorchEngineFactory(lockstep::BuiltInBlocks()));
}
