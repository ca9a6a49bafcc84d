#include "worker/kernels/cpu/parallel.h"

#include <algorithm>
#include <exception>
#include <vector>

#include "ATen/Parallel.h"
#include "c10/core/CPUAllocator.h"
#include "torch/csrc/stable/c/shim.h"

namespace lockstep::cpu {

int ThreadsFor(int64_t work, int64_t grain) {
  return static_cast<int>(std::clamp<int64_t>(work / grain, 1, at::get_num_threads()));
}

void ForEachPart(int parts, absl::FunctionRef<void(int part)> body) {
  if (parts == 1) {
    body(0);
    return;
  }
  std::vector<std::exception_ptr> errors(parts);
  auto run = [&](int64_t part) {
    try {
      body(static_cast<int>(part));
    } catch (...) {
      errors[part] = std::current_exception();
    }
  };
  // at::parallel_for is serial unless its caller is compiled and linked with libtorch's own OpenMP.
  const auto runs = [](int64_t begin, int64_t end, void* function) {
    for (int64_t part = begin; part < end; ++part) (*static_cast<decltype(run)*>(function))(part);
  };
  TORCH_CHECK(torch_parallel_for(0, parts, 1, runs, &run) == AOTI_TORCH_SUCCESS,
              "libtorch could not start its threads");
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

void ForEachRun(int64_t count, int parts,
                absl::FunctionRef<void(int part, int64_t begin, int64_t end)> body) {
  ForEachPart(parts,
              [&](int part) { body(part, count * part / parts, count * (part + 1) / parts); });
}

Scratch::Scratch(int64_t floats) {
  const auto memory =
      std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(floats * sizeof(float)));
  owner_ = memory;
  data_ = static_cast<float*>(memory->get());
}

}  // namespace lockstep::cpu
