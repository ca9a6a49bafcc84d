// Runs a CUDA kernel's own source on a CPU. Blocks run one after another. A block's threads are
// fibers, and each warp runs by itself up to the next barrier, so that a missing barrier changes
// the result in one order of the threads or in the other.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace lockstep::emulator {

struct Extent {
  unsigned x;
  unsigned y;

  // NOLINTNEXTLINE(google-explicit-constructor): CUDA's converts from a number too.
  constexpr Extent(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

class Observer {
 public:
  virtual ~Observer() = default;
  virtual void OnLaunch() = 0;
  // Of device memory, by the latest launch.
  virtual void OnAccess(const void* at, int bytes, bool write) = 0;
};

struct Options {
  bool backwards = false;  // Blocks, warps and lanes run from the last to the first.
  // Only so many blocks run, the last along x. That reaches the end of a huge tensor cheaply.
  int64_t most_blocks = INT64_MAX;
  Observer* observer = nullptr;
};

// What a GPU has in registers.
struct State {
  Extent thread, block, threads, grid;
  Options options;
};

// Each host thread is a GPU of its own.
inline State& Current() {
  thread_local constinit State state;
  return state;
}

// Throws std::logic_error for a launch that a GPU would refuse, or on which it could hang.
void RunGrid(Extent grid, unsigned threads, absl::FunctionRef<void()> kernel);

// For the kernel. Gives the `x` of the lane whose number differs by the bits of `mask`.
double ExchangeInWarp(double x, int mask);
void Barrier();

}  // namespace lockstep::emulator
