// What became of a kernel when it was compared with the reference.
#pragma once

#include <string>

namespace lockstep {

struct KernelVerdict {
  std::string name;
  std::string implementation;  // `cuda`, `cpu` or `reference`.
  double error = 0;            // The largest, relative to the largest element of its tensor.
  std::string problem;         // Why the reference took its place; empty if it did not.
};

}  // namespace lockstep
