// libtorch's threads and memory for the kernels, without its costly headers.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"

namespace lockstep::cpu {

// How many threads should share `work`, if each is to have at least `grain` of it.
int ThreadsFor(int64_t work, int64_t grain);

// Calls `body` for each part in [0, parts), on libtorch's threads.
void ForEachPart(int parts, absl::FunctionRef<void(int part)> body);

// Cuts [0, count) into `parts` runs of nearly equal size, and calls `body` likewise.
void ForEachRun(int64_t count, int parts,
                absl::FunctionRef<void(int part, int64_t begin, int64_t end)> body);

// Uninitialized, and aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t floats);

  float* data() const { return data_; }

 private:
  std::shared_ptr<void> owner_;
  float* data_;
};

}  // namespace lockstep::cpu
