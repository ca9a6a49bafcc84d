// What a worker takes from the variables that Slurm, torchrun, MPI and the like set.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace lockstep {

struct LauncherHints {
  std::string controller;  // HOST:PORT; the default one if they name none.
  int gpus = 0;
  int local_rank = -1;  // This process's number among its node's, if that is known.

  // `variable` is like getenv.
  static absl::StatusOr<LauncherHints> Read(
      const std::function<const char*(const char*)>& variable);

  // What `--device auto` stands for: `cuda:N`, or else `auto`.
  std::string Device() const;
};

}  // namespace lockstep
